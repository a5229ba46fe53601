"""This release, as the older one: what it does with the records of a release after it."""

import asyncio
import json

import pytest

from tests.simulation.world import open_world
from tests.support.virtual import UNSHARED, ok, submit, virtual
from tiltyard_chassis.bus import Outgoing, partition_for
from tiltyard_chassis.bus.consumer_groups import lags
from tiltyard_schemas import (
    DeadLettered,
    Formatter,
    GenerationParams,
    SubmissionSpec,
    TeardownRequested,
    Topic,
    TornDown,
)
from tiltyard_schemas.release import RELEASE, is_newer

UNREADABLE = [
    (Topic.CONTROL, "PinRequested", {}),
    (Topic.CONTROL, "RerunRequested", {"stage": "distill"}),
    (Topic.QUANTIZED, "Quantized", {"artifact": {"profile": "w2a2"}}),
]


def write(world, http, topic, kind, subject, data, **attributes):
    event = {"specversion": "1.0", "id": "next", "source": "future", "subject": subject}
    value = json.dumps(event | {"type": f"tiltyard.{kind}.v1", "data": data} | attributes).encode()
    now = http.context.clock.now()
    world.log.append(
        [Outgoing(partition_for(world.log, topic, subject), subject.encode(), value, now)]
    )


@pytest.mark.parametrize(("topic", "kind", "data"), UNREADABLE)
@virtual
async def test_what_it_cannot_read_stops_all_deleting_through_a_restart(models, topic, kind, data):
    async with (
        open_world(models, grace_seconds=60, snapshot_records=1, **UNSHARED) as world,
        world.gateway() as http,
    ):
        await submit(world, http, "m", "n")
        write(world, http, topic, kind, "m", data, tiltyardrelease="99.0.0")
        ok(await http.post("/submissions/m/deactivate"))
        ok(await http.post("/submissions/n/teardown"))
        for _ in range(2):
            await asyncio.sleep(300)
            await world.stop("reaper")
            world.start("reaper")
        assert [each.subject for each in world.of_type(TeardownRequested)] == ["n"]
        assert (len(world.engines), world.of_type(TornDown, "n")) == (2, [])
        assert not world.of_type(DeadLettered)
        overview = ok(await http.get("/overview"))
        assert overview["unknown_control_events"] == {"next": f"tiltyard.{kind}.v1"}
        assert "tiltyard_unknown_control_events 1.0" in (await http.get("/metrics")).text

        ok(await http.post("/resume", json={"disregard": ["next"]}))
        await world.until(lambda: len(world.of_type(TornDown)) == 2)
        assert len(world.of_type(DeadLettered)) == 1


@pytest.mark.parametrize("stamp", [{}, {"tiltyardrelease": RELEASE}, {"tiltyardrelease": 7}])
@pytest.mark.parametrize(("topic", "kind", "data"), UNREADABLE[:2])
@virtual
async def test_a_producers_typo_is_only_a_dead_letter(models, topic, kind, data, stamp):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m")
        write(world, http, topic, kind, "m", data, **stamp)
        ok(await http.post("/submissions/m/teardown"))
        await world.until(lambda: world.of_type(TornDown), 60)
        assert len(world.of_type(DeadLettered)) == 1


@virtual
async def test_a_spec_with_a_new_field_waits_for_an_upgraded_quantizer(models):
    async with open_world(models) as world, world.gateway() as http:
        spec = {"model_repo": str(models / "good"), "from_a_later_release": True}
        topic = Topic.SUBMISSION_CREATED
        write(world, http, topic, "SubmissionCreated", "new", spec, tiltyardrelease="99.0.0")
        await submit(world, http, *"abc")
        await asyncio.sleep(60)
        assert [world.state.get(name).status for name in "abc"] == ["deployed"] * 3
        assert not world.of_type(DeadLettered)
        assert partition_for(world.log, topic, "new") not in world.log.offsets["quantizer"]
        assert {each.group for each in await lags(http.context.bus) if each.lag} == {"quantizer"}


@pytest.mark.parametrize(
    ("section", "given"),
    [(SubmissionSpec, {"model_repo": "a/b"}), (GenerationParams, {}), (Formatter, {})],
)
def test_a_new_spec_field_is_written_only_where_it_is_used(section, given):
    class Next(section):
        fresh: float = 1.0

    assert Next(**given).model_dump_json() == section(**given).model_dump_json()
    used = Next(**given, fresh=1.2)
    assert Next.model_validate_json(used.model_dump_json()) == used != Next(**given)


@pytest.mark.parametrize(
    ("stamp", "newer"),
    [("0.1.9", False), (RELEASE, False), ("0.100.0", True), ("9.0.0rc1", True), ("soon", False)],
)
def test_releases_compare_by_their_numbers(stamp, newer):
    assert is_newer(stamp) is newer
