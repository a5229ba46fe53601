"""A tiny random model of any family, made by shrinking the family's default config."""

import json

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.engines import save_tokenizer

# GPT-BigCode's module needs this decorator, which the pinned torch no longer has.
vars(torch.jit).setdefault("script", lambda function: function)

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# These are transformers' causal families whose architecture is in vLLM's registry.
FAMILIES = """
    afmoe apertus arcee axk1 bloom cohere cohere2 cohere2_moe cwm dbrx deepseek_v2 deepseek_v3
    deepseek_v32 deepseek_v4 ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon falcon_h1
    falcon_mamba flex_olmo gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text gemma4
    gemma4_text gemma4_unified glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt-sw3 gpt2
    gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4
    hyperclovax inkling_text jais2 jamba kimi_linear laguna lfm2 lfm2_moe llama llama4
    llama4_text longcat_flash mamba mamba2 mellum mimo_v2_flash minicpm3 minimax_m2 ministral3
    mistral mixtral nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt phi phi3 qwen2
    qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen4_exp qwen4_exp_text seed_oss smollm3 stablelm starcoder2 vaultgemma zamba2
""".split()  # noqa: SIM905
# transformers needs timm to make this family's vision tower. `gemma3n_text` is the rest of it.
NOT_MADE = {"gemma3n"}
VISION_FAMILIES = ["llava", "mistral3", "qwen2_5_vl", "qwen3_vl_moe"]
LAYERS, VOCABULARY = 4, 384
TOKENS = torch.arange(5, 29).view(1, -1)

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "hidden_size n_embd d_model word_embed_proj_dim out_hidden_size embedding_size",
    256: "intermediate_size ffn_dim ffn_hidden_size n_inner intermediate_size_mlp "
    "dense_intermediate_size max_position_embeddings n_positions max_seq_len mamba_d_ssm",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size head_dim global_head_dim "
    "v_head_dim q_lora_rank kv_lora_rank mamba_head_dim mamba_d_head index_head_dim o_lora_rank",
    32: "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim rotary_dim "
    "hidden_size_per_layer_input laurel_rank linear_head_dim index_topk adapter_rank",
    16: "mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts "
    "num_experts_per_token num_hidden_layers num_layers n_layer n_layers",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads linear_num_key_heads "
    "linear_num_value_heads linear_num_heads index_n_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers depth "
    "bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {field: size for size, fields in _SIZES.items() for field in fields.split()}
# These fields of the language model's config cannot be found by shrinking.
_ROTARY_HEAD = {"head_dim": 32}
_HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
}
SPECIAL = {
    "axk1": _ROTARY_HEAD,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 128},
    },
    "deepseek_v3": _ROTARY_HEAD,
    "falcon": {"ffn_hidden_size": 512},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 4,
        "moe_intermediate_size": 64,
    },
    "granitemoehybrid": _HYBRID | {"position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {
        "interleave_moe_layer_step": 2,
        "moe_layers": [1, 3],
        "no_rope_layers": [1, 1, 1, 0],
        "num_experts_per_tok": 1,
    },
    "longcat_flash": _ROTARY_HEAD | {"num_layers": 2, "zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen2_5_vl_text": _SECTIONS,
    "qwen2_vl_text": _SECTIONS,
    "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen3_vl_moe_text": _SECTIONS | {"moe_intermediate_size": 96},
    "qwen3_vl_text": _SECTIONS,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 32,
        "indexer_compress_ratio": 4,
    },
}
# Published configs have these fields, which vLLM reads and transformers does not write.
_GROUPS = {"n_group": 1, "topk_group": 1}
_FOR_VLLM = {
    "afmoe": _GROUPS | {"score_func": "sigmoid", "route_norm": True},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": {"first_k_dense_replace": 3, "topk_method": "noaux_tc"},
    "hy_v3": {
        "qk_norm": True,
        "first_k_dense_replace": 3,
        "expert_hidden_dim": 64,
        "route_norm": True,
    },
    "lfm2": {"block_dim": 128, "conv_dim": 128},
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
}


def class_of(kind):
    return getattr(transformers, MULTIMODAL.get(kind) or CAUSAL[kind])


def _shrunk(default, changes):
    fields = default.to_dict()
    small = {field: size for field, size in SIZES.items() if field in fields}
    depth = fields.get("num_hidden_layers") or fields.get("num_layers")
    for field, value in fields.items():
        if isinstance(value, list) and len(value) == depth and depth > LAYERS:
            kinds = list(dict.fromkeys(value))
            small[field] = small.get(field) or ([kinds[0]] * LAYERS + kinds)[-LAYERS:]
    for field in default.sub_configs:
        if (part := getattr(default, field, None)) is not None:
            small[field] = _shrunk(part, SPECIAL.get(part.model_type, {}))
            if part.model_type:
                small[field]["model_type"] = part.model_type
    for field, value in changes.items():
        merges = isinstance(value, dict) and field in default.sub_configs
        small[field] = small.get(field, {}) | value if merges else value
    return {field: value for field, value in small.items() if value is not ...}


def tiny_fields(kind, **changes):
    return _shrunk(transformers.CONFIG_MAPPING[kind](), SPECIAL.get(kind, {}) | changes)


def tiny_model(kind, **changes):
    config = transformers.CONFIG_MAPPING[kind](**tiny_fields(kind, **changes))
    with torch.device("meta"):
        size = class_of(kind)(config).num_parameters()
    assert size < 4e7, f"{kind} still has {size:,} parameters"
    torch.manual_seed(0)
    model = class_of(kind)(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # A matrix or bias that starts at zero would hide its own loss.
            if name.endswith("bias") or (parameter.dim() > 1 and not parameter.any()):
                parameter.normal_(0, 0.02)
            # These do not scale their attention scores, which makes a random model chaotic.
            if kind.startswith(("gemma3n", "gemma4")) and name.endswith("q_norm.weight"):
                parameter.mul_(0.125)
    return model.to(torch.bfloat16)


def save_tiny(folder, kind, *, fused=False, **changes):
    """Saves in the family's published layout, or with `fused` as transformers holds it."""
    tiny_model(kind, **changes).save_pretrained(folder, save_original_format=not fused)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(_FOR_VLLM.get(kind, {}) | config))
    save_tokenizer(folder)
    return folder
