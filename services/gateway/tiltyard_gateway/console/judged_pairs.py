"""This module picks two candidates' replies, and the verdicts on them, from a transcript."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from tiltyard_schemas import ChatRequest
from tiltyard_schemas.api.evaluations import JudgedConversation
from tiltyard_schemas.events.transcripts import ReplyGiven, VerdictGiven

PairOutcome = Literal["one", "other", "tie", "left_out", "unjudged"]
"""A pair is `unjudged` if the two did not meet on that conversation, or have not yet."""

_POINTS = {"model_a": 1, "tie": 0, "model_b": -1}


class JudgedPair(NamedTuple):
    number: int
    """A conversation has the same number whichever two candidates are compared."""
    conversation: ChatRequest | None
    replies: tuple[ReplyGiven, ReplyGiven]
    verdicts: list[VerdictGiven]
    """A chat judge gives one for each order, and a reward model one for each reply."""
    outcome: PairOutcome


def pairs_of(transcript: Iterable[JudgedConversation], one: str, other: str) -> list[JudgedPair]:
    """Returns a pair for each conversation that both were asked to answer, the unjudged last."""
    pairs, about = [], ((one, other), (other, one), (one, None), (other, None))
    for number, each in enumerate(transcript, 1):
        replies = {reply.submission_id: reply for reply in each.replies}
        if one in replies and other in replies:
            given = {(verdict.model_a, verdict.model_b): verdict for verdict in each.verdicts}
            both, verdicts = (replies[one], replies[other]), [given[e] for e in about if e in given]
            outcome = _outcome(both, verdicts)
            pairs.append(JudgedPair(number, each.conversation, both, verdicts, outcome))
    return sorted(pairs, key=lambda each: each.outcome == "unjudged")


def _outcome(replies: Sequence[ReplyGiven], verdicts: Sequence[VerdictGiven]) -> PairOutcome:
    if any(each.text is None for each in replies):
        return "left_out"
    if replies[0].text == replies[1].text:
        return "tie"
    if any(each.problem for each in verdicts):
        return "left_out"
    if len(verdicts) < 2:
        return "unjudged"
    # Each verdict's points are those of the reply that the judge saw first.
    mine, theirs = (_POINTS[e.winner] if e.winner else e.score or 0 for e in verdicts)
    return "tie" if mine == theirs else "one" if mine > theirs else "other"
