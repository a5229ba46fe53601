import ast
import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from tiltyard_gateway.console.messages import for_browser
from tiltyard_schemas import PromotionRequested
from tiltyard_schemas.problems import explain

ROOT = Path(__file__).parents[4]
COMMAND = re.compile(
    r"\btiltyard [a-z]|(?<![\w-])--[a-z]|pip install|git lfs|hf download|nvidia-smi|kubectl "
)
NEVER_IN_A_PAGE = re.compile(r"/(standalone|settings|bus|webhooks|console)/|/telemetry/probes")


def messages_in(path):
    """Yields the file's strings that are sentences, with an id in each field of an f-string."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    skipped = {id(each.value) for each in nodes if isinstance(each, ast.Expr)}
    skipped |= {id(e) for each in nodes if isinstance(each, ast.JoinedStr) for e in each.values}
    for node in nodes:
        if id(node) not in skipped and isinstance(node, ast.Constant | ast.JoinedStr):
            parts = getattr(node, "values", [node])
            text = "".join(str(e.value) if isinstance(e, ast.Constant) else "m_v1" for e in parts)
            if text.count(" ") > 1:
                yield text


def test_no_message_of_any_service_names_a_command_in_a_browser():
    files = [e for part in ("schemas", "chassis", "services") for e in (ROOT / part).rglob("*.py")]
    shown = [e for e in files if not NEVER_IN_A_PAGE.search(e.relative_to(ROOT).as_posix())]
    with_commands = [text for path in shown for text in messages_in(path) if COMMAND.search(text)]
    assert len(with_commands) > 30
    assert [each for each in map(for_browser, with_commands) if COMMAND.search(each)] == []


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("See why with `tiltyard status a.1`.", "See why on the page of a.1."),
        (
            "See why. Then run: tiltyard rerun m --stage evaluation",
            "See why. Then press Rerun evaluation on the page of m",
        ),
        ("url: String should match pattern '^a+$'", "url: It has characters that are not allowed"),
        ("There is no submission '--force'.", "There is no submission '--force'."),
    ],
)
def test_a_message_keeps_its_meaning(message, reworded):
    assert for_browser(message).startswith(reworded)


def test_a_rule_is_stated_in_words():
    with pytest.raises(ValidationError) as refused:
        PromotionRequested(alias="my alias")
    assert for_browser(explain(refused.value.errors())).startswith("alias: Use up to 128 letters")
