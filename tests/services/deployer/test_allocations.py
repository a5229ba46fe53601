"""What an engine is started with."""

from tests.support.published_models import GPUS, config_of
from tiltyard_chassis.settings import Settings
from tiltyard_deployer.planning.allocations import allocations_for
from tiltyard_schemas import SubmissionSpec
from tiltyard_schemas.events.quantize import Artifact

SPEC = SubmissionSpec(model_repo="o/n")


def artifact(gigabytes, architecture="LlamaForCausalLM", **more):
    size = round(gigabytes * 1e9)
    sizes = {"num_parameters": size, "size_bytes": size, "context_length": 131072}
    return Artifact(folder="i/m", profile="fp8", architecture=architecture, **sizes, **more)


def on_l4(made, model="Llama-3.1-8B", **settings):
    settings = Settings(hardware={"l4": GPUS["l4"]}, **settings)
    return allocations_for(settings, SPEC, made, config_of(model), "m")


def limits(allocation):
    return (
        allocation.gpus,
        allocation.context_length,
        allocation.max_lora_rank,
        allocation.max_loras,
    )


def test_a_shared_engine_leaves_room_for_others_as_far_as_its_gpus_have_any():
    assert [*map(limits, on_l4(artifact(9))[:2])] == [(1, 1088, 0, 0), (1, 4096, 64, 4)]
    assert [*map(limits, on_l4(artifact(18))[:2])] == [(1, 1088, 0, 0), (1, 4096, 0, 0)]


def test_adapter_slots_come_out_of_the_cache():
    need, shared, *_ = on_l4(artifact(15))
    assert shared.max_loras == 4
    assert shared.max_num_seqs < need.max_num_seqs < 256


def test_an_adapter_always_gets_a_slot_of_its_rank():
    adapter = artifact(0.1, base=artifact(18), lora_rank=48)
    assert [*map(limits, on_l4(adapter)[:2])] == [(2, 1088, 64, 1), (2, 4096, 64, 4)]


def test_a_vision_tower_is_neither_loaded_nor_counted():
    made = artifact(19, "Gemma3ForConditionalGeneration")
    assert on_l4(made, "Gemma-3-12B").need.gpus == 2
    need, *_ = on_l4(made.model_copy(update={"loaded_bytes": 13 * 10**9}), "Gemma-3-12B")
    assert (need.gpus, need.language_model_only) == (1, True)
    assert not on_l4(artifact(9)).need.language_model_only


def test_the_sequences_stay_within_the_operators_tokens_for_a_step():
    sized = on_l4(artifact(9), engine_args=("--max-num-batched-tokens", "128"))
    assert sized.shared.max_num_seqs == 128
