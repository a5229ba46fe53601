"""`tiltyard submit` submits a model, and `tiltyard wait` waits for it.

The client takes half a second to import, so a spec's file is read, or refused, before that.
"""

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiltyard.commands.options import Name
from tiltyard.output import JsonFlag
from tiltyard.spec_files import SUFFIXES, local_folder, read_spec
from tiltyard_chassis.errors import BadInputError, PermanentError

if TYPE_CHECKING:
    from tiltyard.client import Client
    from tiltyard_schemas import SubmissionSpec

Goal = Annotated[
    str | None,
    typer.Option(
        "--for", help="deployed, measured, rated or torndown. Default: what the gates need."
    ),
]
Gates = Annotated[
    list[str] | None,
    typer.Option("--require", help="A gate, such as 'throughput_3p7s>=1.2'. May repeat."),
]
Timeout = Annotated[float | None, typer.Option(min=0, help="The most seconds to wait.")]


def submit(
    source: Annotated[
        str,
        typer.Argument(metavar="SPEC_FILE|REPO", help="JSON, YAML or TOML; a repo; or a folder."),
    ],
    submission_id: Annotated[
        str | None,
        typer.Option(
            "--id", help="With an id, submitting again is harmless. A batch's ids start with it."
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Its model_name.")] = None,
    profile: Annotated[str | None, typer.Option(help="How to quantize it.")] = None,
    label: Annotated[list[str] | None, typer.Option(help="NAME=VALUE. May repeat.")] = None,
    assistant: Annotated[
        bool,
        typer.Option(
            "--assistant", help="Serve it with its own chat template, not as a role-play."
        ),
    ] = False,
    waits: Annotated[bool, typer.Option("--wait", help="Wait as `tiltyard wait` does.")] = False,
    goal: Goal = None,
    require: Gates = None,
    timeout: Timeout = None,
    as_json: JsonFlag = False,
    sets: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="PATH=VALUE",
            help="Override a field, as in generation_params.top_k=80. May repeat.",
        ),
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH=A,B",
            help="Submit a batch with each of a field's values. Repeat it for every combination.",
        ),
    ] = None,
) -> None:
    """Submit a model, or a batch of its variations."""
    fields = fields_of(source)

    from tiltyard.client import Client
    from tiltyard.client.gates import parse_gate
    from tiltyard.client.submissions import check_goal
    from tiltyard.overrides import Override, apply, read_set, read_vary
    from tiltyard.record_text import print_batch, print_record
    from tiltyard.variations import expand, valid_spec

    for gate in require or ():
        parse_gate(gate)
    check_goal(goal or "deployed")
    waits = bool(waits or goal or require or timeout is not None)
    submission_id = submission_id or fields.get("submission_id")
    fields.pop("submission_id", None)
    flags = {("model_name",): name, ("profile",): profile, ("assistant",): assistant}
    fixed = [Override(path, value) for path, value in flags.items() if value]
    fixed += [Override(("labels", key), value) for key, value in _labels(label).items()]
    fixed += map(read_set, sets or ())
    if vary:
        batch = None if submission_id is None else str(submission_id)
        specs = expand(fields, fixed, list(map(read_vary, vary)), batch)
        with Client() as client:
            records = client.submit_batch(specs)
            _advise(specs.values(), waits)
            if waits:
                print(f"Submitted {', '.join(specs)}.", file=sys.stderr)
                _wait_for_batch(client, list(specs), goal, require, timeout, as_json)
            else:
                print_batch(records, as_json)
        return
    spec = valid_spec(apply(fields, fixed))
    with Client() as client:
        record = client.submit(spec, submission_id)
        _advise([spec], waits)
        if waits:
            print(f"Submitted {record.submission_id}.", file=sys.stderr)
            _wait(client, record.submission_id, goal, require, timeout, as_json)
        elif as_json:
            print_record(record, as_json)
        else:
            print(f"{record.submission_id} is {record.status}.")
            print(f"Follow it with: tiltyard wait {record.submission_id}")


def wait(
    name: Name,
    goal: Goal = None,
    require: Gates = None,
    timeout: Timeout = None,
    as_json: JsonFlag = False,
) -> None:
    """Wait for a submission. Exits 1 if it fails, misses a gate or takes too long."""
    from tiltyard.client import Client

    with Client() as client:
        _wait(client, name, goal, require, timeout, as_json)


def _wait(
    client: "Client",
    name: str,
    goal: str | None,
    require: list[str] | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    from tiltyard.client import GateMissedError
    from tiltyard.record_text import print_record, watching

    try:
        with watching(client, require or ()) as show:
            record = client.wait(name, goal, require=require or (), timeout=timeout, on_record=show)
    except GateMissedError as error:
        if as_json:
            print_record(error.record, as_json)
        raise
    print_record(record, as_json)


def _wait_for_batch(
    client: "Client",
    ids: Sequence[str],
    goal: str | None,
    require: list[str] | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Waits for every variation, even after one has failed, within one timeout for all."""
    from tiltyard.client import GateMissedError
    from tiltyard.record_text import print_batch, watching

    began, records, misses = time.monotonic(), [], []
    with watching(client, require or ()) as show:
        waiting = partial(client.wait, require=require or (), timeout=timeout, on_record=show)
        for name in ids:
            try:
                records.append(waiting(name, goal, began=began))
            except GateMissedError as error:
                records.append(error.record)
                misses.append(error)
    print_batch(records, as_json)
    if misses:
        lines = "".join(f"\n  {each}" for each in misses)
        raise PermanentError(f"{len(misses)} of {len(ids)} variations did not pass:{lines}", "")


def _advise(specs: "Iterable[SubmissionSpec]", waits: bool) -> None:
    from tiltyard_schemas.advice import assistant_advice

    advice = {}
    for spec in specs:
        has_template = _has_template(spec.model_repo or "")
        # Waiting shows the log, in which the stress check advises once it has the model's files.
        if has_template is None and waits:
            has_template = False
        advice[assistant_advice(spec, has_template=has_template)] = True
    for text in filter(None, advice):
        print(text, file=sys.stderr)


def fields_of(source: str) -> dict[str, Any]:
    if folder := local_folder(source):
        return {"model_repo": folder}
    path = Path(os.path.expanduser(source.strip()))  # noqa: PTH111 (Path raises on `~nobody`)
    if path.suffix.lower() in SUFFIXES or (source.strip() and os.path.lexists(path)):
        return read_spec(path)
    if source.strip().startswith((".", "~")):
        raise BadInputError(f"There is no file or folder {source}.", "Check its path.")
    return {"model_repo": source}


def _has_template(repo: str) -> bool | None:
    """Says whether a local model has a chat template, or returns None if its files are remote."""
    folder = Path(repo)
    with suppress(OSError, ValueError, RecursionError):
        if folder.is_absolute() and folder.is_dir():
            config = folder / "tokenizer_config.json"
            settings = json.loads(config.read_bytes()) if config.is_file() else {}
            inline = isinstance(settings, dict) and settings.get("chat_template")
            return bool(inline) or any(folder.glob("chat_template.j*"))
    return None


def _labels(given: list[str] | None) -> dict[str, str]:
    for text in given or ():
        if "=" not in text:
            raise BadInputError(f"The label {text!r} has no value.", "Write it as NAME=VALUE.")
    return dict(text.split("=", 1) for text in given or ())
