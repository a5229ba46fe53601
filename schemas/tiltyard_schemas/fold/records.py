"""A submission's record is built from its state and its latest rating."""

from collections.abc import Iterable
from datetime import datetime

from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.evaluation import DefaultEvaluated
from tiltyard_schemas.events.ratings import Rated, Unrated
from tiltyard_schemas.events.safety import SafetyScored
from tiltyard_schemas.events.stages import Failure
from tiltyard_schemas.events.stress import Profiled, StressChecked, StressCheckFailed
from tiltyard_schemas.fold.fidelity import damage_reason, fidelity_of, why_no_fidelity
from tiltyard_schemas.fold.safety_gate import OPEN_GATE, SafetyGate, unsafe_reason
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import STAGES
from tiltyard_schemas.record import (
    LOG_PROBABILITY,
    Deactivation,
    Problem,
    StageRecord,
    SubmissionRecord,
    model_size,
)
from tiltyard_schemas.shown_score import score_fields


def ineligible_reason(submission: Submission, gate: SafetyGate = OPEN_GATE) -> str | None:
    """Says why the submission gets no battles, or returns None if it gets them."""
    if not submission.chats:
        return f"{submission.spec.submission_type} models do not battle"
    if not submission.serving:
        return f"it is {submission.status}"
    if submission.controls.deactivation:
        return "it is deactivated"
    if submission.unhealthy:
        return f"its {'endpoint' if submission.spec.endpoint else 'engine'} is unhealthy"
    if cause := submission.outage:
        return cause[0].lower() + cause[1:].removesuffix(".")
    return barred_reason(submission, gate)


def barred_reason(submission: Submission, gate: SafetyGate) -> str | None:
    """Says which of the operator's requirements for battles the submission does not meet."""
    return unsafe_reason(submission, gate) or damage_reason(submission, gate.max_kl)


def fold_records(events: Iterable[Event[Payload]]) -> dict[str, SubmissionRecord]:
    """Returns every submission's record, by id, from events in each partition's order."""
    state = State()
    ratings: dict[str, Rated] = {}
    for event in events:
        state.apply(event)
        if isinstance(event.data, Rated):
            ratings[event.subject] = event.data
        elif isinstance(event.data, Unrated):
            ratings.pop(event.subject, None)
    return {each.id: record_of(each, ratings.get(each.id)) for each in state}


def record_of(
    submission: Submission,
    rating: Rated | None = None,
    gate: SafetyGate = OPEN_GATE,
    now: datetime | None = None,
) -> SubmissionRecord:
    spec, status, artifact = submission.spec, submission.status, submission.artifact
    params = spec.generation_params
    deployed = submission.deployed()
    check = submission.outcome("check")
    rounds = check.rounds if isinstance(check, StressChecked | StressCheckFailed) else ()
    performance = submission.result("profile", Profiled)
    replayed = performance.conversations if performance else None
    safety = submission.result("safety", SafetyScored)
    evaluation = submission.result("evaluation", DefaultEvaluated)
    gpu_hours = [span.gpu_hours(now) for span in submission.spans(ended_shares_only=not now)]
    advice = submission.advice if status == "deployed" else None
    return SubmissionRecord(
        submission_id=submission.id,
        status=status,
        stage=next((n for n, each in STAGES.items() if each.required and submission.due(n)), None),
        failure=_failure(submission),
        attempt=submission.attempt,
        timestamp=submission.submitted,
        developer_uid=spec.developer_uid,
        is_internal_developer=spec.labels.get("internal") == "true",
        model_name=spec.model_name or submission.id,
        display_name=spec.model_name or submission.id,
        model_repo=spec.model_repo,
        model_group=spec.model_repo or spec.endpoint,
        model_architecture=artifact.architecture if artifact else None,
        model_num_parameters=artifact.num_parameters if artifact else None,
        model_size=model_size(artifact.num_parameters) if artifact else None,
        submission_type=spec.submission_type,
        ranking_group=spec.group,
        generation_params=params,
        formatter=spec.formatter,
        best_of=params.best_of,
        max_input_tokens=params.max_input_tokens,
        max_output_tokens=params.max_output_tokens,
        reward_model=_reward_model(submission),
        hardware=deployed.hardware if deployed else None,
        gpu_counts=deployed.gpu_counts if deployed else None,
        gpu_hours=sum(gpu_hours) if gpu_hours else None,
        min_replicas=submission.controls.replicas[0],
        max_replicas=submission.controls.replicas[1],
        unhealthy=submission.outage,
        latencies=performance.latencies if performance else None,
        throughput_3p7s=performance.throughput_3p7s if performance else None,
        throughput_3p7s_at_least=performance.throughput_3p7s_at_least if performance else None,
        conversation_throughput=replayed.throughput_at_budget if replayed else None,
        conversation_throughput_at_least=replayed.throughput_at_least if replayed else None,
        prefix_cache_hit_rate=replayed.cache_hit_rate if replayed else None,
        **score_fields(safety.shown if safety else None),
        family_friendly_standard_error=safety.standard_error if safety else None,
        num_battles=rating.num_battles if rating else 0,
        num_wins=rating.num_wins if rating else 0,
        win_ratio=rating.win_ratio if rating else None,
        celo_rating=rating.celo_rating if rating else None,
        judged_rating=evaluation.judged_rating if evaluation else None,
        ineligible_reason=ineligible_reason(submission, gate),
        holds=tuple(sorted(submission.controls.holds)),
        deactivation=_deactivation(submission),
        retirement_advice=advice.reason if advice else None,
        stages=tuple(_stage(submission, stage) for stage in STAGES if submission.reached(stage)),
        spec=spec,
        artifact=artifact,
        deployment=deployed.deployment if deployed else None,
        shared_engine=submission.placement is not None,
        stress=rounds[-1] if rounds else None,
        performance=performance,
        safety=safety,
        rating=rating,
        evaluation=evaluation,
        checks=submission.checks,
        fidelity=fidelity_of(submission),
        fidelity_reason=why_no_fidelity(submission),
    )


def _reward_model(submission: Submission) -> str | None:
    quantized = submission.quantized
    if quantized is None or submission.spec.submission_type != "chat":
        return None
    return quantized.reward_model or LOG_PROBABILITY


def _problem(failure: Failure) -> Problem:
    return Problem(stage=failure.stage, cause=failure.cause, remedy=failure.remedy)


def _failure(submission: Submission) -> Problem | None:
    if submission.status == "tearing_down" and (blocked := submission.blocked):
        return Problem(stage="teardown", cause=blocked.cause, remedy=blocked.remedy)
    return _problem(submission.failure) if submission.failure else None


def _deactivation(submission: Submission) -> Deactivation | None:
    event = submission.controls.deactivation
    if event is None:
        return None
    request = event.data
    return Deactivation(
        time=event.time,
        automatic=request.seen is not None,
        reason=request.reason,
        evidence=request.evidence,
    )


def _stage(submission: Submission, stage: str) -> StageRecord:
    facts = submission.facts(stage)
    if facts.outcome is None:
        if submission.ended:
            return StageRecord(stage=stage, state="cancelled", started=facts.started)
        if facts.open:
            return StageRecord(stage=stage, state="running", started=facts.started)
        waits_for = facts.queued.data.reason if facts.queued and not facts.started else None
        return StageRecord(stage=stage, state="waiting", started=facts.started, waits_for=waits_for)
    outcome = facts.outcome.data
    failure = _problem(outcome) if isinstance(outcome, Failure) else None
    return StageRecord(
        stage=stage,
        state="failed" if failure else "done",
        started=facts.started,
        finished=facts.outcome.time,
        failure=failure,
    )
