"""This module reads shares as people write them, and prints canaries and metrics as text."""

import re
from collections.abc import Sequence
from math import inf, nan

from tiltyard.output import figure, plain, print_table
from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas.api.traffic import CanaryRecord, MetricReport, Traffic


def read_share(text: str) -> float:
    """Reads `5%` or `0.05`. A bare `1` could be either 1% or all, and is refused."""
    number = text.strip().removesuffix("%")
    is_percentage = number != text.strip()
    try:
        share = float(number) / (100 if is_percentage else 1)
    except ValueError:
        share = nan
    if not (0 < share < 1 or (share == 1 and is_percentage)):
        raise BadInputError(
            f"{text!r} is not a share.",
            "Give a percentage over 0% and up to 100%, such as 5%. For none, use `rollback`.",
        )
    return share


def read_weights(text: str) -> list[float]:
    try:
        weights = [float(each.strip().removesuffix("%")) for each in re.split("[,:/]", text)]
    except ValueError:
        weights = [nan]
    if not all(0 < each < inf for each in weights):
        raise BadInputError(
            f"{text!r} is not a list of weights.", "Give a positive number for each arm: 90,10."
        )
    return weights


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def canary_text(canary: CanaryRecord) -> str:
    if canary.status != "running":
        ending = {"promoted": "was promoted", "rolled_back": "was rolled back", "ended": "ended"}
        return (
            f"The canary of {canary.candidate} on {canary.alias} {ending[canary.status]}, "
            f"at {percent(canary.share)}. {canary.reason or ''}"
        ).rstrip()
    text = (
        f"{canary.alias} sends {percent(canary.share)} of its users to {canary.candidate}, "
        f"and the rest to {canary.incumbent}."
    )
    if guard := canary.guard:
        worse = "higher" if guard.better == "lower" else "lower"
        text += f" It is rolled back if {guard.metric} is shown to be {worse}."
    return text


def print_traffic(arms: Sequence[str], traffic: Traffic) -> None:
    rows = zip(arms, map(percent, traffic.shares), map("{:,}".format, traffic.users), strict=True)
    print_table(("Arm", "Share", "Users"), rows)
    if traffic.metrics:
        print(f"Its metrics, for --metric: {', '.join(traffic.metrics)}.")


def print_metric(report: MetricReport) -> None:
    rows = (
        (
            each.submission_id,
            f"{each.users:,}",
            figure(each.mean, ".4g"),
            figure(each.difference, "+.3g"),
            "-" if each.ci_low is None else f"{each.ci_low:+.3g} to {each.ci_high:+.3g}",
            each.verdict,
        )
        for each in report.arms
    )
    print_table(("Arm", "Users", report.metric, "Difference", "95%", "Verdict"), rows)
    missing = "counts as 0" if report.zero_if_missing else "is left out"
    print(
        f"Each user counts once, and one with no value {missing}. "
        "The intervals stay valid however often you look."
    )
    print_warnings(report.warnings)


def print_warnings(warnings: Sequence[str]) -> None:
    for each in warnings:
        print(plain(f"Warning: {each}"))
