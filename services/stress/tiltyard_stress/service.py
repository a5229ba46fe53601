"""The stress service consumes Deployed. It publishes StressChecked for a serving deployment, and
ProfileLevelMeasured and Profiled for a profiler; or their failures. It consumes ReferenceComputed
too, and publishes FidelityMeasured."""

import asyncio
from collections import defaultdict
from functools import partial

from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.service import Service
from tiltyard_chassis.runtime.stage_runner import Handler
from tiltyard_stress.fidelity.stage import measure_fidelity
from tiltyard_stress.profiling.stage import RewardSlots, profile
from tiltyard_stress.stress_check.stage import check


def build(context: Context) -> Service:
    settings = context.settings
    slots: RewardSlots = defaultdict(partial(asyncio.Semaphore, settings.profile_reward_in_flight))
    return Service(
        handlers=[
            Handler("check", check, settings.check_slots),
            Handler("profile", partial(profile, slots), settings.profile_slots),
            Handler("fidelity", measure_fidelity, settings.check_slots),
        ]
    )
