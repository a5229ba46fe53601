"""`tiltyard lag`, `create-topics` and `doctor` check and prepare an installation."""

import asyncio
import signal
from typing import Annotated

import typer

from tiltyard.commands.bus_access import command_settings, on_bus
from tiltyard.operations.doctor import Finding, run_checks
from tiltyard.operations.hardware_checks import hardware_findings
from tiltyard.output import JsonFlag, print_list, print_result
from tiltyard_chassis.bus import open_bus
from tiltyard_chassis.bus.consumer_groups import lags
from tiltyard_chassis.errors import BadInputError, PermanentError
from tiltyard_schemas import Topic


def lag(as_json: JsonFlag = False) -> None:
    """Show how many records each consumer group has not finished."""
    found = on_bus(lags)
    rows = ((each.group, each.topic, f"{each.lag:,}") for each in found)
    print_list(found, ("Group", "Topic", "Lag"), rows, "There are no consumer groups.", as_json)


def create_topics(as_json: JsonFlag = False) -> None:
    """Create the topics that are missing. Every service does so too, when it starts."""

    async def create() -> dict[str, int]:
        async with open_bus(settings := command_settings()) as bus:
            return {settings.topic_prefix + topic: bus.partitions(topic) for topic in Topic}

    counts = asyncio.run(create())
    print_result(counts, f"All {len(counts)} topics are there.", as_json)


def doctor(
    artifacts: Annotated[
        bool, typer.Option("--artifacts", help="Also verify every live artifact's checksums.")
    ] = False,
    as_json: JsonFlag = False,
    smoke: Annotated[
        bool,
        typer.Option(
            "--smoke", help="Instead, take a small model through its whole life, by the gateway."
        ),
    ] = False,
    model: Annotated[str | None, typer.Option(help="For --smoke: another model_repo.")] = None,
    hardware: Annotated[str | None, typer.Option(help="For --smoke: a hardware class.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=1, help="For --smoke: the most seconds for each step.")
    ] = None,
) -> None:
    """Check the bus, the store, the cluster, the engine and the GPU budget."""
    if not smoke and (model, hardware, timeout) != (None, None, None):
        raise BadInputError("--model, --hardware and --timeout are for --smoke.", "Add it.")
    findings = []
    if artifacts or not smoke:
        findings += asyncio.run(run_checks(settings := command_settings(), artifacts=artifacts))
        findings += hardware_findings(settings)
    if smoke:
        findings += _smoke(model, hardware, timeout)
    width = max(8, *(len(each.part) for each in findings))
    lines = (
        f"{_mark(e):<4} {e.part:<{width}} {e.detail} {e.remedy or ''}".rstrip() for e in findings
    )
    print_result([each._asdict() for each in findings], "\n".join(lines), as_json)
    if failed := dict.fromkeys(each.part for each in findings if not each.ok):
        raise PermanentError(f"These checks failed: {', '.join(failed)}.", "")


def _mark(finding: Finding) -> str:
    return "FAIL" if not finding.ok else "WARN" if finding.remedy else "ok"


def _smoke(model: str | None, hardware: str | None, timeout: float | None) -> list[Finding]:
    from tiltyard.client import Client
    from tiltyard.operations.smoke import MODEL, STEP_SECONDS, SmokeTest
    from tiltyard.record_text import watching
    from tiltyard.spec_files import local_folder

    repo = (local_folder(model) or model) if model else MODEL
    # A cancelled CI job or a closed terminal must free the engine too, as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with Client() as client, watching(client) as show:
        return list(SmokeTest(client, timeout or STEP_SECONDS, show).run(repo, hardware))
