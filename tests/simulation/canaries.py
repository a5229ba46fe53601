"""An operator tries a canary during the storm, and its users give feedback."""

import asyncio
from collections import defaultdict

from tiltyard_gateway.actions import act, ask
from tiltyard_schemas import FeedbackGiven, RollbackToRequested
from tiltyard_schemas.api.traffic import PromoteOptions
from tiltyard_schemas.completion_ids import completion_id

ALIAS, USERS = "best", 90
"""Other orders promote to the same alias."""


class CanaryTrial:
    def __init__(self, story, operator):
        self.story, self.world, self.context = story, story.world, story.context
        self.operator, self.worse = operator, story.random.random() < 0.5
        self.canary, self.deactivation, self.arms = None, None, {}
        self.reporters = defaultdict(set)
        """By arm, the users whose feedback was acknowledged while the canary ran."""

    async def run(self):
        draw = self.story.random
        for _ in range(10):
            await asyncio.sleep(3)
            if len(serving := [e for e in self.context.view.state.live() if e.serving]) > 1:
                break
        else:
            return
        incumbent, candidate = draw.sample(serving, 2)
        await self._promote(incumbent)
        await self._promote(candidate, share=0.1, metric="retry", better="lower")
        self.canary = self.context.view.state.control.canaries[ALIAS]
        self.deactivation = self.world.state.get(candidate.id).controls.deactivation
        await self._traffic(USERS // 9)
        await self._promote(candidate, share=0.5)
        await self._traffic(USERS)
        await asyncio.sleep(draw.uniform(0, 8))
        match draw.choice(["leave", "leave", "grow", "promote", "roll back"]):
            case "grow":
                await self._promote(candidate, share=0.9)
            case "promote":
                await self._promote(candidate)
            case "roll back":
                request = RollbackToRequested(to=incumbent.id)
                await ask(self.context, self.operator, ALIAS, request, "")

    async def _promote(self, submission, **options):
        given = PromoteOptions(alias=ALIAS, **options)
        await act(self.context, self.operator, submission, "promote", given)

    async def _traffic(self, users):
        context = self.context
        canary = context.view.state.control.running_canary(ALIAS)
        if canary is None or canary.id != self.canary.id:
            return
        events, arms = [], {}
        for user in range(users):
            assignment = self.story.gateway.router.assign(canary, str(user))
            arms[user] = assignment.arm
            if assignment.arm < self.arms.get(user, 0):
                self.world.complain("a user went back to the incumbent as the share grew")
            retried = assignment.arm if self.worse else user % 2
            completion = completion_id(context.fresh_id(), assignment)
            # Only the first value counts. The second would turn the verdict round.
            values = [retried, -100 * assignment.arm] if user % 8 == 0 else [retried]
            events += [
                context.event(completion, FeedbackGiven(metric="retry", value=e)) for e in values
            ]
        self.arms |= arms
        await context.publish_all(events)
        if not self._now().over:
            for user, arm in arms.items():
                self.reporters[arm].add(user)

    def _now(self):
        """Returns the canary as it is now, or as it began if another has replaced it."""
        latest = self.world.state.control.canaries[ALIAS]
        return latest if latest.id == self.canary.id else self.canary

    def check_step(self):
        state = self.world.state
        if (canary := state.control.running_canary(ALIAS)) is None:
            return
        if state.control.aliases[ALIAS].target != canary.incumbent:
            self.world.complain("an alias left its canary's incumbent")
        if any(state.get(arm).controls.teardown for arm in canary.arms):
            self.world.complain("a running canary lost an arm")
        deactivation = state.get(canary.candidate).controls.deactivation
        new = self.canary and deactivation not in (None, self.deactivation)
        if new and deactivation.data.seen is not None:
            self.world.complain("a running canary's candidate was retired")

    async def check_rest(self):
        world, details = self.world, self.story.gateway.details
        if not self.canary or world.state.control.canaries[ALIAS].id != self.canary.id:
            return
        await details.catch_up()
        canary, wanted = self._now(), [len(self.reporters[arm]) for arm in (0, 1)]
        measured = details.metrics(canary.id)
        figures = measured.metrics.get("retry")
        counted = [each.users for each in figures.reporters] if figures else [0, 0]
        lost = any(have < want for have, want in zip(counted, wanted, strict=True))
        if lost or (not canary.over and counted != wanted):
            world.complain(f"the feedback of {counted} users is counted, and {wanted} gave some")
        if self.worse and not canary.over and sum(wanted) >= USERS:
            world.complain("a worse canary was not rolled back")
        if not self.worse and "Its retry" in (canary.reason or ""):
            world.complain(f"an equal canary was rolled back. {canary.reason}")
        holds = world.state.get(canary.candidate).controls.holds
        if canary.over and (f"canary:{ALIAS}" in holds or (figures and not measured.final)):
            world.complain("a canary that is over keeps its hold, or its figures are not final")
        world.check()
