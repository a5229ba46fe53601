"""Checkpoints as training tools leave them, checked against their configs."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.services.quantizer.running import plan_of, quantized
from tests.services.quantizer.tiny_families import save_tiny
from tiltyard_chassis.capacity.hardware import hardware_of
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.prompting.model_files import read_model_files
from tiltyard_chassis.settings import Settings
from tiltyard_quantizer.manifest import fingerprint_of
from tiltyard_quantizer.planning.fitting import plan_for
from tiltyard_schemas import SubmissionSpec

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture
def copy_of(saved, tmp_path):
    def copy(kind="qwen3"):
        if not (saved / kind).exists():
            save_tiny(saved / kind, kind)
        return shutil.copytree(saved / kind, tmp_path / "source")

    return copy


def rewrite(change):
    def apply(folder):
        tensors = {name: value.clone() for name, value in load_file(folder / WEIGHTS).items()}
        save_file(change(tensors), folder / WEIGHTS, {"format": "pt"})

    return apply


def renamed(old, new):
    return rewrite(lambda tensors: {re.sub(old, new, k): v for k, v in tensors.items()})


def without(pattern):
    return rewrite(lambda tensors: {k: v for k, v in tensors.items() if not re.search(pattern, k)})


def added(name, value):
    return rewrite(lambda tensors: tensors | {name: value})


def configured(**fields):
    def apply(folder):
        config = json.loads((folder / "config.json").read_text()) | fields
        (folder / "config.json").write_text(json.dumps(config))

    return apply


@pytest.mark.parametrize(
    ("kind", "damage", "words"),
    [
        ("qwen3", without("lm_head"), "lacks lm_head.weight"),
        ("qwen3", without("embed_tokens"), "lacks model.embed_tokens.weight"),
        ("qwen3", without(r"model\.norm"), "lacks model.norm"),
        ("qwen3", without(r"2\.mlp\.up_proj"), "lacks model.layers.2.mlp.up_proj.weight"),
        ("qwen3", without("k_norm"), "lacks model.layers.0.self_attn.k_norm.weight and 3 more"),
        ("qwen3", without(r"layers\.3"), "lacks model.layers.3,"),
        ("qwen3", without("layers"), "none of the layers"),
        ("qwen3", configured(num_hidden_layers=3), "has 4 layers, and its config.json gives 3"),
        ("qwen3", configured(vocab_size=380), "as [384, 128], and its config.json implies [380,"),
        ("qwen3", configured(num_key_value_heads=1), "implies [64, 128]"),
        ("qwen3", configured(intermediate_size=512), "mlp.down_proj.weight as [128, 256]"),
        ("qwen3", configured(architectures=["Qwen3ForSequenceClassification"]), "score.weight"),
        ("qwen3", renamed("^", "student."), "start with `student.model.`"),
        ("qwen3", added(QUERY, torch.empty(0)), "never gathered"),
        ("qwen3", added(QUERY, torch.ones(128 * 128)), f"{QUERY} as [16384]"),
        ("qwen3", added(QUERY.replace("weight", "lora_A.weight"), torch.ones(8, 128)), "unmerged"),
        ("qwen3", added(f"module.{QUERY}", torch.ones(128, 128)), "twice"),
        ("qwen3", added(QUERY, torch.ones(128, 128, dtype=torch.int8)), "already quantized"),
        ("qwen3", configured(auto_map={"AutoModel": "x.Y"}, architectures=["Y"]), "remote code"),
        ("mixtral", without(r"1\.block_sparse_moe\.experts\.3\.w2"), "experts.3.w2.weight"),
        ("mixtral", without(r"experts\.\d\.w2"), "experts.0.w2.weight"),
        ("mixtral", without(r"1\.block_sparse_moe\.experts"), "lacks the experts of"),
        ("mixtral", configured(num_local_experts=8), "experts.4.w1.weight"),
        ("gpt_oss", without(r"2\.mlp\.experts\.down_proj$"), "2.mlp.experts.down_proj"),
        ("lfm2", without(r"0\.conv\.in_proj"), "lacks model.layers.0.conv.in_proj"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused_by_name(copy_of, kind, damage, words):
    damage(source := copy_of(kind))
    with pytest.raises(BadInputError) as refusal:
        plan_of(source)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "leftover",
    [
        renamed(r"(layers\.\d)\.", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module."),
        renamed("^", "module._orig_mod."),
        renamed(r"^(.*?)(\.weight)$", r"base_model.model.\1.base_layer\2"),
        configured(quantization_config={"quant_method": "gptq", "bits": 4}),
        configured(auto_map={"AutoModelForCausalLM": "modeling.Qwen3ForCausalLM"}),
    ],
)
def test_what_a_training_tool_left_behind_is_removed(copy_of, tmp_path, leftover):
    clean = quantized(source := copy_of(), tmp_path / "clean")
    leftover(source)
    assert quantized(source, tmp_path / "out")["files"] == clean["files"]


def test_a_declared_quantization_with_packed_weights_is_refused_or_copied(copy_of):
    configured(quantization_config={"quant_method": "awq"})(source := copy_of())
    renamed(r"q_proj\.weight", "q_proj.qweight")(source)
    with pytest.raises(BadInputError, match=r"already quantized \(awq\)"):
        plan_of(source)
    assert b"awq" in plan_of(source, "none").small_files["config.json"]


@pytest.mark.parametrize("base", [WEIGHTS, "model-00001-of-00001.safetensors"])
def test_the_index_decides_between_two_copies_of_a_tensor(copy_of, tmp_path, base):
    source, patch = copy_of(), torch.ones(128, 128)
    files = dict.fromkeys(load_file(source / WEIGHTS), base) | {QUERY: "fix.safetensors"}
    (source / WEIGHTS).rename(source / base)
    save_file({QUERY: patch}, source / "fix.safetensors")
    (source / INDEX).write_text(json.dumps({"weight_map": files}))
    quantized(source, tmp_path / "out", "none")
    assert torch.equal(load_file(tmp_path / "out" / WEIGHTS)[QUERY], patch)


def test_a_token_with_no_embedding_is_a_warning_and_is_encoded_as_text(copy_of, tmp_path):
    path = str((source := copy_of()) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save(path)
    assert tokenizer.encode("<tool>").ids == [384]
    (warning,) = quantized(source, out := tmp_path / "out")["warnings"]
    assert "'<tool>'" in warning
    files = read_model_files(lambda n: (out / n).read_bytes() if (out / n).exists() else None)
    assert max(tokens := files.tokenizer.encode("a <tool>")) < 384
    assert files.tokenizer.decode(tokens) == "a <tool>"


def test_another_models_tokenizer_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="has 384 tokens, and its embeddings have 300 rows"):
        plan_of(save_tiny(tmp_path, "llama", vocab_size=300))


def test_a_word_piece_vocabulary_becomes_the_tokenizer_that_transformers_makes(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=16, dim=32, n_heads=2, n_layers=1)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "##s", "!"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    plan, text = plan_of(tmp_path), "Cafés closed!"
    built = Tokenizer.from_str(plan.small_files["tokenizer.json"].decode())
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert built.encode(text).ids == expected == [2, 5, 6, 1, 7, 3]
    bare = {name: data for name, data in plan.small_files.items() if name != "tokenizer.json"}
    assert fingerprint_of(plan, None) != fingerprint_of(plan._replace(small_files=bare), None)


@pytest.mark.slow
def test_other_old_tokenizer_files_are_converted_by_transformers(copy_of):
    source = copy_of("gpt2")
    original = Tokenizer.from_file(str(source / "tokenizer.json"))
    original.model.save(str(source))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).unlink()
    built = Tokenizer.from_str(plan_of(source).small_files["tokenizer.json"].decode())
    assert built.encode("the cat sat").ids == original.encode("the cat sat").ids


def test_quantizing_nothing_is_an_error_unless_the_profile_was_only_the_default(copy_of):
    checkpoint = plan_of(copy_of("mamba"), "none").checkpoint
    spec = SubmissionSpec(model_repo="org/mamba")
    hardware = hardware_of(Settings(), spec)
    with pytest.raises(BadInputError, match=r"quantize nothing.*Mamba-1"):
        plan_for(checkpoint, spec.model_copy(update={"profile": "w8a8"}), hardware)
    plan = plan_for(checkpoint, spec, hardware)
    assert plan.profile == "none"
    assert plan.checkpoint.warnings[0].startswith("No weights are quantized")


def test_both_sizes_count_the_same_files(copy_of, tmp_path):
    manifest = quantized(source := copy_of(), tmp_path / "out")
    on_disk = sum(path.stat().st_size for path in source.iterdir())
    assert manifest["source_bytes"] == pytest.approx(on_disk, abs=5000)
    copied = quantized(source, tmp_path / "copy", "none")
    assert copied["source_bytes"] == copied["size_bytes"]


def test_the_command_says_first_that_most_is_kept_and_imports_no_framework(tmp_path):
    source = save_tiny(tmp_path / "source", "llama", vocab_size=8192)
    command = [sys.executable, "-X", "importtime", "-m", "tiltyard", "quantize", "--device=cpu"]
    run = subprocess.run(
        [*command, source, tmp_path / "out"], capture_output=True, text=True, check=True
    )
    assert run.stdout.startswith("Warning: Most of the weights are not quantized")
    assert not re.search(r"\| +(torch|transformers|tiltyard_schemas)$", run.stderr, re.MULTILINE)
