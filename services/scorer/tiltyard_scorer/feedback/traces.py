"""A trace keeps a metric's past figures, at times that spread out as it gets older."""

from datetime import datetime, timedelta

from tiltyard_schemas.events.feedback import MetricFigures, MetricTraced

MAX_POINTS = 100
MAX_ARM_FIGURES = 2000
"""A trace of many arms has fewer points, so that it fits in an event."""
LEAST_SPACING = timedelta(seconds=30)


def extended(trace: MetricTraced, time: datetime, figures: MetricFigures) -> MetricTraced | None:
    """Returns the trace with a new point, or None if it needs none yet."""
    points, most = trace.points, min(MAX_POINTS, MAX_ARM_FIGURES // len(figures.everyone))
    if points:
        spacing = max(LEAST_SPACING, (time - points[0][0]) / most)
        if time - points[-1][0] < spacing or figures == points[-1][1]:
            return None
    points += ((time, figures),)
    if len(points) > most:
        crowded = min(range(1, most), key=lambda at: points[at + 1][0] - points[at - 1][0])
        points = points[:crowded] + points[crowded + 1 :]
    return MetricTraced(points=points)
