from tests.simulation.world import open_world
from tests.support.virtual import submit, virtual
from tiltyard_reaper.removal_plan import plan_cluster, remains_in
from tiltyard_schemas import Topic
from tiltyard_schemas.fold.state import State


@virtual
async def test_an_allocation_that_is_read_before_its_cause_is_not_reported_removed(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m", dedicated=True, skip=["profile"])
    state = State()
    for event in (each for each in world.events if each.data.topic is not Topic.QUANTIZED):
        state.apply(event)
    idle = remains_in(world.installation, state)
    assert idle[state.get("m")].deployments
    for event in world.events:
        state.apply(event)
    assert plan_cluster(world.installation, state, [], idle, []).report_removed == []


@virtual
async def test_a_released_artifact_outlives_the_engine_that_runs_on_it(models):
    """A late placement can keep an engine after every claim on its artifact has ended."""
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m", skip=["profile"])
    state = world.state
    (artifact,) = state.claims.artifacts.values()
    assert plan_cluster(world.installation, state, [], {}, [artifact]).delete_artifacts == []
    state.claims.engines.clear()
    deleted = plan_cluster(world.installation, state, [], {}, [artifact]).delete_artifacts
    assert deleted == [(artifact.id, [])]
