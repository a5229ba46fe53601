"""Admission validates a submission, gives it an id and publishes it. It also handles retries."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from itertools import count

from tiltyard_chassis.capacity.hardware import hardware_of
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.named_models import named_models
from tiltyard_chassis.store.model_origins import check_origin
from tiltyard_gateway.http.auth import Caller
from tiltyard_gateway.http.errors import RefusedError, status_of
from tiltyard_gateway.idempotency import is_repeat, why_void
from tiltyard_gateway.reactivation import conditional, must_not_be_barred
from tiltyard_schemas import ReactivationRequested, SubmissionCreated, SubmissionSpec
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.spec import id_stem


class Admission:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Without the lock, two requests could both take a quota's last slot, or the same id.
        self._lock = asyncio.Lock()

    async def submit(
        self, caller: Caller, spec: SubmissionSpec, submission_id: str | None = None
    ) -> tuple[Submission, bool]:
        """Returns the submission, and whether it is new. Repeating a spec and id is idempotent."""
        spec = _owned_by(caller, spec)
        async with self._lock:
            return await self._admit(caller, spec, submission_id)

    async def submit_all(
        self, caller: Caller, batch: Sequence[tuple[SubmissionSpec, str | None]]
    ) -> list[tuple[Submission, bool]]:
        """Submits each spec, under its id if it has one. It checks all before it publishes any."""
        state = self._context.view.state
        batch = [(_owned_by(caller, spec), name) for spec, name in batch]
        given = Counter(name for _, name in batch if name)
        if twice := [name for name, times in given.items() if times > 1]:
            raise RefusedError(422, f"The batch has the id {twice[0]} twice.", "Give each its own.")
        async with self._lock:
            await self._context.view.catch_up()
            new = 0
            for number, (spec, name) in enumerate(batch, 1):
                if name and (earlier := state.get(name)):
                    if earlier.spec != spec:
                        raise _taken(name)
                    continue
                new += 1
                try:
                    self._check(caller, name or self._next_id(spec), spec)
                except (BadInputError, RefusedError) as error:
                    cause = f"{name or f'Spec {number}'}: {error.cause} Nothing was submitted."
                    raise RefusedError(status_of(error)[0], cause, error.remedy) from None
            self._check_quota(caller, new)
            # Those with an id go first, so that none of their ids is given to another.
            order = sorted(range(len(batch)), key=lambda at: batch[at][1] is None)
            admitted = {at: await self._admit(caller, *batch[at]) for at in order}
        return [admitted[at] for at in range(len(batch))]

    async def _admit(
        self, caller: Caller, spec: SubmissionSpec, submission_id: str | None
    ) -> tuple[Submission, bool]:
        context, state = self._context, self._context.view.state
        while True:
            await context.view.catch_up()
            if earlier := self._created_before(caller, spec):
                return earlier, False
            name = submission_id or self._next_id(spec)
            if new := state.get(name) is None:
                self._check(caller, name, spec)
                self._check_quota(caller)
                await self._publish(caller, name, SubmissionCreated.of(spec))
                await context.view.catch_up()
            if (submission := state.get(name)) and submission.spec == spec:
                return submission, new
            if submission_id:
                raise _taken(name)

    def _created_before(self, caller: Caller, spec: SubmissionSpec) -> Submission | None:
        """Returns the submission that an earlier request with the caller's key created."""
        if caller.idempotency_key is None:
            return None
        context, created = self._context, SubmissionCreated.of(spec)
        same = (each for each in context.view.state.live() if each.spec == spec)
        return next((e for e in same if is_repeat(context, caller, e.id, created)), None)

    async def _publish(self, caller: Caller, name: str, created: SubmissionCreated) -> None:
        await self._context.publish(name, created, id=caller.idempotency_key, source=caller.source)

    async def resubmit(self, caller: Caller, submission: Submission) -> Submission:
        caller.must_own(submission)
        return (await self.submit(caller, submission.spec))[0]

    async def retry(self, caller: Caller, submission: Submission) -> None:
        context = self._context
        caller.must_own(submission)
        async with self._lock:
            if is_repeat(context, caller, submission.id, SubmissionCreated.of(submission.spec)):
                return
            if submission.status != "failed" or (failure := submission.failure) is None:
                raise RefusedError(
                    409,
                    f"{submission.id} is {submission.status}; "
                    "only a failed submission can be retried.",
                    "Use `resubmit` to submit it under a new id.",
                    status=submission.status,
                )
            must_not_be_barred(caller, submission)
            self._check_quota(caller)
            retry = SubmissionCreated.of(submission.spec, failure.attempt + 1, failure.token)
            # This voids a teardown that the reaper may have decided on, and not yet sent.
            keep = ReactivationRequested(reason="It is being retried.")
            keep = conditional(context.view.state, caller, submission, keep)
            if void := await why_void(context, caller, submission.id, keep):
                raise RefusedError(409, void, "Resubmit it.", status=submission.status)
            await self._publish(caller, submission.id, retry)
            await context.view.catch_up()

    def _next_id(self, spec: SubmissionSpec) -> str:
        state = self._context.view.state
        source = spec.model_repo or spec.endpoint or "blend"
        stem = id_stem(spec.model_name or source.rstrip("/").rpartition("/")[2])
        ids = (f"{stem}_v{version}" for version in count(1))
        # A request about an id that nobody had submitted, such as a teardown, would apply to it.
        controls = state.control.controls
        return next(
            each
            for each in ids
            if not (
                state.get(each)
                or each in state.control.aliases
                or each in state.control.experiments
            )
            and not (each in controls and controls[each].seen)
        )

    def _check(self, caller: Caller, name: str, spec: SubmissionSpec) -> None:
        settings, state = self._context.settings, self._context.view.state
        if name in state.control.aliases:
            raise RefusedError(409, f"{name} is an alias.", "Choose another id, or give none.")
        experiment = state.control.experiments.get(name)
        if experiment and not experiment.over and not state.get(name):
            # It would take the experiment's traffic.
            raise RefusedError(409, f"{name} is an experiment.", "Choose another id, or give none.")
        check_origin(settings, spec)
        hardware_of(settings, spec)
        named = named_models(state, settings, spec)
        # A blend holds its members, which would keep another user's model from being retired.
        for member in filter(None, map(state.get, named.members)):
            caller.must_own(member)
        # A hold would also keep a model serving, and a blend would put it back into battles.
        needs = filter(None, (named.reward_model, named.guard_model, *named.members))
        for need in filter(None, map(state.get, needs)):
            if caller.owns(need):
                must_not_be_barred(caller, need)

    def _check_quota(self, caller: Caller, more: int = 1) -> None:
        if caller.quota is None or not more:
            return
        live = self._context.view.state.live()
        used = sum(caller.owns(e) and (e.serving or e.status == "pending") for e in live)
        if used + more > caller.quota:
            cause = (
                f"{used} of your submissions are pending or serving; your quota is {caller.quota}."
            )
            remedy = "Tear one down, or ask an operator to raise your quota."
            if more > 1:
                cause += f" The batch would add {more}, so none of it was submitted."
                remedy = "Submit fewer, tear some down, or ask an operator to raise your quota."
            raise RefusedError(429, cause, remedy)


def _taken(name: str) -> RefusedError:
    cause = f"The id {name} is taken by another spec."
    return RefusedError(409, cause, "Choose another id, or give none.")


def _owned_by(caller: Caller, spec: SubmissionSpec) -> SubmissionSpec:
    if caller.role == "operator":
        return spec.model_copy(update={"developer_uid": spec.developer_uid or caller.name})
    if spec.priority > 0:
        raise RefusedError(403, "Only an operator may raise a priority.", "Leave priority out.")
    return spec.model_copy(update={"developer_uid": caller.name})
