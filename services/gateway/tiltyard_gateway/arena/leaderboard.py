"""The leaderboard caches a row for each submission, and rebuilds it only when that changes."""

from collections import defaultdict
from collections.abc import Mapping
from math import inf
from typing import Literal

from pydantic import Field

from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_chassis.state.view import View
from tiltyard_gateway.arena.ranking import Row, figure_of, rank
from tiltyard_schemas import Status
from tiltyard_schemas.api.arena import GroupJudge
from tiltyard_schemas.events.judged import GroupCombined
from tiltyard_schemas.events.ratings import Rating
from tiltyard_schemas.fold.records import ineligible_reason
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.record import model_size
from tiltyard_schemas.shown_score import score_fields
from tiltyard_schemas.strict import Strict

SortKey = Literal[
    "celo_rating",
    "judged_rating",
    "combined_rating",
    "display_name",
    "num_battles",
    "win_ratio",
    "family_friendly_score",
    "throughput_at_budget",
    "cost_per_thousand_requests",
]
LOWEST_FIRST = ("display_name", "cost_per_thousand_requests")
_UNJUDGED = GroupCombined()
Evidence = Literal["all", "people"]


class LeaderboardQuery(Strict):
    ranking_group: str | None = None
    status: tuple[Status, ...] = ()
    search: str = ""
    """Part of an id, a name or an owner."""
    evidence: Evidence = "all"
    """With `people`, simulated votes and judges' verdicts are left out of every figure."""
    sort: SortKey = "celo_rating"
    reverse: bool = False
    """By default the best come first. Rows that lack the figure always come last."""
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0)


class Leaderboard:
    def __init__(self, view: View, details: RatingDetails) -> None:
        self._view, self._details = view, details
        # Most installations never ask for people's votes alone, so that board is built on demand.
        self._boards: dict[Evidence, _Board] = {"all": _Board(view, details)}

    def touch(self, submission_ids: set[str]) -> None:
        for board in self._boards.values():
            board.stale |= submission_ids

    @property
    def groups(self) -> list[str]:
        return sorted(name for name, rows in self._boards["all"].groups().items() if rows)

    def judges(self, group: str | None = None) -> list[GroupJudge]:
        return [
            GroupJudge(ranking_group=name, **dict(judge))
            for name in self.groups
            if group in (None, name)
            for judge in self._details.combined(name).judges
        ]

    def rows(self, query: LeaderboardQuery) -> list[Row]:
        """Returns the matching rows of all pages, sorted."""
        if query.evidence not in self._boards:
            self._boards[query.evidence] = _Board(self._view, None)
        search, key = query.search.strip().casefold(), query.sort
        rows = [
            row
            for name, group in sorted(self._boards[query.evidence].groups().items())
            if query.ranking_group in (None, name)
            for row in group.values()
            if (not query.status or row["status"] in query.status) and search in row["search_text"]
        ]
        measured = [row for row in rows if figure_of(row, key) is not None]
        measured.sort(
            key=lambda row: row[key].casefold() if key == "display_name" else figure_of(row, key),
            reverse=(key in LOWEST_FIRST) == query.reverse,
        )
        unmeasured = [row for row in rows if figure_of(row, key) is None]
        if key == "celo_rating":
            # A disconnected model's rating is a placeholder. Judges order those with no vote.
            measured.sort(key=lambda row: row["flag"] == "disconnected")
            unmeasured.sort(key=lambda row: -(row["combined_rating"] or -inf))
        if key.endswith("_rating"):
            # Ratings of different groups do not compare.
            measured.sort(key=lambda row: row["ranking_group"])
        return measured + unmeasured


class _Board:
    """A board has the rows of all evidence, or without `details` those of people's votes alone."""

    def __init__(self, view: View, details: RatingDetails | None) -> None:
        self._view, self._details = view, details
        self._groups = defaultdict[str, dict[str, Row]](dict)
        self._combined: dict[str, GroupCombined] = {}
        self.stale = {each.id for each in view.state}
        self.groups()

    def groups(self) -> Mapping[str, Mapping[str, Row]]:
        """Returns each group's rows, which it first brings up to date."""
        state, changed = self._view.state, set()
        if self._details:
            for name in {*self._combined, *(each.group for each in state.live())}:
                old, new = self._combined.get(name, _UNJUDGED), self._details.combined(name)
                if new is not old:
                    self._combined[name] = new
                    self.stale |= {*old.ratings, *new.ratings}
        stale, self.stale = self.stale, set()
        for submission in filter(None, map(state.get, sorted(stale))):
            rows = self._groups[submission.group]
            if row := self._row_of(submission):
                rows[submission.id] = row
            elif rows.pop(submission.id, None) is None:
                continue
            changed.add(submission.group)
        for name in changed:
            rank(list(self._groups[name].values()))
        return self._groups

    def _row_of(self, submission: Submission) -> Row | None:
        rated = self._view.ratings.get(submission.id)
        rating = rated.by_people if rated and not self._details else rated
        combined = self._combined.get(submission.group, _UNJUDGED)
        listed = rating or submission.serving or submission.id in combined.ratings
        if not (submission.chats and listed):
            return None
        kinds = () if not rating else rated.kinds if rated and self._details else ("people",)
        row = _row(self._view, submission, rating)
        return row | {"rating_evidence": kinds} | _judged(combined, submission.id)


def _judged(group: GroupCombined, submission_id: str) -> Row:
    combined = group.ratings.get(submission_id)
    judgement = combined.judgements[0] if combined and combined.judgements else None
    judge = next((e for e in group.judges if judgement and e.judge == judgement.judge), None)
    kinds = {"people": combined and combined.num_battles, "judge": combined}
    return {
        "judge": judge and judge.judge,
        "judged_rating": judgement and judgement.judged_rating,
        "judged_scale": judgement and judgement.evaluation,
        "judge_agreement": judge and judge.agreement,
        "judge_weight": judge and judge.weight,
        "combined_rating": combined and combined.combined_rating,
        "combined_low": combined and combined.ci_low,
        "combined_high": combined and combined.ci_high,
        "combined_evidence": tuple(kind for kind, present in kinds.items() if present),
    }


def _row(view: View, submission: Submission, rating: Rating | None) -> Row:
    summary, status = submission.summary, submission.status
    name, owner, size = summary.model_name, summary.developer_uid, summary.num_parameters
    advice = submission.advice if status == "deployed" else None
    measured = ("throughput_3p7s", "throughput_at_budget", "hardware", "cost_per_thousand_requests")
    bounds = ("throughput_3p7s_at_least", "throughput_at_least", "cost_at_most")
    rated = ("celo_rating", "ci_low", "ci_high", "flag", "win_ratio")
    counted = ("num_battles", "num_wins", "num_simulated")
    return {
        "submission_id": submission.id,
        "display_name": name or submission.id,
        "developer_uid": owner,
        "ranking_group": summary.group,
        "status": status,
        "model_size": model_size(size) if size else None,
        **score_fields(summary.safety),
        "ineligible_reason": ineligible_reason(submission, view.gate),
        "unhealthy": submission.outage,
        "retirement_advice": advice.reason if advice else None,
        "search_text": f"{submission.id}\n{name or ''}\n{owner or ''}".casefold(),
        **{field: getattr(summary, field) for field in (*measured, *bounds)},
        **{field: getattr(rating, field, None) for field in rated},
        **{field: getattr(rating, field, 0) for field in counted},
    }
