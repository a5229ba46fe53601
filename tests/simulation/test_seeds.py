import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from functools import partial

import pytest

from tests.simulation import outside
from tests.simulation.scenario import tell
from tests.simulation.world import GuaranteeBrokenError
from tests.support.environments import ROOT
from tests.support.latency_curves import run_virtually
from tiltyard_chassis.runtime import worker
from tiltyard_chassis.runtime.context import Context
from tiltyard_reaper import removal
from tiltyard_reaper.removal import Removal
from tiltyard_schemas import ResourceReleased, TeardownRequested
from tiltyard_schemas.fold.claims import Claims
from tiltyard_schemas.fold.control import Control
from tiltyard_schemas.fold.submission import Submission
from tiltyard_scorer.feedback import ledger
from tiltyard_scorer.ratings import tally


def run_seeds(count, first=0):
    cores = min(os.cpu_count() or 1, 10)
    edges = [first + count * share // cores for share in range(cores + 1)]

    def run(share):
        seeds = (str(edges[share]), str(edges[share + 1] - 1))
        command = [sys.executable, "-m", "tests.simulation", *seeds]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    with ThreadPoolExecutor(cores) as pool:
        for done in pool.map(run, range(cores)):
            assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]


def test_20_seeds_keep_every_guarantee():
    run_seeds(20, first=20_000)


@pytest.mark.soak
@pytest.mark.timeout(3 * 3600)
def test_20_000_seeds_keep_every_guarantee():
    run_seeds(20_000)


@pytest.mark.slow
def test_a_seed_repeats_itself_in_another_process(tmp_path):
    program = (
        "import hashlib, sys\n"
        "from tests.simulation.scenario import tell\n"
        "from tests.simulation.world import save_models\n"
        "from tests.support.latency_curves import run_virtually\n"
        "models = save_models(sys.argv[1])\n"
        "told = [run_virtually(tell(models, seed)) for seed in (1, 3)]\n"
        "print(sum(map(len, told)), hashlib.sha256(repr(told).encode()).hexdigest())"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program, tmp_path / salt],
            cwd=ROOT,
            env=os.environ | {"PYTHONHASHSEED": salt},
        )
        for salt in "12"
    )
    assert first == second
    assert int(first.split()[0]) > 120


def commit_before_publishing(monkeypatch):
    monkeypatch.setattr(worker.Backlog, "finished", lambda backlog: backlog.read)


def torndown_without_looking(monkeypatch):
    plan_cluster = removal.plan_cluster

    def take_it_for_gone(installation, state, listed, *before):
        plan, careful = (plan_cluster(installation, state, seen, *before) for seen in ([], listed))
        return replace(plan, delete_deployments=careful.delete_deployments)

    monkeypatch.setattr(removal, "plan_cluster", take_it_for_gone)


def delete_an_engine_with_its_first_submission(monkeypatch):
    plan_cluster = removal.plan_cluster

    def treat_as_host(installation, state, listed, *before):
        plan, engines = plan_cluster(installation, state, listed, *before), state.claims.engines
        plan.delete_deployments += [
            (e, []) for e in listed if e.name in engines and engines[e.name].ended
        ]
        return plan

    monkeypatch.setattr(removal, "plan_cluster", treat_as_host)


def let_a_release_pass_a_claim(monkeypatch):
    apply, publish_all = Claims.apply, Context.publish_all

    def heedless(claims, event):
        if isinstance(event.data, ResourceReleased) and (resource := claims.get(event.subject)):
            resource.released = True
            resource.claims.clear()
        return apply(claims, event)

    async def slow_to_release(context, events):
        """The race is rare, so the test widens it."""
        if any(isinstance(each.data, ResourceReleased) for each in events):
            await asyncio.sleep(8)
        return await publish_all(context, events)

    monkeypatch.setattr(Claims, "apply", heedless)
    monkeypatch.setattr(Context, "publish_all", slow_to_release)


def ignore_a_hold(monkeypatch):
    request = Control._request

    def heedless(control, event):
        if isinstance(event.data, TeardownRequested):
            control.controls[event.subject].holds.clear()
        request(control, event)

    monkeypatch.setattr(Control, "_request", heedless)


def count_a_duplicate_vote(monkeypatch):
    monkeypatch.setattr(tally._Digests, "add", lambda _, digests: list(range(len(digests))))


def count_feedback_twice(monkeypatch):
    monkeypatch.setattr(ledger._Column, "has", lambda *_: False)


def trust_the_producers_clock(monkeypatch):
    monkeypatch.setattr(Submission, "observed_at", lambda _, request: request.time.timestamp())


def delete_before_catching_up(monkeypatch):
    create, deliver = Removal.__init__, outside._Reader.deliver

    def hasty(controller, context):
        view = copy(context.view)
        view.catch_up = partial(asyncio.sleep, 0)
        create(controller, replace(context, view=view))

    async def slow_to_read(reader):
        """The race is rare, so the test widens it."""
        if reader.process.service == "reaper":
            await asyncio.sleep(8)
        return await deliver(reader)

    monkeypatch.setattr(Removal, "__init__", hasty)
    monkeypatch.setattr(outside._Reader, "deliver", slow_to_read)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "caught_as", "first"),
    [
        (commit_before_publishing, "Still waiting", 0),
        (torndown_without_looking, "resources are still there", 5),
        (delete_an_engine_with_its_first_submission, "though it is wanted", 0),
        (let_a_release_pass_a_claim, "deleted", 159),
        (ignore_a_hold, "while it was protected", 25),
        (count_a_duplicate_vote, "battles are counted", 0),
        (count_feedback_twice, "a worse canary was not rolled back", 7),
        (trust_the_producers_clock, "before its grace was over", 15),
        (delete_before_catching_up, "though it is wanted", 2),
    ],
)
def test_a_planted_fault_is_caught(models, monkeypatch, plant, caught_as, first):
    """The search starts at a seed that has caught it. Any change to a story moves those."""
    plant(monkeypatch)
    for seed in range(first, first + 500):
        try:
            run_virtually(tell(models, seed))
        except GuaranteeBrokenError as error:
            if caught_as in str(error):
                print(f"Seed {seed} caught it.")
                return
    pytest.fail("No seed caught it.")
