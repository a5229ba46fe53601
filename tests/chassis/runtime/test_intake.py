"""Floods of bad records."""

import asyncio

import pytest

from tests.simulation.world import SERVICES, open_world
from tests.support.installation import cloud_event
from tests.support.virtual import record, refused, submit, virtual
from tiltyard_chassis.bus import Outgoing, Partition, partition_for
from tiltyard_chassis.state.dead_letters import refused_record
from tiltyard_chassis.state.view import View
from tiltyard_schemas import DeadLettered, Topic

FLOOD = 1500


def write(world, http, partition, values):
    now = http.context.clock.now()
    world.log.append([Outgoing(partition, None, value.encode(), now) for value in values])


@virtual
async def test_a_flood_shares_letters_and_loses_neither_a_record_nor_a_reason(models):
    async with open_world(models) as world, world.gateway() as http:
        at = partition_for(world.log, Topic.SUBMISSION_CREATED, "good")
        typo = cloud_event("SubmissionCreated", "typo", model_rep="a/b")
        write(world, http, at, [*(f"junk {n}" for n in range(FLOOD)), typo])
        await submit(world, http, "good")
        letters = [each.data for each in world.of_type(DeadLettered)]
        assert len(letters) == 102
        assert sum(1 + sum(b - a + 1 for a, b in each.also) for each in letters) == FLOOD + 1
        assert "did you mean 'model_repo'" in refused(await http.get("/submissions/typo"), 404)
        _, value = await refused_record(http.context, f"submission-created-{at.number}-1234")
        assert value == b"junk 1234"

        await world.stop()
        world.log.offsets.clear()
        world.start(*SERVICES)
        await asyncio.sleep(120)
        assert len(world.of_type(DeadLettered)) == 102, "a replay refuses nothing again"


@virtual
async def test_a_trickle_gets_about_a_letter_a_second_past_the_cap(models):
    async with open_world(models) as world, world.gateway() as http:
        for _ in range(500):
            write(world, http, Partition(Topic.CONTROL, 0), ["junk"])
            await asyncio.sleep(0.05)
        await asyncio.sleep(5)
        assert 100 < len(world.of_type(DeadLettered)) < 130


@pytest.mark.parametrize("snapshot_records", [None, 1])
@virtual
async def test_votes_that_share_a_letter_stay_refused_after_a_restart(models, snapshot_records):
    async with (
        open_world(models, snapshot_records=snapshot_records) as world,
        world.gateway() as http,
    ):
        await submit(world, http, "a", "b")
        for number in range(400):
            vote = {"model_a": "a", "model_b": "late" if number % 4 else "b", "winner": "tie"}
            value = cloud_event("BattleJudged", f"v{number}", **vote)
            write(world, http, partition_for(world.log, Topic.BATTLES, f"v{number}"), [value])
        await asyncio.sleep(60)
        await submit(world, http, "late")
        await world.stop("scorer")
        world.start("scorer")
        await asyncio.sleep(60)
        assert len(world.of_type(DeadLettered)) < 110
        assert [(await record(http, n))["num_battles"] for n in ("a", "late")] == [100, 0]


@virtual
async def test_a_start_does_not_read_the_letters_that_the_snapshot_covers(models, monkeypatch):
    async with open_world(models, snapshot_records=1) as world, world.gateway() as http:
        write(world, http, Partition(Topic.CONTROL, 0), ["junk"] * 50)
        await asyncio.sleep(100)
        take, read = View._take, []
        monkeypatch.setattr(View, "_take", lambda v, m: (read.append(m.topic), take(v, m)))
        async with world.gateway() as later:
            assert Topic.CONTROL in read
            assert Topic.DEAD_LETTERS not in read
            assert (await refused_record(later.context, "control-0-20"))[1] == b"junk"


@virtual
async def test_a_letter_is_kept_forever_so_it_quotes_no_text_that_must_expire(models):
    async with open_world(models) as world, world.gateway() as http:
        request = cloud_event("EvaluationRequested", "e", conversations=["My name is Ann."])
        write(world, http, Partition(Topic.EVALUATION_REQUESTS, 0), [request])
        await world.until(lambda: world.of_type(DeadLettered), 30)
        (letter,) = world.of_type(DeadLettered)
        assert (letter.data.value_base64, "Ann" in letter.data.reason) == ("", False)
        assert (await refused_record(http.context, letter.id))[1] == request.encode()
