"""What earlier releases offered and stored. Their folders never change."""

import gzip
import json
import shutil
from datetime import UTC, datetime

import pytest

from tests.compatibility.snapshot import RELEASES, answers, offered
from tests.support.installation import eventually, installation
from tiltyard_chassis.store.folder import FolderStore
from tiltyard_quantizer.manifest import complete_manifest, summary
from tiltyard_schemas import Topic, decode, fold_records

pytestmark = pytest.mark.parametrize(
    "release", sorted(RELEASES.iterdir()), ids=lambda path: path.name
)
SERVING = ("deployed", "protected")


def keeps(new, old):
    """Later releases may add fields."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(k in new and keeps(new[k], v) for k, v in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(keeps, new, old))
    return new == old


def stored_records(release):
    return {
        each["submission_id"]: each for each in json.loads((release / "records.json").read_text())
    }


def test_every_command_route_name_event_and_setting_is_still_there(release):
    assert sorted(set((release / "offered.txt").read_text().splitlines()) - offered()) == []


def test_its_events_fold_to_the_same_records(release):
    lines = (line.split(b"\t", 1) for line in (release / "events.tsv").read_bytes().splitlines())
    folded = fold_records(decode(v, Topic(topic.decode()), datetime.now(UTC)) for topic, v in lines)
    assert {each.status for each in folded.values()} >= {"protected", "torndown", "failed"}
    for name, record in stored_records(release).items():
        # A fold has no clock, so it has no GPU-hours for a deployment that still runs.
        running = (
            {"gpu_hours": 0.0} if folded[name].gpu_hours is None and record["deployment"] else {}
        )
        assert keeps(folded[name].model_dump(mode="json") | running, record)


def test_its_log_and_artifact_open_and_serve(release, tmp_path):
    (tmp_path / "log.sqlite").write_bytes(gzip.decompress((release / "log.sqlite.gz").read_bytes()))
    store = FolderStore(shutil.copytree(release / "store", tmp_path / "store"))
    records = stored_records(release)
    artifact = records["kept"]["artifact"]
    assert summary(complete_manifest(store, artifact["folder"], artifact["fingerprint"]))
    with installation(tmp_path, failed_seconds="none") as site:
        site.stop("quantizer", "stress")
        assert eventually(lambda: site.client.chat("production", "Hello")).model_name == "kept"
        serving = [name for name, each in records.items() if each["status"] in SERVING]
        for name in serving:
            site.wait(name, "deployed")
        engines = site.client.engines()
        assert {name: each.name for each in engines for name in each.submissions} == {
            name: records[name]["deployment"] for name in serving
        }
        assert {each.kind for each in engines} == {
            "dedicated" if release.name == "0.1.0" else "shared"
        }
        if release.name != "0.1.0":
            assert eventually(lambda: site.client.chat("tuned", "Hello")).model_name == "tuned"
            assert keeps(answers(site), json.loads((release / "answers.json").read_text()))
        for name, record in records.items():
            assert keeps(site.client.status(name).model_dump(mode="json"), record)
