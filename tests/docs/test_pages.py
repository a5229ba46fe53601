import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility.snapshot import offered
from tests.support.environments import ROOT
from tests.support.installation import installation, on_kafka

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def test_a_teams_week_runs_as_written(tmp_path):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/week.md").read_text(), re.DOTALL)
    with installation(tmp_path / "home") as site:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = site.variables() | {"PATH": path, "REPO": site.tiny()["model_repo"]}
        variables["JUDGE"] = site.tiny("judge", labels=("NEGATIVE", "POSITIVE"))["model_repo"]
        for kind, code in blocks:
            command = ["bash", "-ec", code] if kind == "sh" else [sys.executable, "-c", code]
            done = subprocess.run(
                command, env=variables, cwd=tmp_path, capture_output=True, text=True
            )
            assert done.returncode == 0, code + done.stdout + done.stderr
            assert "Traceback" not in done.stderr
        assert site.client.status("assistant").submission_id == "run-411"
        assert site.client.status("run-412").max_replicas == 4
        canary = site.client.canary("assistant")
        assert (canary.status, canary.shares) == ("promoted", (0.05, 0.5))
        assert sum(e.users for e in site.client.canary_metric("assistant", "retry").arms) == 12
        assert site.client.evaluations()[0].result.baseline == "run-411"
        assert (tmp_path / "pairs.jsonl").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", e).lower().replace(" ", "-") for e in headings]


def test_every_command_and_flag_that_is_named_exists():
    known = offered()
    text = "".join(page.read_text() for page in PAGES)
    for line in re.findall(r"(?:^|`|^\$ )(tiltyard [a-z][^`\n#|]*)", text, re.MULTILINE):
        words = line.split()
        nested = words[2:] and words[2].isalpha() and " ".join(words[:3]) in known
        command = " ".join(words[: 3 if nested else 2])
        flags = [f"{command} {word}" for word in words if word.startswith("-")]
        assert {command, *flags} <= known, line


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+\.md)\) \|", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[2:]]


def test_the_readmes_producer_submits(kafka, tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    with installation(tmp_path, start=False, **on_kafka(kafka)) as site:
        site.start("gateway")
        program = program.replace("127.0.0.1:9092", kafka.address)
        program = program.replace(
            '"tiltyard.submission', f'"{site.settings.topic_prefix}submission'
        )
        subprocess.run([sys.executable, "-c", program], check=True)
        assert site.client.status("smol_v1").status == "pending"


def test_the_example_harness_checks_a_submission_for_a_gate(kafka, tmp_path):
    page = (ROOT / "docs/integrations.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(program.splitlines()) < 40
    with installation(tmp_path, start=False, **on_kafka(kafka)) as site:
        site.start("gateway", "quantizer", "deployer", "stress")
        program = program.replace("127.0.0.1:9092", kafka.address)
        program = program.replace('"tiltyard.stress', f'"{site.settings.topic_prefix}stress')
        with subprocess.Popen([sys.executable, "-c", program], env=site.variables()) as harness:
            try:
                site.client.submit(site.tiny() | {"skip": ["profile", "safety"]}, "m")
                gate = ("--require", "checks.quiz.accuracy>=0", "--timeout", "240")
                assert "quiz (by tiltyard/gateway): accuracy 0" in site.command("wait", "m", *gate)
            finally:
                harness.kill()
        site.command("report", "m", "MMLU", "accuracy=0.6", "pass@1=1e-1")
        missed = site.command("wait", "m", "--require", "checks.mmlu.pass@1>0.2", code=1)
        assert "missed checks.mmlu.pass@1>0.2 (it is 0.1)" in missed
