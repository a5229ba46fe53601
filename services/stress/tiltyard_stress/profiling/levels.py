"""This module computes a level's figures from its samples."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from tiltyard_schemas.events.stress import Budget, Level, Measurement, Metric
from tiltyard_stress.profiling.estimates import estimate_mean, estimate_percentile, percentiles
from tiltyard_stress.profiling.workload import Answer, Meter, Sample


def penalized_latency(sample: Sample, origin: float, penalty: float) -> float:
    """Returns a request's seconds since `origin`. A failure counts as at least the penalty.

    Counting its own time would reward a server for refusing; leaving it out, for shedding load.
    """
    if sample.failure is None:
        return sample.ended - origin
    return max(sample.ended, sample.started + penalty) - origin


def summarize(
    meter: Meter,
    samples: Sequence[Sample],
    *,
    origins: Sequence[float],
    batch_size: int,
    span: float,
    seconds: float,
    client_lag: float | None = None,
    rate: float | None = None,
    cautious: bool = True,
) -> Level:
    """Builds a level, timing each sample from its origin. The server had `span` seconds for all."""
    times, workload = _times(meter, samples, origins), meter.workload
    failures = Counter(sample.failure for sample in samples if sample.failure is not None)
    answers = [sample.answer for sample in samples if sample.answer]
    throughput = (len(samples) - failures.total()) / span
    latency = estimate_mean(times["latency"], batch_size, cautious=cautious)
    p50, p90, p99 = percentiles(times["latency"], (50, 90, 99))
    means = {metric: fmean(seconds) for metric, seconds in times.items()}
    written = fmean(each.output_tokens for each in answers) if answers else None

    def measure(budget: Budget) -> Measurement:
        values, rank = times[budget.metric], budget.percentile
        if rank is None:
            return estimate_mean(values, batch_size, cautious=cautious)
        return estimate_percentile(values, rank, batch_size, cautious=cautious)

    return Level(
        batch_size=batch_size,
        rate=rate,
        throughput=throughput,
        latency_mean=latency.seconds,
        latency_margin=latency.margin,
        latency_p50=p50,
        latency_p90=p90,
        latency_p99=p99,
        time_to_first_token=means.get("time_to_first_token"),
        time_per_output_token=means.get("time_per_output_token"),
        tokens_per_second=throughput * (written or 0) * workload.best_of,
        requests=len(samples),
        failed=failures.total(),
        failure=failures.most_common(1)[0][0] if failures else None,
        seconds=seconds,
        client_lag=client_lag,
        input_tokens=fmean(each.input_tokens for each in answers) if answers else None,
        output_tokens=written,
        cache_hit_rate=cache_hit_rate(answers) if workload.best_of == 1 else None,
        budgeted={
            budget.statistic: measure(budget)
            for budget in meter.budgets
            if budget.metric in times and not budget.on_mean_latency
        },
    )


def cache_hit_rate(answers: Sequence[Answer]) -> float | None:
    """Some servers leave a count of 0 out, so it is unknown only if no answer has one."""
    if all(each.cached_tokens is None for each in answers):
        return None
    cached = sum(each.cached_tokens or 0 for each in answers)
    return cached / max(sum(each.input_tokens for each in answers), 1)


def _times(
    meter: Meter, samples: Sequence[Sample], origins: Sequence[float]
) -> dict[Metric, list[float]]:
    """Returns each time of each request, but no time that only failures have."""
    latencies, firsts, per_token, failed = [], [], [], 0
    for sample, origin in zip(samples, origins, strict=True):
        latencies.append(penalized_latency(sample, origin, meter.penalty))
        if sample.answer is None:
            failed += 1
            firsts.append(latencies[-1])
            per_token.append(latencies[-1] / max(meter.workload.output_tokens - 1, 1))
        elif sample.first_token is not None:
            firsts.append(sample.first_token - origin)
            if (later := sample.answer.output_tokens - 1) > 0:
                per_token.append((sample.ended - sample.first_token) / later)
    times: dict[Metric, list[float]] = {"latency": latencies}
    if len(firsts) > failed:
        times["time_to_first_token"] = firsts
    if len(per_token) > failed:
        times["time_per_output_token"] = per_token
    return times
