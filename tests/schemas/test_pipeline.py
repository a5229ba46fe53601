"""The table of stages, and CONTRIBUTING's recipe for adding one."""

import asyncio
import re
import textwrap
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import tiltyard_schemas
from tests.simulation.scenario import tell
from tests.simulation.world import open_world
from tests.support.environments import ROOT
from tests.support.latency_curves import run_virtually
from tests.support.virtual import ok, record, refused, submit, virtual
from tiltyard_chassis.bus.consumer_groups import consumer_groups
from tiltyard_chassis.errors import PermanentError
from tiltyard_chassis.inference.chat import Chat
from tiltyard_chassis.runtime.job import Job
from tiltyard_chassis.runtime.stage_runner import Handler
from tiltyard_schemas import EVENT_TYPES, Topic
from tiltyard_schemas.events.stages import Failure, Outcome, StageResult
from tiltyard_schemas.pipeline import STAGES, Stage
from tiltyard_stress import service


@pytest.fixture
def recipe(monkeypatch):
    section = (ROOT / "CONTRIBUTING.md").read_text().split("## Adding a stage")[1].split("\n## ")[0]
    blocks = re.findall(r"```python\n(.*?) *```", section, re.DOTALL)
    events, entry, function, handler = map(textwrap.dedent, blocks)
    names = {each.__name__: each for each in (Outcome, Failure, Stage, Job, Handler)}
    names |= {name: getattr(tiltyard_schemas, name) for name in tiltyard_schemas.__all__}
    build = service.build

    def with_the_handler(context):
        built = build(context)
        return replace(built, handlers=[*built.handlers, eval(handler, names)])

    with patch.dict(EVENT_TYPES), patch.dict(STAGES):
        exec(events + function, names)
        stage = eval(entry, names)
        STAGES[stage.name] = stage
        monkeypatch.setattr(service, "build", with_the_handler)
        yield SimpleNamespace(**names)


def stages_of(shown):
    return {each["stage"]: each["state"] for each in shown["stages"]}


@virtual
async def test_an_added_stage_runs_shows_fails_and_reruns(recipe, models, monkeypatch):
    assert set(consumer_groups()["stress"]) == {Topic.DEPLOYED, Topic.STRESS_CHECKED, Topic.CONTROL}
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "Paris", "Lyon")
        answers = {each.subject: each.data.correct for each in world.of_type(recipe.Quizzed)}
        assert answers == {"Paris": True, "Lyon": False}
        assert stages_of(await record(http, "Lyon"))["quiz"] == "done"

        async def no_answer(*_):
            raise PermanentError("It is silent.", "Wake it.")

        monkeypatch.setattr(Chat, "turn", no_answer)
        ok(await http.post("/submissions/Lyon/rerun", json={"stage": "quiz"}))
        await world.until(world.settled)
        (failed,) = world.of_type(recipe.QuizFailed)
        assert (failed.data.run, failed.data.cause) == (2, "It is silent.")
        shown = await record(http, "Lyon")
        assert (shown["status"], stages_of(shown)["quiz"]) == ("deployed", "failed")
        unknown = await http.post("/submissions/Lyon/rerun", json={"stage": "exam"})
        assert "profile, safety, evaluation, fidelity, quiz" in refused(unknown, 422)


def test_an_added_stage_keeps_every_guarantee_through_faults(recipe, models):
    told = [kind for seed in range(12) for *_, kind in run_virtually(tell(models, seed))]
    assert told.count("tiltyard.Quizzed.v1") > 12


@virtual
async def test_an_added_stage_runs_for_earlier_submissions_when_its_topic_is_read_from_the_start(
    models, request
):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m")
        await world.stop("stress")
        recipe = request.getfixturevalue("recipe")
        world.start("stress")
        await asyncio.sleep(30)
        assert len(world.of_type(recipe.Quizzed, "m")) == 1


def test_every_outcome_and_checkpoint_belongs_to_a_stage():
    listed = {kind for s in STAGES.values() for kind in (s.success, s.failure, s.checkpoint)}
    listed = tuple(listed - {None})
    results = {kind for kind in EVENT_TYPES.values() if issubclass(kind, StageResult)}
    assert results >= set(listed)
    assert all(issubclass(kind, listed) for kind in results)


def test_a_stage_comes_after_the_one_that_it_follows_and_names_its_own_failure():
    order = [None, *STAGES]
    for name, stage in STAGES.items():
        assert order.index(stage.follows) < order.index(name)
        assert stage.failed("cause", "remedy").stage == name
