"""These are the topics. On the wire each has the installation's prefix, by default `tiltyard.`."""

from enum import StrEnum
from typing import Literal, NamedTuple

DEFAULT_PREFIX = "tiltyard."


class Topic(StrEnum):
    SUBMISSION_CREATED = "submission-created"
    QUANTIZED = "quantized"
    DEPLOYED = "deployed"
    STRESS_CHECKED = "stress-checked"
    RESULTS = "results"
    CONTROL = "control"
    CLAIMS = "claims"
    CHECKS = "checks"
    BATTLES = "battles"
    CONVERSATIONS = "conversations"
    ERASURES = "erasures"
    FEEDBACK = "feedback"
    TALLIES = "tallies"
    RATINGS = "ratings"
    RATING_DETAILS = "rating-details"
    EVALUATIONS = "evaluations"
    EVALUATION_REQUESTS = "evaluation-requests"
    TRANSCRIPTS = "transcripts"
    RECORDS = "records"
    PROGRESS = "progress"
    WEBHOOKS = "webhooks"
    DEAD_LETTERS = "dead-letters"


class TopicTraits(NamedTuple):
    holds: str
    retention: Literal["forever", "compacted", "expires"] = "forever"
    single_partition: bool = False
    owner: str | None = None
    """This service dead-letters the topic's invalid records, and forwards its misrouted ones."""
    erasable: bool = False
    """Each record has a key of its own, and a tombstone erases it before it expires."""


TRAITS = {
    Topic.SUBMISSION_CREATED: TopicTraits("New submissions, and retries.", owner="quantizer"),
    Topic.QUANTIZED: TopicTraits("How quantizing ended.", single_partition=True, owner="deployer"),
    Topic.DEPLOYED: TopicTraits(
        "How deploying ended, for each role, and the fidelity stage's reference.", owner="stress"
    ),
    Topic.STRESS_CHECKED: TopicTraits("How the stress check ended.", owner="scorer"),
    Topic.RESULTS: TopicTraits("Starts, checkpoints, measurements and teardown.", owner="reaper"),
    Topic.CONTROL: TopicTraits("Requests, in one order.", single_partition=True, owner="reaper"),
    Topic.CLAIMS: TopicTraits(
        "Who uses each shared engine and artifact.", single_partition=True, owner="reaper"
    ),
    Topic.CHECKS: TopicTraits("Outside checks' figures.", single_partition=True, owner="reaper"),
    Topic.BATTLES: TopicTraits("Votes, without their text.", owner="scorer"),
    Topic.CONVERSATIONS: TopicTraits("The text of battles.", "expires", erasable=True),
    Topic.ERASURES: TopicTraits("The pseudonyms of forgotten users.", single_partition=True),
    Topic.FEEDBACK: TopicTraits(
        "An app's own metrics, and which arm each user is in.",
        "expires",
        single_partition=True,
        owner="scorer",
    ),
    Topic.TALLIES: TopicTraits("Each partition's counts of votes.", "compacted"),
    Topic.RATINGS: TopicTraits("Each submission's latest rating.", "compacted"),
    Topic.RATING_DETAILS: TopicTraits(
        "Head-to-head counts, past and combined ratings, and experiments' results.", "compacted"
    ),
    Topic.EVALUATIONS: TopicTraits(
        "How each evaluation began and ended, without its text.", single_partition=True
    ),
    Topic.EVALUATION_REQUESTS: TopicTraits(
        "Requests for evaluations, with their conversations.", "expires", owner="scorer"
    ),
    Topic.TRANSCRIPTS: TopicTraits("Each evaluation's replies and verdicts.", "expires"),
    Topic.RECORDS: TopicTraits("Each submission's latest record.", "compacted"),
    Topic.PROGRESS: TopicTraits("Each submission's log lines and progress.", "expires"),
    Topic.WEBHOOKS: TopicTraits(
        "The webhooks that are due, and those that were sent.", "compacted", single_partition=True
    ),
    Topic.DEAD_LETTERS: TopicTraits("Records that were refused, and why.", single_partition=True),
}

FOLDED = (
    Topic.SUBMISSION_CREATED,
    Topic.QUANTIZED,
    Topic.DEPLOYED,
    Topic.STRESS_CHECKED,
    Topic.RESULTS,
    Topic.CONTROL,
    Topic.CLAIMS,
    Topic.CHECKS,
)
"""The state is folded from these topics."""

PER_SUBMISSION = tuple(each for each in FOLDED if each not in (Topic.CONTROL, Topic.CLAIMS))
"""In these topics, no event's effect depends on those of another subject."""

JOB_TOPICS = (Topic.EVALUATION_REQUESTS,)
"""A record in these asks the topic's owner for a job that is no submission's stage."""
