"""`tiltyard doctor --artifacts` finds damage, and `tiltyard repair` undoes it."""

import asyncio
import os

import pytest
from typer.testing import CliRunner

from tests.support.adapters import plain_adapter
from tests.support.damage import zeroed
from tests.support.engines import save_tiny_llama
from tiltyard.cli import build_app
from tiltyard_chassis.runtime.job import Job
from tiltyard_chassis.runtime.wiring import open_context, store_of
from tiltyard_chassis.settings import load_settings
from tiltyard_quantizer import preparation
from tiltyard_quantizer.planning.fitting import plan_for
from tiltyard_quantizer.stage import quantize_submission
from tiltyard_quantizer.writing.restoring import with_earlier_roundings
from tiltyard_schemas import SubmissionCreated, SubmissionSpec


def run(*words):
    done = CliRunner().invoke(build_app(words[0]), words)
    return done.exit_code, f"{done.output} {done.exception or ''}"


async def quantize(settings, name, model, **fields):
    async with open_context("quantizer", settings) as context:
        spec = SubmissionSpec(model_repo=str(model), **fields)
        await context.publish(name, SubmissionCreated.of(spec))
        await context.view.catch_up()
        quantized = await quantize_submission(
            Job(context, context.view.state.get(name), "quantize")
        )
        await context.publish(name, quantized)
        return quantized.artifact.folder


@pytest.fixture(params=["folder", "s3"])
def stored(request, tmp_path, monkeypatch):
    """The store, the folder of the submission m, and its source."""
    monkeypatch.setenv("TILTYARD_HOME", str(tmp_path))
    monkeypatch.setattr("tiltyard.commands.bus_access.configure_logs", lambda *_: None)
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        monkeypatch.setenv("TILTYARD_STORE", s3.new_folder())
        monkeypatch.setenv("TILTYARD_S3_ENDPOINT_URL", s3.endpoint)
    settings = load_settings(local_roots=[tmp_path], quantize_device="cpu")
    monkeypatch.setenv("TILTYARD_QUANTIZE_DEVICE", "cpu")
    model = save_tiny_llama(tmp_path / "model")
    return store_of(settings), asyncio.run(quantize(settings, "m", model)), model


def test_doctor_names_the_damage_and_repair_restores_the_same_bytes(stored):
    store, folder, model = stored
    assert run("doctor", "--artifacts")[0] == 0
    files = store.files(folder)
    shard = max(files, key=lambda file: file.size).key
    whole = store.read(shard)

    store.write(shard, zeroed(whole))
    code, said = run("doctor", "--artifacts")
    assert code == 1
    assert f"{shard.rpartition('/')[2]} does not match its checksum" in said
    assert "`tiltyard repair m`" in said
    assert run("repair", "m")[0] == 0
    assert store.read(shard) == whole

    store.delete(folder)
    assert "artifact of m is missing" in run("doctor", "--artifacts")[1]
    assert run("repair", "m")[0] == 0
    assert [file.key for file in store.files(folder)] == [file.key for file in files]

    # A source that was only touched still serves, and one with other weights does not.
    store.write(shard, whole[:100])
    os.utime(model / "model.safetensors", (0, 0))
    assert run("repair", "m")[0] == 0
    assert run("doctor", "--artifacts")[0] == 0
    store.write(shard, whole[:100])
    save_tiny_llama(model, seed=1)
    assert "has changed" in run("repair", "m")[1]
    assert (store.read(shard), len(store.files(folder))) == (whole[:100], len(files))


@pytest.mark.parametrize("stored", ["folder"], indirect=True)
def test_an_adapter_its_base_and_a_merged_model_are_each_repaired(stored, tmp_path):
    store, base, model = stored
    adapter = plain_adapter(model, tmp_path / "adapter")
    settings = load_settings(local_roots=[tmp_path], engine="builtin")
    loaded = asyncio.run(quantize(settings, "loaded", adapter))
    merged = asyncio.run(quantize(settings, "merged", adapter, merge_adapter=True))
    for name, key in (
        ("loaded", f"{loaded}/adapter_model.safetensors"),
        ("loaded", f"{base}/model.safetensors"),
        ("merged", f"{merged}/model.safetensors"),
    ):
        whole = store.read(key)
        store.write(key, zeroed(whole))
        assert f"`tiltyard repair {name}`" in run("doctor", "--artifacts")[1]
        assert run("repair", name)[0] == 0
        assert store.read(key) == whole
    assert "3 verified" in run("doctor", "--artifacts")[1]

    store.delete(merged)
    plain_adapter(model, adapter, seed=1)
    assert "has changed" in run("repair", "merged")[1]


@pytest.mark.parametrize("stored", ["folder"], indirect=True)
def test_an_artifact_is_repaired_with_the_rounding_that_made_it(stored, tmp_path, monkeypatch):
    store, _, model = stored
    settings = load_settings(local_roots=[tmp_path], engine="builtin")
    with monkeypatch.context() as earlier:
        earlier.setattr(
            preparation, "plan_for", lambda *a: [*with_earlier_roundings(plan_for(*a))][-1]
        )
        folder = asyncio.run(quantize(settings, "old", model, profile="w4a16"))
    assert asyncio.run(quantize(settings, "new", model, profile="w4a16")) != folder
    whole = store.read(shard := f"{folder}/model.safetensors")
    store.delete(folder)
    assert run("repair", "old")[0] == 0
    assert store.read(shard) == whole
    store.write(shard, whole[:100])
    os.utime(model / "model.safetensors", (0, 0))
    assert run("repair", "old")[0] == 0
    assert store.read(shard) == whole
