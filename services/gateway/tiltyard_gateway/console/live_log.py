"""A page that refreshes itself gets only the log's new lines, and the running stages' progress."""

from collections.abc import Sequence
from typing import NamedTuple

from tiltyard_schemas.api.reports import LogLine
from tiltyard_schemas.record import StageRecord

MOST_LINES = 500


class LogTail(NamedTuple):
    lines: list[LogLine]
    bars: list[LogLine]
    """These are the latest reports of progress, one for each stage that is running."""
    after: int
    """The next refresh reads from after this offset. It reads each bar's report again."""


def log_tail(read: Sequence[LogLine], after: int, stages: Sequence[StageRecord]) -> LogTail:
    """`read` has the lines after the offset `after`. The page skips those that it has already."""
    unfinished = {each.stage: each for each in stages if each.state in ("waiting", "running")}
    latest = {e.stage: e for e in read if e.done is not None and e.stage in unfinished}
    bars = [
        line
        for name, stage in unfinished.items()
        # A report from before the stage started belongs to an earlier run of it.
        if (line := latest.get(name)) and stage.started and line.time >= stage.started
    ]
    ends = [each.offset - 1 for each in bars] or [read[-1].offset if read else after]
    return LogTail([each for each in read if each.done is None][-MOST_LINES:], bars, min(ends))
