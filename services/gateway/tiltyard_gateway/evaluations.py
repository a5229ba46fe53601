"""This module admits requests for evaluations, and says who may cancel and read them."""

import asyncio
from collections import defaultdict
from datetime import datetime, timedelta

from tiltyard_chassis.evaluations.plans import check_plan, plan_of
from tiltyard_chassis.evaluations.registry import Evaluations
from tiltyard_chassis.evaluations.texts import read_conversations, read_transcript
from tiltyard_chassis.runtime.context import Context
from tiltyard_gateway.http.auth import Caller
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_gateway.reactivation import must_not_be_barred
from tiltyard_schemas.api.evaluations import JudgedConversation, NewEvaluation
from tiltyard_schemas.events.evaluation import EvaluationAccepted, EvaluationCancelled
from tiltyard_schemas.events.evaluation_requests import as_events
from tiltyard_schemas.events.transcripts import ReplyGiven, VerdictGiven
from tiltyard_schemas.fold.evaluations import Evaluation, EvaluationStatus

_KEPT_FOR = timedelta(minutes=5)


class EvaluationDesk:
    def __init__(self, context: Context) -> None:
        self._context, self.registry = context, Evaluations(context)
        # Without these, two requests could take a quota's last slot, or many fill the memory.
        self._admitting, self._reading = asyncio.Lock(), asyncio.Lock()
        self._kept: tuple[str, datetime, list[JudgedConversation]] | None = None

    async def find(self, name: str) -> Evaluation:
        await self.registry.catch_up()
        if evaluation := self.registry.by_id.get(name):
            return evaluation
        cause = f"There is no evaluation {name[:200]!r}."
        if refusal := self._context.view.dead_letters.latest_about(name):
            raise RefusedError(404, f"{cause} A record about it was refused.", refusal.reason)
        raise RefusedError(404, cause, "See `tiltyard evaluation list`.")

    async def select(
        self, candidate: str | None, status: EvaluationStatus | None
    ) -> list[Evaluation]:
        """Returns the evaluations that match, newest first."""
        await self.registry.catch_up()
        return [
            each
            for each in reversed(self.registry.by_id.values())
            if status in (None, each.status) and candidate in (None, *each.plan.candidates)
        ]

    async def request(self, caller: Caller, new: NewEvaluation) -> tuple[Evaluation, bool]:
        """Returns the evaluation, and whether it is new. Repeating a request is idempotent."""
        context, registry = self._context, self.registry
        if new.parts and not new.evaluation_id:
            raise RefusedError(422, "It has parts, and no evaluation_id.", "Give the parts' id.")
        name = new.evaluation_id or f"eval-{context.fresh_id()[:10]}"
        try:
            parts, request = as_events(new)
        except ValueError as error:
            raise RefusedError(413, f"{str(error).capitalize()}.", "Give fewer.") from None
        async with self._admitting:
            await context.view.catch_up()
            await registry.catch_up()
            plan = plan_of(context.view.state, context.settings, request, caller.source)
            if is_new := name not in registry.by_id:
                self._check(caller, plan, has_rubric=request.rubric is not None)
                # The request goes first: if the gateway dies now, the scorer accepts it.
                await context.publish_all(
                    [context.event(name, e, source=caller.source) for e in (*parts, request)]
                )
            evaluation = await registry.accept(name, plan)
        if evaluation.plan.request != plan.request:
            raise RefusedError(
                409, f"The id {name} is another evaluation's.", "Choose another id, or give none."
            )
        if is_new:
            await registry.hold(evaluation)
        return evaluation, is_new

    def _check(self, caller: Caller, plan: EvaluationAccepted, *, has_rubric: bool) -> None:
        """A submitter may hold, and spend the time of, only what is theirs or is meant for all."""
        settings, state = self._context.settings, self._context.view.state
        needed = check_plan(state, plan, has_rubric=has_rubric)
        if caller.role == "operator":
            return
        defaults = (settings.default_evaluation_judge, settings.default_evaluation_baseline)
        for_all = {state.resolve(name) for name in (*defaults, *state.control.aliases) if name}
        if plan.judge_is_endpoint and plan.judge != settings.default_evaluation_judge:
            raise RefusedError(
                403, f"Only an operator may have {plan.judge} judge.", "Name another judge."
            )
        for each in needed:
            if each.id not in for_all and each.chats:
                caller.must_own(each)
            if each.id not in for_all:
                must_not_be_barred(caller, each)
        unfinished = self.registry.unfinished.values()
        used = sum(each.plan.requested_by == caller.source for each in unfinished)
        if caller.quota is not None and used >= caller.quota:
            raise RefusedError(
                429,
                f"{used} of your evaluations are unfinished; your quota is {caller.quota}.",
                "Wait for one, or cancel it.",
            )

    async def cancel(self, caller: Caller, evaluation: Evaluation, reason: str | None) -> None:
        _must_own(caller, evaluation)
        await self.registry.end(evaluation, EvaluationCancelled(reason=reason), caller.source)
        if evaluation.status != "cancelled":
            raise RefusedError(
                409, f"The evaluation {evaluation.id} is {evaluation.status}.", "It holds nothing."
            )

    async def kept_transcript(
        self, caller: Caller, evaluation: Evaluation
    ) -> list[JudgedConversation]:
        """Keeps the last finished transcript for a while, so that paging does not reread it."""
        _must_own(caller, evaluation)
        now, is_final = self._context.clock.now(), evaluation.status == "done"
        if self._kept and self._kept[0] == evaluation.id and now < self._kept[1]:
            return self._kept[2]
        transcript = await self.transcript(caller, evaluation)
        if is_final:
            self._kept = (evaluation.id, now + _KEPT_FOR, transcript)
        return transcript

    async def transcript(self, caller: Caller, evaluation: Evaluation) -> list[JudgedConversation]:
        """Returns each conversation that has a reply, in the order of judging."""
        _must_own(caller, evaluation)
        async with self._reading:
            transcript = await read_transcript(self._context, evaluation)
            conversations = await read_conversations(self._context.bus, evaluation) or {}
        if evaluation.status == "done" and not transcript.replies:
            raise RefusedError(
                410,
                f"The transcript of {evaluation.id} has expired.",
                "Raise evaluation_retention_days to keep later ones for longer.",
            )
        replies = defaultdict[str, list[ReplyGiven]](list)
        verdicts = defaultdict[str, list[VerdictGiven]](list)
        for reply in transcript.replies.values():
            replies[reply.conversation_id].append(reply)
        for verdict in transcript.verdicts.values():
            verdicts[verdict.conversation_id].append(verdict)
        return [
            JudgedConversation(
                conversation_id=name,
                conversation=conversations.get(name),
                replies=tuple(sorted(replies[name], key=lambda each: each.submission_id)),
                verdicts=tuple(verdicts[name]),
            )
            for name in sorted(replies)
        ]


def owns(caller: Caller, evaluation: Evaluation) -> bool:
    """Says whether the caller may cancel the evaluation, and read its transcript."""
    return caller.role == "operator" or evaluation.plan.requested_by == caller.source


def _must_own(caller: Caller, evaluation: Evaluation) -> None:
    if not owns(caller, evaluation):
        raise RefusedError(403, f"The evaluation {evaluation.id} is not yours.", "Ask an operator.")
