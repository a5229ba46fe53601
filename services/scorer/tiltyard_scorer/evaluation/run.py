"""One start of an evaluation plays its rounds from the first, and pays only for what is new."""

from collections.abc import Mapping
from functools import partial
from statistics import fmean

from tiltyard_chassis.evaluations.registry import Evaluations
from tiltyard_chassis.evaluations.texts import read_transcript
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.telemetry.submission_log import SubmissionLog
from tiltyard_schemas import ChatRequest
from tiltyard_schemas.events.evaluation import Evaluated, EvaluationAdvanced
from tiltyard_schemas.events.evaluation_requests import digest_of
from tiltyard_schemas.fold.evaluations import Evaluation
from tiltyard_scorer.evaluation.comparisons import Comparisons
from tiltyard_scorer.evaluation.judges import RewardJudge, judge_of
from tiltyard_scorer.evaluation.reuse import reusable
from tiltyard_scorer.evaluation.search import Search
from tiltyard_scorer.evaluation.standings import standings


async def evaluate(
    context: Context,
    registry: Evaluations,
    evaluation: Evaluation,
    conversations: Mapping[str, ChatRequest],
    rubric: str | None,
    log: SubmissionLog,
) -> Evaluated:
    plan, total = evaluation.plan, len(conversations)
    judge = judge_of(context, plan, rubric)
    after_a_crash = len(evaluation.unclean) > 1

    async def on_work() -> None:
        nonlocal after_a_crash
        counts = f"{len(transcript.replies):,} replies, {len(transcript.verdicts):,} verdicts"
        log.progress(f"Judging conversations ({counts})", comparisons.finished, total)
        if after_a_crash:
            after_a_crash = False
            await context.retry_forever(
                partial(registry.publish, evaluation.id, EvaluationAdvanced())
            )

    transcript = await context.retry_forever(partial(read_transcript, context, evaluation))
    log.log(f"Judging {len(plan.candidates)} candidates on up to {_conversations(total)}.")
    if transcript.verdicts:
        log.log(f"Resuming after {len(transcript.verdicts):,} verdicts.")
    comparisons = Comparisons(context, evaluation, judge, conversations, transcript, on_work)
    others = list(registry.by_id.values())
    earlier = await context.retry_forever(
        partial(reusable, context, evaluation, others, conversations)
    )
    if reused := await comparisons.take_over(earlier):
        log.log(f"Reusing {reused:,} replies from earlier evaluations.")

    search = Search(
        [int(digest_of(name), 16) for name in plan.candidates],
        total,
        baseline=plan.candidates.index(plan.baseline) if plan.baseline else None,
        top=plan.top,
        stop_early=plan.stop_early,
        by_scores=isinstance(judge, RewardJudge),
    )
    while pairs := search.next_round():
        await context.in_thread(partial(search.add, await comparisons.play(pairs)))
        log.log(_describe_round(search, plan.candidates))
    return await context.in_thread(partial(_result, evaluation, search, comparisons, total))


def _conversations(count: int) -> str:
    return f"{count:,} conversation{'' if count == 1 else 's'}"


def _describe_round(search: Search, candidates: tuple[str, ...]) -> str:
    assert search.estimate
    leader = candidates[int(search.estimate.strengths.argmax())]
    state = "The order is settled" if search.settled else f"{len(search.contenders)} are contending"
    return f"After {_conversations(search.used)}, {leader} leads. {state}."


def _result(
    evaluation: Evaluation, search: Search, comparisons: Comparisons, total: int
) -> Evaluated:
    plan, now = evaluation.plan, search.estimate
    assert now
    assert search.verdicts
    if not now.conversations.all():
        respondents = (comparisons.judge, *comparisons.writers.values())
        raise max(respondents, key=lambda each: each.left_out).failure()
    lengths = {name: fmean(each) for name, each in comparisons.lengths.items()}
    lengths_differ = (search.verdicts.first_length != search.verdicts.second_length).any()
    return Evaluated(
        judge=plan.judge,
        baseline=plan.baseline,
        ratings=tuple(
            each.model_copy(update={"mean_length": lengths[each.submission_id]})
            for each in standings(search, plan.candidates)
        ),
        conversations=total,
        conversations_used=search.used,
        settled=search.settled,
        judge_calls=comparisons.judge_calls,
        verdicts_left_out=comparisons.judge.left_out,
        replies_left_out=sum(each.left_out for each in comparisons.writers.values()),
        padded_pairs=comparisons.padded,
        position_bias=now.position_bias if search.verdicts.positioned.any() else None,
        length_bias=now.length_bias if lengths_differ else None,
    )
