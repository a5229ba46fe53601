"""Popular models are planned for five GPUs, and vLLM's own code judges each plan."""

import json
import subprocess
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.environments import ROOT
from tests.support.published_models import GPUS, MODELS, save_hollow
from tests.support.vllm import torchvision_path, vllm_python, vllm_variables
from tiltyard_chassis.capacity.hardware import hardware_named
from tiltyard_chassis.capacity.shapes import Shape
from tiltyard_chassis.capacity.sizing import OVERHEAD, SAMPLER_BYTES
from tiltyard_chassis.cluster import Deployment
from tiltyard_chassis.cluster.kserve_manifest import MODEL_FOLDER, render
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.settings import Settings
from tiltyard_deployer.planning.allocations import allocations_for
from tiltyard_quantizer.inspection.checkpoint import inspect
from tiltyard_quantizer.planning import fitting
from tiltyard_quantizer.planning.plan import make_plan
from tiltyard_quantizer.sources.folder import FolderSource
from tiltyard_schemas import Allocated, SubmissionSpec

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PROFILES = ("w8a8", "fp8", "w4a16", "none")


class Planned(NamedTuple):
    case: dict
    allocation: Allocated
    shape: Shape


def on_kserve(gpu, **traits):
    cluster = {"cluster": "kserve", "store": "s3://b/f", "kserve_sidecar_image": "tiltyard"}
    return Settings(hardware={gpu: GPUS[gpu] | traits}, **cluster)


class Planner:
    def __init__(self, folder, name, monkeypatch):
        self.folder = folder / name
        self.checkpoint = inspect(FolderSource(save_hollow(self.folder / "source", name)))
        assert self.checkpoint.num_parameters / 1e9 == pytest.approx(MODELS[name][0], abs=0.01)
        self.make = cache(lambda *how: make_plan(self.checkpoint, *how))
        self.monkeypatch = monkeypatch

    def plan(self, gpu, profile, **traits):
        """Plans as the quantizer and the deployer do, for an engine that others may share."""
        self.monkeypatch.setattr(fitting, "make_plan", lambda _, *how: self.make(*how))
        settings = on_kserve(gpu, **traits)
        spec = SubmissionSpec(model_repo="o/n", profile=profile)
        plan = fitting.plan_for(self.checkpoint, spec, hardware_named(settings, gpu))
        config = json.loads(plan.small_files["config.json"])
        sized = allocations_for(settings, spec, fitting.planned_artifact(plan, "f"), config, "m")
        return self.as_case(gpu, plan, sized.shared)

    def as_case(self, gpu, plan, allocation):
        shape = fitting.shape_of(plan)
        (folder := self.folder / f"{plan.profile}-{shape.group_size}").mkdir(exist_ok=True)
        (folder / "config.json").write_bytes(plan.small_files["config.json"])
        deployment = Deployment("i", None, fitting.planned_artifact(plan, "f"), allocation)
        container = render(on_kserve(gpu), deployment, "n")["spec"]["predictor"]["containers"][0]
        arguments = [str(folder) if each == MODEL_FOLDER else each for each in container["args"]]
        sampler = allocation.max_num_seqs * shape.config["vocabulary"] * SAMPLER_BYTES
        case = {
            "command": [*container["command"], *arguments],
            "gpu": GPUS[gpu]["gpu"],
            "capability": hardware_named(on_kserve(gpu), gpu).capability,
            "memory_bytes": GPUS[gpu]["memory_gb"] * 10**9,
            "overhead_bytes": OVERHEAD + sampler,
        }
        return Planned(case, allocation, shape)

    def forced(self, gpu, profile, gpus, group=128, sequences=1):
        """An engine that sizing has had no say in."""
        limits = {"context_length": 1088, "gpus": gpus, "max_num_seqs": sequences}
        plan = self.make(profile, group)
        towers = fitting.shape_of(plan).has_towers
        allocation = Allocated(
            deployment="m", hardware_class=gpu, language_model_only=towers, **limits
        )
        return self.as_case(gpu, plan, allocation)


def by_vllm(folder, planned):
    cases, report = folder / "cases.json", folder / "report.json"
    cases.write_text(json.dumps({name: each.case for name, each in planned.items()}))
    path = {"PYTHONPATH": f"{torchvision_path()}:{ROOT / 'tests/services/quantizer'}"}
    command = [vllm_python(), Path(__file__).with_name("vllm_checks.py"), cases, report]
    with (folder / "vllm.log").open("w") as log:
        subprocess.run(command, env=vllm_variables() | path, stdout=log, check=True, timeout=900)
    return json.loads(report.read_text())


def assert_starts(name, planned, found):
    """vLLM starts it, and needs no more memory than sizing has counted, and not much less."""
    assert "error" not in found, (name, found)
    _, allocation, shape = planned
    gpus = allocation.gpus
    slots = allocation.max_loras * shape.lora_slot_bytes(allocation.max_lora_rank, gpus)
    sequence = shape.cache.startup_bytes(gpus, allocation.context_length, found["in_flight"])
    assert shape.weight_bytes / gpus == pytest.approx(found["weight_bytes"], rel=0.01), name
    assert found["lora_bytes"] <= slots <= 1.25 * found["lora_bytes"], name
    assert 0.98 < sequence / found["sequence_bytes"] < 1.15, name


@pytest.mark.soak
def test_vllm_starts_the_hardest_plans_and_not_what_sizing_avoids(tmp_path, monkeypatch):
    qwen, hybrid = (
        Planner(tmp_path, name, monkeypatch) for name in ("Qwen2.5-72B", "Nemotron-Nano-9B-v2")
    )
    planned = {"split": qwen.plan("l40s", "w4a16"), "hybrid": hybrid.plan("l4", None)}
    assert (planned["split"].allocation.gpus, planned["split"].shape.group_size) == (2, 64)
    avoided = {
        "29568": qwen.forced("l40s", "w4a16", gpus=2),
        "Mamba": hybrid.forced("l4", "none", gpus=1, sequences=256),
    }
    found = by_vllm(tmp_path, planned | avoided)
    for name, each in planned.items():
        assert_starts(name, each, found[name])
    assert "14784" in found["29568"]["error"]
    assert "Mamba" in found["Mamba"]["error"]


def plan_everywhere(name, planner):
    """Returns the distinct plans, and an engine on one GPU for each that was refused as too big."""
    planned, causes = {}, {}
    for gpu, profile, most in product(GPUS, PROFILES, (8, 1)):
        try:
            each = planner.plan(gpu, profile, gpus_per_node=most)
            planned[json.dumps(each.case)] = (f"{name} {profile} on {most} x {gpu}", each)
        except BadInputError as error:
            causes[gpu, profile, most] = error.cause
    # Only a compiled kernel says this, so it is not put to vLLM.
    for most in (8, 1):
        assert "cannot run w8a8" in causes.pop(("b200", "w8a8", most))
    assert all(most == 1 for *_, most in causes), causes
    refused = {f"{name} {p} on 1 x {gpu}": planner.forced(gpu, p, gpus=1) for gpu, p, _ in causes}
    return dict(planned.values()), refused


@pytest.mark.soak
@pytest.mark.timeout(1000)
@pytest.mark.parametrize("third", range(3))
def test_a_plan_starts_in_vllm_and_is_refused_only_if_it_could_not(tmp_path, monkeypatch, third):
    planned, refused = {}, {}
    for name in list(MODELS)[third::3]:
        more, too_big = plan_everywhere(name, Planner(tmp_path, name, monkeypatch))
        planned, refused = planned | more, refused | too_big
    found = by_vllm(tmp_path, planned | refused)
    print(f"{len(planned)} plans, and {len(refused)} refusals.")
    assert {key: found[key]["error"] for key in planned if "error" in found[key]} == {}
    for key, each in planned.items():
        assert_starts(key, each, found[key])
    assert {key: found[key] for key in refused if "cache" not in found[key].get("error", "")} == {}
