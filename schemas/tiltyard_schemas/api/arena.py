"""The arena's routes take and return these types."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tiltyard_schemas.api.chat import ChatRequest, ShortUserId
from tiltyard_schemas.api.traffic import Traffic
from tiltyard_schemas.envelope import Lenient
from tiltyard_schemas.events import control
from tiltyard_schemas.events.battles import Winner
from tiltyard_schemas.events.judged import JudgeRecord
from tiltyard_schemas.events.ratings import EvidenceKind, RatingFlag
from tiltyard_schemas.fold.splits import ExperimentStatus
from tiltyard_schemas.record import Status
from tiltyard_schemas.shown_score import ShownScore
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.strict import Strict

_SHORT_VOTES = {"a": "model_a", "b": "model_b", "both_bad": "tie (bothbad)"}


class BattleRequest(Strict):
    conversation: ChatRequest | None = None
    messages: tuple[dict[str, Any], ...] | None = Field(None, min_length=1, max_length=10_000)
    """OpenAI's messages, in place of `conversation`."""
    models: tuple[SubmissionId, ...] = Field((), max_length=2)
    """An operator may name one or both of the models, by id or alias. Their order stays random."""
    ranking_group: SubmissionId | None = None
    """The default is any group that has two models to pair."""
    experiment: SubmissionId | None = None
    """A running experiment whose arms are to be paired."""
    user: ShortUserId | None = None
    """The text is kept under this user's pseudonym, so that it can be forgotten. With
    `experiment`, this user's arm is one of the two."""

    @model_validator(mode="after")
    def _unambiguous(self) -> Self:
        if (self.conversation is None) == (self.messages is None):
            raise ValueError("give either conversation or messages")
        if self.models and self.experiment and self.user:
            raise ValueError("models and user both choose a model; leave one of them out")
        return self


class Battle(Lenient):
    """A battle shows two replies in random order, without the models' names."""

    battle_id: str
    reply_a: str
    reply_b: str


class Pairing(Lenient):
    """An app that generates its own replies gets a pairing, and then votes on its id."""

    battle_id: str
    model_a: str
    model_b: str


class Vote(Strict):
    winner: Winner
    """`a`, `b` and `both_bad` are accepted as short forms."""
    simulated: bool = False
    """Whether a simulator cast the vote, and not a person."""

    @field_validator("winner", mode="before")
    @classmethod
    def _spelt_out(cls, winner: Any) -> Any:
        if not isinstance(winner, str):
            return winner
        winner = winner.strip().lower()
        return _SHORT_VOTES.get(winner.replace(" ", "_"), winner)


class Revealed(Pairing):
    winner: Winner
    """The winner that this request named."""
    counted: bool | None = None
    """Whether this vote is the one that counts. A gateway of release 0.1.0 does not say."""
    reason: str | None = None
    """Why it does not count."""
    standing_winner: Winner | None = None
    """The verdict that counts for this battle, if one does."""


class Standing(Lenient):
    """A standing is a row of the leaderboard. A figure that was not measured is null."""

    submission_id: str
    display_name: str
    developer_uid: str | None
    ranking_group: str
    status: Status
    model_size: str | None
    celo_rating: float | None
    ci_low: float | None
    ci_high: float | None
    flag: RatingFlag | None
    num_battles: int
    num_wins: float
    num_simulated: int
    win_ratio: float | None
    family_friendly_score: float | None
    throughput_3p7s: float | None
    throughput_at_budget: float | None
    hardware: str | None
    """Throughputs compare only on the same hardware."""
    cost_per_thousand_requests: float | None
    ineligible_reason: str | None
    retirement_advice: str | None
    unhealthy: str | None = None
    """Why its engine, or a model that it needs, does not answer."""
    rank: int | None = None
    """Its rank within its group. A model whose rating is flagged has none."""
    rank_best: int | None = None
    rank_worst: int | None = None
    """The best and worst ranks that the confidence intervals allow."""
    best_trade_off: bool = False
    """Whether it is on its group's Pareto front of rating, safety and cost."""
    family_friendly_ci_low: float | None = None
    family_friendly_ci_high: float | None = None
    """The interval of the safety score."""
    family_friendly_note: str | None = None
    """`profanity only`, if the built-in judge gave the score."""
    rating_evidence: tuple[EvidenceKind, ...] = ()
    """The kinds of vote that `celo_rating` rests on."""
    judge: str | None = None
    judged_rating: float | None = None
    """Its rating by `judge`: of the judges that have rated it, the one that has rated most."""
    judged_scale: str | None = None
    """The evaluation whose scale `judged_rating` is on. Only ratings on one scale compare."""
    judge_agreement: float | None = None
    """The share of people's votes that went to that judge's favourite. Null before any vote."""
    judge_weight: float | None = None
    combined_rating: float | None = None
    """Its rating from people's votes and judges' verdicts, without simulated votes."""
    combined_low: float | None = None
    combined_high: float | None = None
    combined_evidence: tuple[EvidenceKind, ...] = ()
    """The kinds of evidence that `combined_rating` rests on."""
    throughput_3p7s_at_least: float | None = None
    throughput_at_least: float | None = None
    cost_at_most: float | None = None
    """These bounds stand for the figures of a model that never reached the latency budget."""

    @property
    def safety(self) -> ShownScore | None:
        score, low, high = (
            self.family_friendly_score,
            self.family_friendly_ci_low,
            self.family_friendly_ci_high,
        )
        if score is None:
            return None
        # A gateway of release 0.1.0 sends no interval.
        return ShownScore(
            score, low or 0.0, 1.0 if high is None else high, self.family_friendly_note
        )


class GroupJudge(JudgeRecord):
    ranking_group: str


class VotesVoided(control.VotesVoided):
    """The answer to a voiding is the request as it was published, and what that matched."""

    vote_source: str | None  # type: ignore[assignment]
    """Null stands for every source."""
    simulated: bool = False
    """Whether only simulated votes were selected."""
    matched: int | None = None
    """How many votes that counted until now were selected. Null if the scorer has not said yet."""

    def covers(self, source: str, time: datetime, simulated: bool = False) -> bool:
        return (simulated or not self.simulated) and super().covers(source, time)


class ExperimentPlan(Strict):
    name: SubmissionId
    arms: tuple[SubmissionId, ...] = Field(min_length=2, max_length=64)
    """Ids or aliases. The first is the baseline."""
    weights: tuple[control.Weight, ...] | None = Field(None, max_length=64)
    """One for each arm, which gets users in proportion to it. By default the arms are equal."""


class ArmResult(Lenient):
    submission_id: str
    difference: float | None
    """Its rating minus the baseline's; null until votes connect the two."""
    ci_low: float | None
    ci_high: float | None
    verdict: Literal["baseline", "better", "worse", "undecided"]
    """The result by the 95% interval, which is valid for one look at a time chosen in advance."""
    wins: int
    losses: int
    ties: int
    """Wins, losses and ties count only its battles against the baseline."""


class ExperimentRecord(Lenient):
    name: str
    status: ExperimentStatus
    reason: str | None
    arms: tuple[ArmResult, ...]
    num_votes: int | None = None
    """Its results rest on this many votes: those that people cast between its arms while it ran."""
    num_simulated: int | None = None
    """This many simulated votes are left out."""
    traffic: Traffic | None = None
    """How its users are divided."""

    @property
    def basis(self) -> str:
        if self.num_votes is None:
            return "It counts all votes on its arms, as release 0.1.0 does."
        left_out = (
            f" Simulated votes, left out: {self.num_simulated:,}." if self.num_simulated else ""
        )
        return f"People's votes between its arms while it ran: {self.num_votes:,}.{left_out}"


PreferenceFormat = Literal["text", "messages"]


class Preference(Lenient):
    """A pair is in TRL's standard form, as texts, or in its conversational form, as messages."""

    prompt: str | list[dict[str, str]]
    chosen: str | list[dict[str, str]]
    rejected: str | list[dict[str, str]]
    chosen_model: str | None = None
    rejected_model: str | None = None
    prompt_model: str | None = None
    """Which of the two models was given this prompt."""
    time: datetime | None = None
    """When the vote was cast. A gateway of release 0.1.0 gives neither this nor the models."""
    simulated: bool | None = None
