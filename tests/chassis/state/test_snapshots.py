import asyncio
from functools import partial

import pytest

from tests.simulation.world import SERVICES, open_world
from tests.support.virtual import cast, ok, submit, virtual
from tiltyard_chassis.state import snapshots
from tiltyard_chassis.state.snapshots import key_of
from tiltyard_schemas import SafetyFailed, Topic
from tiltyard_schemas.fold import archived
from tiltyard_schemas.fold.archived import Archived

PATHS = [
    *("/submissions", "/submissions?label=team=red&status=torndown", "/leaderboard"),
    *("/usage?by=label", "/submissions/gone/events", "/submissions/live/events"),
]


async def with_history(world, http):
    await submit(world, http, "gone", "live", labels={"team": "red"})
    await submit(world, http, "bad", model_repo=str(world.models / "bad"))
    await cast(http, "gone", "live", 3, 2)
    for name in ("gone", "bad"):
        ok(await http.post(f"/submissions/{name}/teardown"))
    await asyncio.sleep(100)
    return key_of(world.installation)


async def same_answers(one, other):
    for path in PATHS:
        assert ok(await one.get(path)) == ok(await other.get(path)), path


@virtual
async def test_a_service_that_starts_from_a_snapshot_knows_what_one_that_read_all_does(models):
    async with open_world(models, snapshot_records=1) as world, world.gateway() as whole:
        await with_history(world, whole)
        await world.stop("reaper")
        await submit(world, whole, "later")
        async with world.gateway() as quick:
            state = quick.context.view.state
            assert {each.id for each in state if isinstance(each, Archived)} == {"gone", "bad"}
            await same_answers(whole, quick)
            await whole.context.publish("gone", SafetyFailed(cause="Late.", remedy="", run=2))
            await whole.context.publish_all(
                [each for each in world.events if each.subject == "bad"][:3]
            )
            await same_answers(whole, quick)


@virtual
async def test_ratings_last_through_a_snapshot_that_a_restarted_reaper_extends(models):
    async with open_world(models, snapshot_records=1) as world, world.gateway() as whole:
        await with_history(world, whole)
        await world.stop()
        world.start(*SERVICES)
        await submit(world, whole, "later")
        await asyncio.sleep(100)
        async with world.gateway() as quick:
            view = quick.context.view
            assert "later" in view.snapshot.records
            assert view.ratings == whole.context.view.ratings
            assert view.ratings.keys() == {"gone", "live"}
            assert not view.snapshot.ratings


@pytest.mark.parametrize("fault", ["deleted", "damaged", "shorter bus", "diverged bus"])
@virtual
async def test_a_snapshot_that_does_not_fit_is_passed_over(models, fault):
    async with open_world(models, snapshot_records=1) as world, world.gateway() as http:
        key = await with_history(world, http)
        await world.stop()
        records = next(r for p, r in world.log.records.items() if p.topic is Topic.QUANTIZED)
        if fault == "deleted":
            del world.files[key]
        elif fault == "damaged":
            world.put_file(key, world.files[key][0].replace(b"red", b"tan"))
        elif fault == "shorter bus":
            records.pop()
        else:
            records[-1] = records[-1]._replace(value=records[-1].value + b" ")
        async with world.gateway() as fresh:
            assert not fresh.context.view.snapshot.records
            assert ok(await fresh.get("/submissions/gone"))["spec"]["labels"] == {"team": "red"}


@virtual
async def test_a_start_and_the_lists_fold_no_torn_down_submission(models):
    """Folding each of 10,000 takes ten seconds."""
    async with open_world(models, snapshot_records=1) as world:
        async with world.gateway() as http:
            await with_history(world, http)
        await world.stop()
        archived._folded.cache_clear()
        world.start(*SERVICES)
        async with world.gateway() as http:
            await asyncio.sleep(60)
            for path in ("/", "/leaderboard", "/usage"):
                assert (await http.get(path)).is_success
            assert archived._folded.cache_info().misses == 0
            ok(await http.get("/submissions/gone"))
            assert archived._folded.cache_info().misses == 1


@virtual
async def test_a_snapshot_is_used_though_the_disk_is_full(models, monkeypatch):
    async with open_world(models, snapshot_records=1) as world, world.gateway() as whole:
        await with_history(world, whole)
        monkeypatch.setattr(snapshots, "TemporaryFile", partial(open, "/dev/full", "wb"))
        async with world.gateway() as quick:
            assert quick.context.view.snapshot.torn_down
            await same_answers(whole, quick)
