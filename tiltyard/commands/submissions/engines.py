"""`tiltyard engines` lists the engines, and the submissions that each serves."""

from collections.abc import Sequence

from tiltyard.client import Client
from tiltyard.output import JsonFlag, plain, print_list
from tiltyard_schemas.api.engines import EngineRecord


def engines(as_json: JsonFlag = False) -> None:
    """List the engines, with their hardware, health and submissions."""
    with Client() as client:
        print_engines(client.engines(), as_json)


def print_engines(records: Sequence[EngineRecord], as_json: bool = False) -> None:
    headers = ("Engine", "Kind", "Health", "Hardware", "Replicas", "Submissions")
    print_list(records, headers, map(_row, records), "No engine is running.", as_json)
    for record in () if as_json else records:
        if record.cause:
            print(plain(f"{record.name}: {record.cause}"))


def _row(record: EngineRecord) -> tuple[str, ...]:
    least, most = record.min_replicas, record.max_replicas
    names = (name + " (adapter)" * (name in record.adapters) for name in record.submissions)
    return (
        record.name,
        record.kind,
        record.health,
        record.hardware_class + (f": {record.hardware}" if record.hardware else ""),
        str(least or "-") if least == most else f"{least} to {most}",
        ", ".join(names) or "-",
    )
