"""The reaper follows control requests and ratings through the state. It publishes automatic
deactivations and teardowns, DeploymentRemoved, TeardownBlocked, TornDown, and every record.
It also sends the webhooks, and erases forgotten users' text."""

from functools import partial

from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.service import Service
from tiltyard_reaper.erasure import keep_erasing
from tiltyard_reaper.projections.gauges import export_gauges
from tiltyard_reaper.projections.records import Records
from tiltyard_reaper.projections.snapshot import keep_snapshot
from tiltyard_reaper.removal import Removal
from tiltyard_reaper.retirement import keep_retiring
from tiltyard_reaper.webhooks.notifier import keep_notifying
from tiltyard_schemas.topics import Topic


def build(context: Context) -> Service:
    return Service(
        leads=Topic.CONTROL,
        leader_loops=[
            lambda: Removal(context).run(),
            lambda: Records(context).run(),
            partial(keep_retiring, context),
            partial(keep_notifying, context),
            partial(keep_erasing, context),
            partial(keep_snapshot, context),
            partial(export_gauges, context),
        ],
    )
