"""The router decides which submission answers a chat request, and which does if that one fails."""

from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from prometheus_client import Counter

from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.pseudonyms import pseudonym
from tiltyard_chassis.runtime.context import Context
from tiltyard_gateway.traffic.arms import arm_of
from tiltyard_gateway.traffic.assignments import Assignments
from tiltyard_schemas.api.chat import ChatWarning
from tiltyard_schemas.completion_ids import Assignment, completion_id, split_key, unit_of
from tiltyard_schemas.fold.splits import Split
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission

T = TypeVar("T")

FALLBACKS = Counter(
    "tiltyard_chat_fallbacks",
    "Requests that a baseline answered for another arm, by the alias or experiment.",
    ["name"],
)


class Answer(NamedTuple, Generic[T]):
    result: T
    completion_id: str
    warnings: tuple[ChatWarning, ...] = ()


def split_named(state: State, name: str) -> Split | None:
    """Returns the split that the name stands for as a `model`, if it stands for one.

    An alias or a submission keeps its name, even if an experiment has the same.
    """
    control = state.control
    if name in control.aliases:
        return control.running_canary(name)
    return None if state.get(name) else control.experiments.get(name)


def default_model(state: State, name: str) -> str:
    """Returns the id that the name stands for, which for a split is its baseline."""
    split = split_named(state, name)
    return split.arms[0] if split else state.resolve(name)


class Router:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.assignments = Assignments(context)

    def assign(self, split: Split, user: str | None) -> Assignment:
        """Assigns a user, and records that. A request with no user is a unit of its own."""
        context = self._context
        user = context.fresh_id() if user is None else user
        unit, step = unit_of(pseudonym(context.installation, user)), len(split.steps) - 1
        assignment = Assignment(split_key(split.id), step, arm_of(split, user), unit)
        self.assignments.add(assignment)
        return assignment

    async def answer(
        self, name: str, user: str | None, ask: Callable[[Submission], Awaitable[T]]
    ) -> Answer[T]:
        """Calls `ask` with the user's submission. If that fails, calls it with the baseline.

        A user who falls back still counts in their own arm, since the failure is part of what
        that arm did to them, and moving them would undo the randomization.
        """
        context, serving = self._context, self._context.chat.serving
        split = split_named(context.view.state, name)
        if split is None:
            return Answer(await ask(serving(name)), completion_id(context.fresh_id(), None))
        baseline = split.arms[0]
        if split.status != "running":
            message = f"The experiment {name} is {split.status}, so its baseline answered."
            warning = ChatWarning(code="not_running", message=message)
            result = await ask(serving(baseline))
            return Answer(result, completion_id(context.fresh_id(), None), (warning,))

        assignment = self.assign(split, user or None)
        chosen, ours = split.arms[assignment.arm], completion_id(context.fresh_id(), assignment)
        if chosen == baseline:
            return Answer(await ask(serving(baseline)), ours)
        if self._healthy(chosen) or not self._healthy(baseline):
            try:
                return Answer(await ask(serving(chosen)), ours)
            except TiltyardError:
                # A request that is at fault itself gets the baseline's refusal next.
                pass
        result = await ask(serving(baseline))
        FALLBACKS.labels(name).inc()
        self.assignments.add(assignment, fell_back=True)
        message = f"{chosen} could not answer, so {baseline} did."
        return Answer(result, ours, (ChatWarning(code="fell_back", message=message),))

    def _healthy(self, submission_id: str) -> bool:
        submission = self._context.view.state.get(submission_id)
        return submission is not None and submission.serving and not submission.outage
