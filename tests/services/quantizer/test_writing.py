import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from xxhash import xxh3_128_hexdigest

from tests.services.quantizer.running import plan_of, quantized
from tests.support.damage import zero_part_of_a_shard
from tests.support.s3 import BUCKET
from tiltyard_chassis.errors import BadInputError, PermanentError, StoppedError
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.store.folder import FolderStore
from tiltyard_chassis.store.integrity import MANIFEST
from tiltyard_chassis.store.model_origins import check_origin
from tiltyard_quantizer.planning import plan
from tiltyard_quantizer.sources.s3 import S3Source
from tiltyard_quantizer.writing import artifact
from tiltyard_quantizer.writing.artifact import RunOptions, quantize
from tiltyard_quantizer.writing.restoring import with_earlier_roundings
from tiltyard_schemas import SubmissionSpec

DIE_AFTER_TWO_SHARDS = """
import os, sys
from pathlib import Path
from tests.services.quantizer.running import quantized
from tiltyard_quantizer.planning import plan
plan.MIN_SHARD_BYTES, done = 100_000, []
on_shard = lambda file: done.append(file) or len(done) < 2 or os.kill(os.getpid(), 9)
quantized(Path(sys.argv[1]), Path(sys.argv[2]), threads=1, on_shard=on_shard)
"""


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(plan, "MIN_SHARD_BYTES", 100_000)


def test_the_manifest_describes_every_file_and_layer(tiny_llama, tmp_path):
    manifest = quantized(tiny_llama, tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.name != MANIFEST}
    sums = {n: {"size": len(d), "xxh3_128": xxh3_128_hexdigest(d)} for n, d in files.items()}
    assert manifest["files"] == sums
    assert len(manifest["relative_errors"]) == 14
    assert set(manifest["seconds"]) == {"inspect", "read", "quantize", "checksum", "write", "total"}


def test_a_killed_run_shows_nothing_and_resumes_at_its_last_shard(tiny_llama, tmp_path):
    out = tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", DIE_AFTER_TWO_SHARDS, tiny_llama, out])
    assert (killed.returncode, out.exists()) == (-9, False)
    resumed = quantized(tiny_llama, out)
    assert resumed["resumed_shards"] == 2
    assert resumed["files"] == quantized(tiny_llama, tmp_path / "whole")["files"]
    assert {path.name for path in tmp_path.iterdir()} == {"out", "whole"}


@pytest.mark.parametrize("profile", ["w4a16-calibrated", "w8a8-calibrated"])
@pytest.mark.parametrize("batch_tokens", [8192, 300])
def test_a_stopped_calibration_resumes_to_the_same_bytes(
    tiny_llama, tmp_path, monkeypatch, profile, batch_tokens
):
    monkeypatch.setattr("tiltyard_quantizer.calibration.backend._BATCH_TOKENS", batch_tokens)
    stop, done = threading.Event(), []
    layers = [
        {plan.layer_of(s.tensor.name) for s in e.steps} for e in plan_of(tiny_llama, profile).shards
    ]
    (first_layer,) = [n for n, held in enumerate(layers) if 0 in held]
    assert 1 not in layers[first_layer]

    def on_shard(file):
        done.append(file)
        if len(done) == first_layer + 1:
            stop.set()

    with pytest.raises(StoppedError):
        quantized(tiny_llama, tmp_path / "out", profile, stop=stop, on_shard=on_shard)
    resumed = quantized(tiny_llama, tmp_path / "out", profile)
    assert resumed["resumed_shards"] == first_layer + 1
    assert resumed["files"] == quantized(tiny_llama, tmp_path / "whole", profile)["files"]


def test_an_artifact_of_the_same_source_and_profile_is_linked(tiny_llama, tmp_path):
    store = FolderStore(tmp_path)
    first = quantize(plan_of(tiny_llama), store, "first", RunOptions())
    assert (
        quantize(
            plan_of(tiny_llama, "fp8"), store, "fp8", RunOptions(identical_artifacts=["first"])
        )["reused_from"]
        is None
    )
    second = quantize(
        plan_of(tiny_llama), store, "second", RunOptions(identical_artifacts=["fp8", "first"])
    )
    assert (second["reused_from"], second["files"]) == ("first", first["files"])
    assert (tmp_path / "second/config.json").samefile(tmp_path / "first/config.json")


def test_a_stale_worker_never_deletes_what_its_successor_finished(
    tiny_llama, tmp_path, monkeypatch
):
    store, work, look = FolderStore(tmp_path), plan_of(tiny_llama), artifact.intact_manifest

    def overtaken(*arguments):
        monkeypatch.setattr(artifact, "intact_manifest", look)
        found = look(*arguments)
        quantize(work, store, "it", RunOptions())
        return found

    def fail(done, total):
        raise MemoryError

    monkeypatch.setattr(artifact, "intact_manifest", overtaken)
    with pytest.raises(MemoryError):
        quantize(work, store, "it", RunOptions(on_progress=fail))
    assert look(store, "it", artifact.fingerprint_of(work, None))


def test_a_model_in_s3_is_pinned_by_its_etags(s3, tiny_llama, tmp_path):
    url, source = s3.new_folder(), shutil.copytree(tiny_llama, tmp_path / "source")
    prefix, client = url.split("/", 3)[3], s3.client()
    for path in source.iterdir():
        client.upload_file(str(path), BUCKET, f"{prefix}/run/{path.name}")
    settings = Settings(s3_endpoint_url=s3.endpoint, s3_model_prefixes=[f"{url}/run"])
    check_origin(settings, SubmissionSpec(model_repo=f"{url}/run/"))
    for outside in (f"{url}/running", f"{url}/run/../other"):
        with pytest.raises(BadInputError):
            check_origin(settings, SubmissionSpec(model_repo=outside))
    files = quantized(S3Source(f"{url}/run", settings), tmp_path / "out")["files"]
    assert files == quantized(source, tmp_path / "local")["files"]

    pinned, weights = plan_of(S3Source(f"{url}/run", settings)), source / "model.safetensors"
    client.put_object(
        Bucket=BUCKET, Key=f"{prefix}/run/{weights.name}", Body=weights.read_bytes()[::-1]
    )
    with pytest.raises(BadInputError, match="changed while it was being read"):
        quantize(pinned, FolderStore(tmp_path), "mixed", RunOptions())


def test_an_identical_artifact_that_cannot_be_copied_is_quantized_again(
    tiny_llama, tmp_path, monkeypatch
):
    def refuse(*_):
        raise PermanentError("Could not copy: InvalidArgument.", "")

    store = FolderStore(tmp_path)
    first = quantize(plan_of(tiny_llama), store, "first", RunOptions())
    monkeypatch.setattr(store, "copy", refuse)
    second = quantize(
        plan_of(tiny_llama), store, "second", RunOptions(identical_artifacts=["first"])
    )
    assert (second["reused_from"], second["files"]) == (None, first["files"])


def test_a_damaged_artifact_is_neither_linked_nor_kept(tiny_llama, tmp_path):
    store, work = FolderStore(tmp_path), plan_of(tiny_llama)
    first = quantize(work, store, "first", RunOptions())
    shard = zero_part_of_a_shard(tmp_path / "first")
    for folder in ("second", "first"):
        made = quantize(work, store, folder, RunOptions(identical_artifacts=["first"]))
        assert made["reused_from"] is None
        checksum = xxh3_128_hexdigest((tmp_path / folder / shard).read_bytes())
        assert checksum == first["files"][shard]["xxh3_128"]


def test_a_damaged_shard_is_not_resumed(tiny_llama, tmp_path):
    store, work, stop, done = FolderStore(tmp_path), plan_of(tiny_llama), threading.Event(), []

    def on_shard(file):
        done.append(file)
        if len(done) == 2:
            stop.set()

    with pytest.raises(StoppedError):
        quantize(work, store, "it", RunOptions(threads=1, stop=stop, on_shard=on_shard))
    shard = zero_part_of_a_shard(tmp_path / "it")
    made = quantize(work, store, "it", RunOptions())
    assert made["resumed_shards"] == 1
    checksum = xxh3_128_hexdigest((tmp_path / "it" / shard).read_bytes())
    assert checksum == made["files"][shard]["xxh3_128"]


@pytest.mark.parametrize("profile", ["w8a8", "fp8", "w4a16"])
def test_what_0_1_0_wrote_is_kept_and_can_be_made_again(
    tiny_llama, earlier_release, tmp_path, monkeypatch, profile
):
    monkeypatch.undo()  # 0.1.0 runs with shards of the usual size.
    old, warnings = tmp_path / "old", []
    command = [sys.executable, "-P", "-m", "tiltyard", "quantize", tiny_llama, old, "--json"]
    printed = subprocess.check_output(
        [*command, "--profile", profile, "--device", "cpu"], env=os.environ | earlier_release
    )
    before = json.loads(printed)
    assert "rounding_version" not in before
    assert quantized(tiny_llama, old, profile, on_warning=warnings.append) == before
    new, changed = quantized(tiny_llama, tmp_path / "new", profile), profile != "w8a8"
    assert len(warnings) == changed
    assert (new["files"] != before["files"]) == changed
    assert (new["fingerprint"] != before["fingerprint"]) == changed
    *_, earliest = with_earlier_roundings(plan_of(tiny_llama, profile))
    again = quantize(earliest, FolderStore(tmp_path), "again", RunOptions())
    assert (again["files"], again["fingerprint"]) == (before["files"], before["fingerprint"])
