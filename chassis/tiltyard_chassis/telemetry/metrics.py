"""Every service exports these Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

from tiltyard_schemas.pipeline import STAGES
from tiltyard_schemas.topics import TRAITS

ALERTS = Counter(
    "tiltyard_alerts", "Permanent errors, each counted once. A person must act.", ["kind"]
)
DEAD_LETTERS = Counter("tiltyard_dead_letters", "Records that were refused.", ["topic"])
JOBS = Gauge("tiltyard_jobs", "Jobs that this replica holds.", ["stage", "state"])
STAGE_SECONDS = Histogram(
    "tiltyard_stage_seconds",
    "How long a start of a stage ran.",
    ["stage", "outcome"],
    buckets=(1, 5, 15, 60, 180, 600, 1800, 3600, 7200),
)
RETRIES = Counter("tiltyard_retries", "Transient errors after which work was tried again.")
LEADER = Gauge("tiltyard_leader", "1 on the replica of the deployer or the reaper that acts.")
STALLED = Gauge("tiltyard_stalled_consumers", "Consumers that have records and take none.")
OUTDATED = Gauge(
    "tiltyard_unknown_control_events",
    "Events too new for this release. While there are any, nothing is deleted.",
)

# A counter must be seen at 0 for its first rise to show as an increase.
for kind in (*STAGES, "redeploy", "teardown", "controller", "webhook"):
    ALERTS.labels(kind)
for topic, traits in TRAITS.items():
    if traits.owner:
        DEAD_LETTERS.labels(topic)
