"""This module gathers the results that the variations of a batch can be compared on."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tiltyard_gateway.console.plots.estimates import Estimate
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.events.evaluation import Evaluated
from tiltyard_schemas.fold.evaluations import Evaluation


class Result(NamedTuple):
    key: str
    title: str
    form: str
    """The format of its numbers, or `money`."""
    meaning: str
    estimates: dict[str, Estimate]
    """These are by submission id. A variation that lacks this result has none."""

    def is_alike_for(self, variations: int) -> bool:
        """Says whether all the variations have one figure, as those on one engine often do."""
        return 1 < variations == len(self.estimates) and len(set(self.estimates.values())) == 1


def shared_evaluation(evaluations: Iterable[Evaluation], ids: set[str]) -> Evaluation | None:
    """Returns the newest of the finished evaluations that rate the most of these, two or more.

    Judged ratings compare only within one evaluation, so a batch's page never mixes them.
    """
    best, most = None, 2
    for each in evaluations:
        if each.status == "done" and (count := len(ids.intersection(each.plan.candidates))) >= most:
            best, most = each, count
    return best


def results_of(records: Sequence[SubmissionRecord], evaluation: Evaluation | None) -> list[Result]:
    """Returns the results that any of the variations has, those of quality first."""
    ending = evaluation.ending if evaluation else None
    judged = judged_estimates(ending) if isinstance(ending, Evaluated) else {}

    def result(
        key: str,
        title: str,
        form: str,
        meaning: str,
        read: Callable[[SubmissionRecord], Estimate | None],
    ) -> Result:
        estimates = {each.submission_id: it for each in records if (it := read(each))}
        return Result(key, title, form, meaning, estimates)

    results = (
        result("rating", "Rating", ".0f", _rating_meaning(records), _rating),
        result(
            "judged",
            "Judged rating",
            ".0f",
            "Higher is better. No vote is part of it.",
            lambda record: judged.get(record.submission_id),
        ),
        result(
            "default", "Default evaluation", ".0f", _default_meaning(records), _default_evaluation
        ),
        result("safety", "Safety", ".3f", "The share of replies that were not flagged.", _safety),
        result("kl", "KL divergence", ".3g", "From the original model. Lower is better.", _kl),
        result("throughput", "Requests/s", ".3g", "Within the latency budget.", _throughput),
        result("cost", "Cost/1k", "money", "The cost of a thousand requests.", _cost),
        result("latency", "Stress mean, s", ".3g", "The stress check's mean latency.", _latency),
    )
    return [each for each in results if each.estimates]


def _rating_meaning(records: Sequence[SubmissionRecord]) -> str:
    rated = [(each.rating, each.ranking_group) for each in records if each.rating]
    simulated = any(rating.by_people is not rating for rating, _ in rated)
    groups = len({group for _, group in rated})
    return (
        f"From votes{', which include simulated ones' * simulated}. Higher is better."
        + " Ratings of different ranking groups do not compare." * (groups > 1)
    )


def _rating(record: SubmissionRecord) -> Estimate | None:
    rating = record.rating
    if rating is None:
        return None
    battles = f"{rating.num_battles:,} battle{'s' * (rating.num_battles != 1)}"
    battles += f", {rating.num_simulated:,} simulated" * bool(rating.num_simulated)
    battles += f"; {rating.flag}, so not placed yet" * bool(rating.flag)
    return Estimate(rating.celo_rating, rating.ci_low, rating.ci_high, battles)


def judged_estimates(result: Evaluated) -> dict[str, Estimate]:
    """The baseline has no interval, since the others' are of their distance from it."""
    return {
        each.submission_id: Estimate(each.judged_rating, remark="baseline")
        if each.submission_id == result.baseline
        else Estimate(each.judged_rating, each.ci_low, each.ci_high)
        for each in result.ratings
    }


def _default_meaning(records: Sequence[SubmissionRecord]) -> str:
    scales = {(it.judge, it.baseline) for each in records if (it := each.evaluation)}
    return "Higher is better, and the baseline has 1000. No vote is part of it." + (
        " The judge or the baseline changed in between, so not all compare." * (len(scales) > 1)
    )


def _default_evaluation(record: SubmissionRecord) -> Estimate | None:
    it = record.evaluation
    return Estimate(it.judged_rating, it.ci_low, it.ci_high) if it else None


def _safety(record: SubmissionRecord) -> Estimate | None:
    it = record.safety.shown if record.safety else None
    return Estimate(it.score, *it.rounded_interval, it.note or "") if it else None


def _kl(record: SubmissionRecord) -> Estimate | None:
    it = record.fidelity
    if it is None:
        return None
    return Estimate(it.kl, it.kl_ci_low, it.kl_ci_high, (it.flag or "").replace("_", " "))


def _throughput(record: SubmissionRecord) -> Estimate | None:
    it = record.performance
    if it and it.throughput_at_budget is not None:
        return Estimate(it.throughput_at_budget, it.ci_low, it.ci_high)
    if it and it.throughput_at_least:
        return Estimate(it.throughput_at_least, sign="≥")
    return None


def _cost(record: SubmissionRecord) -> Estimate | None:
    it = record.performance
    if it and it.cost_per_thousand_requests is not None:
        return Estimate(it.cost_per_thousand_requests)
    return Estimate(it.cost_at_most, sign="≤") if it and it.cost_at_most else None


def _latency(record: SubmissionRecord) -> Estimate | None:
    mean = record.stress.mean if record.stress else None
    return None if mean is None else Estimate(mean)
