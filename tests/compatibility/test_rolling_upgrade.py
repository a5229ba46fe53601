"""An earlier release's real services beside this one's, upgraded one at a time on one bus."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tests.compatibility.test_releases import keeps
from tests.support.installation import eventually, installation, on_kafka
from tiltyard.services import PORTS
from tiltyard_chassis.state.follower import scan_all
from tiltyard_schemas import RequestObserved, Topic, decode, fold_records
from tiltyard_schemas.release import RELEASE

# The stage that a new submission has begun when the service is replaced.
DOCUMENTED_ORDER = {
    "reaper": "profile",
    "deployer": "deploy",
    "quantizer": "quantize",
    "stress": "check",
    "scorer": "safety",
    "gateway": "deploy",
}
FOLD = """
import json, sys
from datetime import UTC, datetime
from tiltyard_schemas import Topic, decode, fold_records
events = [decode(v.encode(), Topic(t), datetime.now(UTC)) for t, v in json.load(sys.stdin)]
print(json.dumps({name: e.model_dump(mode="json") for name, e in fold_records(events).items()}))
"""


@pytest.mark.parametrize(
    "bus",
    [
        "kafka, in the documented order",
        pytest.param("embedded, in reverse", marks=pytest.mark.soak),
    ],
)
def test_nothing_is_dead_lettered_lost_or_wrongly_deleted(bus, earlier_release, tmp_path, request):
    kafka = bus.startswith("kafka")
    settings = on_kafka(request.getfixturevalue("kafka")) if kafka else {}
    order = list(DOCUMENTED_ORDER.items())[:: 1 if kafka else -1]
    with installation(tmp_path, start=False, grace_seconds=0, **settings) as site:
        site.own_variables = dict.fromkeys(PORTS, earlier_release)
        site.start()
        client = site.client
        assert site.get("gateway", "/openapi.json").json()["info"]["version"] != RELEASE
        elder, _ = site.deploy("elder", "last")
        client.promote("elder", "production")
        # Only its hold keeps it now: both releases must count that hold alike.
        client.deactivate("elder")
        folder = site.home / "store" / elder.artifact.folder
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        (engine,) = site.engines()[elder.deployment]

        previous = "last"
        for service, stage in order:
            client.submit(site.tiny(service, seed=len(service)), service)

            def begun(name=service, stage=stage):
                return any(e.stage == stage and e.started for e in client.status(name).stages)

            eventually(begun, pause=0.01)
            assert site.stop(service) == [0]
            del site.own_variables[service]
            site.start(service)
            record = site.wait(service)
            assert {each.state for each in record.stages} == {"done"}
            client.vote(client.battle("Hello").battle_id, "a")
            client.deactivate(previous)
            site.wait(previous, "torndown")
            assert client.chat("production", "Hello").model_name == "elder"
            previous = service

        eventually(lambda: sum(each.num_battles for each in client.submissions()) == 2 * len(order))
        kept = [client.status(name) for name in ("elder", previous)]
        assert [each.status for each in kept] == ["protected", "deployed"]
        eventually(lambda: set(site.engines()) == {each.deployment for each in kept})
        assert site.engines()[elder.deployment] == [engine]
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == files
        names = {each.artifact.name for each in kept}
        eventually(lambda: {path.name for path in folder.parent.iterdir()} == names)
        site.stop()

        async def read_all(bus):
            return [each async for batch in scan_all(bus, list(Topic)) for each in batch]

        records = site.on_bus(read_all)
    assert not [each for each in records if each.topic is Topic.DEAD_LETTERS]
    events = [decode(each.value, each.topic, datetime.now(UTC)) for each in records]
    for service in PORTS:
        stamps = {each.release for each in events if each.source == f"tiltyard/{service}"}
        assert stamps == {None, RELEASE}, f"both releases of the {service} wrote"

    # The earlier release reads all but the claims and the reaper's notes, and folds alike.
    records = [
        m
        for m, e in zip(records, events, strict=True)
        if type(e.data) is not RequestObserved and m.topic is not Topic.CLAIMS
    ]
    given = json.dumps([(each.topic, each.value.decode()) for each in records]).encode()
    theirs = subprocess.check_output([sys.executable, "-c", FOLD], input=given, env=earlier_release)
    ours = {name: each.model_dump(mode="json") for name, each in fold_records(events).items()}
    assert len(ours) == 8
    theirs = json.loads(theirs)
    for name, record in ours.items():
        # It cannot see the time on a shared engine.
        if record["shared_engine"]:
            del theirs[name]["gpu_hours"]
    assert keeps(ours, theirs)


def test_an_earlier_reaper_deletes_nothing_that_is_shared(earlier_release, tmp_path):
    with installation(tmp_path, start=False, sweep_seconds=0.3) as site:
        site.own_variables = {"reaper": earlier_release}
        site.start()
        client = site.client
        for name in ("first", "second"):
            client.submit(site.tiny(), name)
            record = site.wait(name)
        folder = site.home / "store" / record.artifact.folder
        files, (engine,) = sorted(folder.iterdir()), site.engines()[record.deployment]
        assert client.status("first").deployment == record.deployment
        client.teardown("first")
        site.wait("first", "torndown")
        # Its sweep has seen both, and has said that it leaves them.
        eventually(lambda: all(e in site.log("reaper") for e in (record.deployment, folder.name)))
        assert (sorted(folder.iterdir()), site.engines()[record.deployment]) == (files, [engine])
        assert client.chat("second", "Hello").model_output

        client.teardown("second")
        site.wait("second", "torndown")
        site.stop("reaper")
        del site.own_variables["reaper"]
        site.start("reaper")
        eventually(lambda: not (site.engines() or folder.exists()))
