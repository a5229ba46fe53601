"""An evaluation is asked for during the storm. Its judge prefers the later of two names."""

import asyncio

from tests.simulation.judge_prompts import shown
from tiltyard_schemas import Evaluated, EvaluationFailed
from tiltyard_schemas.api.evaluations import NewEvaluation
from tiltyard_schemas.events.evaluation_requests import as_events
from tiltyard_schemas.fold.evaluations import HOLD_PREFIX, fold_evaluation

NAME, JUDGE, CONVERSATIONS = "e1", "gpt", ("Who are you?", "Say it again.")
FAIR_FAILURES = ("It needs", "scorer died")


def later_name_wins(body):
    code, first, second = shown(body)
    return f"It is later.\nVERDICT-{code}: {'A' if first > second else 'B'}"


class EvaluationTrial:
    def __init__(self, story, operator):
        self.story, self.world, self.operator = story, story.world, operator
        self.desk, self.judge = story.gateway.evaluations, story.world.endpoints[JUDGE]
        self.judge.reply = later_name_wins
        self.acknowledged = self.cancelled = self.hung = self.queued = False
        self.folded, self.read, self.deactivations = {}, 0, {}

    @property
    def evaluation(self):
        for event in self.world.events[self.read :]:
            fold_evaluation(self.folded, event)
        self.read = len(self.world.events)
        return self.folded.get(NAME)

    @property
    def at_rest(self):
        return self.evaluation.ending if self.evaluation else not self.acknowledged

    async def run(self):
        draw, state = self.story.random, self.story.context.view.state
        if len(usable := [e.id for e in state.live() if e.serves_or_will]) < 2:
            return
        new = NewEvaluation(
            evaluation_id=NAME,
            candidates=draw.sample(usable, 2),
            judge=JUDGE,
            conversations=CONVERSATIONS,
            stop_early=False,
        )
        for _ in range(draw.randint(1, 2)):
            if draw.random() < 0.5:
                await self.desk.request(self.operator, new)
            else:
                self.story.produce(NAME, as_events(new)[1])
            self.acknowledged = True
        await asyncio.sleep(draw.uniform(0, 3))
        match draw.choice(["leave", "leave", "outage", "cancel"]):
            case "outage":
                self.judge.fault = draw.choice(["down", (429, {"retry-after": "2"})])
                await asyncio.sleep(draw.uniform(0, 10))
                self.judge.fault = None
            case "cancel":
                self.cancelled = True
                await self.desk.cancel(self.operator, await self.desk.find(NAME), None)

    def check_step(self):
        world, evaluation = self.world, self.evaluation
        if not evaluation or evaluation.ending:
            return
        candidates = [world.state.get(name) for name in evaluation.submissions]
        # A replica that hangs before a deployer has seen it answer is given a start's whole time.
        self.hung |= any(e.hung for each in world.engines.values() for e in each.replicas)
        self.queued = any(each.status == "pending" for each in candidates)
        for each in (e for e in candidates if evaluation.hold in e.controls.holds):
            now = (each.controls.deactivation, each.controls.teardown)
            deactivation, teardown = self.deactivations.setdefault(each.id, now)
            retired = now[0] not in (None, deactivation) and now[0].data.seen is not None
            if retired or now[1] is not teardown:
                world.complain(f"{each.id} was retired or torn down while it was evaluated")

    def check_rest(self):
        world, evaluation = self.world, self.evaluation
        for each in world.state.live():
            if any(hold.startswith(HOLD_PREFIX) for hold in each.controls.holds):
                world.complain(f"an evaluation that is over keeps its hold on {each.id}")
        match evaluation and evaluation.ending:
            case None:
                pass
            case Evaluated() as result:
                self._check_result(result)
            case EvaluationFailed(cause=cause):
                fair = FAIR_FAILURES + ("evaluation_deadline_seconds",) * (self.hung or self.queued)
                if not any(each in cause for each in fair):
                    world.complain(f"the evaluation failed: {cause}")
            case _ if not self.cancelled:
                world.complain("the evaluation was cancelled, and nobody asked for that")
        world.check()

    def _check_result(self, result):
        # Two names may differ in length, which the raw rating alone does not control for.
        ranked = [e.submission_id for e in sorted(result.ratings, key=lambda e: -e.raw_rating)]
        if any(self.world.state.get(name).spec.members for name in ranked):
            return
        if ranked != sorted(ranked, reverse=True):
            self.world.complain(f"the judge prefers the later name, and the order is {ranked}")
        counted = {each.num_verdicts for each in result.ratings}
        if counted != {len(CONVERSATIONS)} and not result.replies_left_out:
            self.world.complain(f"{counted} verdicts are counted, and each conversation has one")
