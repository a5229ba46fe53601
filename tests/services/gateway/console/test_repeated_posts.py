"""A form that is posted twice has one effect, also if the posts reach two replicas at once."""

import asyncio
import re

import pytest

from tests.simulation.world import open_world
from tests.support.installation import cloud_event
from tests.support.virtual import TOKENS, bearer, ok, submit, virtual
from tiltyard_chassis.bus import Outgoing, partition_for
from tiltyard_chassis.state.dead_letters import listed
from tiltyard_gateway.console.spec_form import texts_of
from tiltyard_schemas import SubmissionCreated, Topic

KEY = {"idempotency_key": "k"}


async def post_repeatedly(replicas, path, **fields):
    """Posts to all the replicas at once, and then to each in turn. Returns where they lead."""
    answers = await asyncio.gather(*(each.post(path, data=KEY | fields) for each in replicas * 2))
    answers += [await each.post(path, data=KEY | fields) for each in replicas]
    assert [each.text for each in answers if each.status_code != 303] == []
    return {each.headers["Location"] for each in answers}


@virtual
async def test_a_submit_and_a_retry_count_once_even_at_the_quota(models):
    token = TOKENS["sam"]["token"]
    async with (
        open_world(models, tokens=TOKENS) as world,
        world.gateway(token) as one,
        world.gateway(token) as other,
    ):
        await submit(world, one, "serving")
        form = texts_of(None) | {"model_repo": str(models / "bad")}
        led_to = await post_repeatedly([one, other], "/console/submit", **form)
        assert led_to == {"/console/submissions/bad_v1"}
        await world.until(world.settled)
        await post_repeatedly([one, other], "/console/submissions/bad_v1/retry")
        await world.until(world.settled)
        await post_repeatedly([one, other], "/console/submissions/bad_v1/retry")
        assert {e.data.attempt for e in world.of_type(SubmissionCreated, "bad_v1")} == {1, 2}
        for changed, version in (({"idempotency_key": "new"}, 2), ({"priority": "-1"}, 3)):
            led_to = await post_repeatedly([one], "/console/submit", **form | changed)
            assert led_to == {f"/console/submissions/bad_v{version}"}
            await world.until(world.settled)


@virtual
async def test_a_late_repeat_of_an_action_undoes_nothing_that_came_after_it(models):
    async with open_world(models) as world, world.gateway() as one, world.gateway() as other:
        await submit(world, one, "a", "b")
        ok(await one.post("/experiments", json={"name": "trial", "arms": ["a", "b"]}))
        at, operations = "/console/submissions/a", "/console/operations"
        posts = [
            *((f"{at}/{action}", {}) for action in ("deactivate", "reactivate", "protect")),
            (f"{at}/release", {"hold": "operator"}),
            (f"{at}/rerun", {"stage": "safety"}),
            (f"{at}/scale", {"min_replicas": "2", "max_replicas": "2"}),
            (f"{at}/scale", {"min_replicas": "1", "max_replicas": "1"}),
            (f"{at}/promote", {"alias": "prod"}),
            ("/console/submissions/b/promote", {"alias": "prod"}),
            (f"{operations}/aliases/prod/rollback", {}),
            *((f"{operations}/{step}", {}) for step in ("pause", "resume")),
            *((f"{operations}/experiments/trial/{step}", {}) for step in ("start", "freeze")),
        ]
        for path, fields in (*posts, *reversed(posts)):
            await post_repeatedly([one, other], path, **fields)
        control, controls = world.state.control, world.state.get("a").controls
        assert (controls.deactivation, controls.holds) == (None, {"alias:prod"})
        assert (controls.reruns, controls.replicas) == (("safety",), (1, 1))
        assert (control.aliases["prod"], control.paused) == (("a", "b"), None)
        assert control.experiments["trial"].status == "frozen"
        another = {"idempotency_key": "new", "hold": "operator"}
        assert (await one.post(f"{at}/release", data=another)).status_code == 409


@pytest.mark.parametrize(
    ("topic", "kind", "data", "outcome"),
    [
        (Topic.CONTROL, "DeactivationRequested", {}, "Accepted."),
        (Topic.CONTROL, "ReleaseRequested", {}, "It had no effect.</b> a has no hold"),
        (Topic.BATTLES, "BattleJudged", {"model_b": "b"}, "Accepted."),
        (Topic.BATTLES, "BattleJudged", {"model_b": "nobody"}, "Refused again."),
    ],
)
@virtual
async def test_a_redrive_is_sent_once_and_shows_its_outcome(models, topic, kind, data, outcome):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "a", "b")
        home, index = partition_for(world.log, topic, "a"), http.context.view.dead_letters
        world.log.append([Outgoing(home, None, b"{", http.context.clock.now())])
        await world.until(lambda: index.letters)
        vote = {"model_a": "a", "winner": "tie"} if data else {}
        path = f"/console/operations/dead-letters/{listed(index)[0].id}"
        await post_repeatedly([http], path, record=cloud_event(kind, "a", **vote, **data))
        await asyncio.sleep(30)
        assert sum(e.source == "trainer" for e in world.events) == 1
        assert listed(index)[0].refused_again == (outcome == "Refused again.")
        for page in (path, "/console/operations"):
            assert outcome in (await http.get(page)).text


@virtual
async def test_every_form_that_changes_something_has_a_key_of_its_own(models):
    async with open_world(models, tokens=TOKENS) as world, world.gateway() as http:
        http.headers.update(bearer("op"))
        await submit(world, http, "a", "b")
        ok(await http.post("/experiments", json={"name": "trial", "arms": ["a", "b"]}))
        pages = ("submit", "submissions/a", "submissions/a/teardown", "operations")
        keys = []
        for path in (*pages, "operations/experiments/trial/end"):
            main = (await http.get(f"/console/{path}")).text.partition("<main")[2]
            forms = re.findall(r'<form(?! id="say")[^>]*method="post".*?</form>', main, re.DOTALL)
            assert forms
            keys += [re.search(r'"idempotency_key" value="(\w+)"', each)[1] for each in forms]
        assert len(set(keys)) == len(keys)
