"""Synthetic Llama checkpoints of real sizes."""

import json
import shutil
from itertools import cycle
from pathlib import Path

LLAMA_1B = {"hidden": 2048, "inner": 5632, "layers": 22, "heads": 32, "kv_heads": 4}
LLAMA_13B = {"hidden": 5120, "inner": 13824, "layers": 40, "heads": 40, "kv_heads": 40}
_BLOCK = 2**20


def shapes(hidden, inner, layers, heads, kv_heads, vocabulary=32_000):
    shared = hidden // heads * kv_heads
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (shared, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
    }
    named = {f"model.layers.{n}.{name}": s for n in range(layers) for name, s in layer.items()}
    named |= dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden))
    return {f"{name}.weight": s for name, s in (named | {"model.norm": (hidden,)}).items()}


def config_of(sizes, vocabulary):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = dict(zip((*names, "num_key_value_heads"), sizes.values(), strict=True))
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    return config | {"vocab_size": vocabulary, "tie_word_embeddings": False}


def write_llama(folder, sizes, vocabulary=32_000, distinct_blocks=None):
    """Writes the weights, normal and in bf16, as one file, and then the config.

    With `distinct_blocks`, only that many blocks of 2 MiB are drawn, and they repeat.
    """
    import numpy as np

    from tiltyard_quantizer.inspection.headers import Tensor, encode_header

    random = np.random.default_rng(0)

    def draw(count):
        return ((random.standard_normal(count, np.float32) * 0.02).view("<u4") >> 16).astype("<u2")

    drawn = cycle([draw(_BLOCK) for _ in range(distinct_blocks or 0)])
    named = shapes(**sizes, vocabulary=vocabulary)
    tensors = [Tensor(name, "BF16", shape) for name, shape in named.items()]
    with (folder / "model.safetensors").open("wb") as file:
        file.write(encode_header(tensors))
        for tensor in tensors:
            for start in range(0, tensor.elements, _BLOCK):
                count = min(_BLOCK, tensor.elements - start)
                file.write(next(drawn)[:count] if distinct_blocks else draw(count))
    (folder / "config.json").write_text(json.dumps(config_of(sizes, vocabulary)))


def llama_1b():
    """TinyLlama's shape. It is written once, under `.tools`."""
    from tests.support.engines import save_tokenizer
    from tests.support.environments import TOOLS

    folder = Path(TOOLS, "llama-1.1b")
    if not (folder / "config.json").exists():
        save_tokenizer(folder)
        write_llama(folder, LLAMA_1B)
    return folder


def llama_13b(folder, tokenizer_of):
    """Llama 2 13B's layers, with another model's tokenizer and vocabulary."""
    folder, tokenizer_of = Path(folder), Path(tokenizer_of)
    folder.mkdir()
    for file in tokenizer_of.iterdir():
        if file.name != "config.json" and not file.name.startswith("model"):
            shutil.copyfile(file, folder / file.name)
    vocabulary = json.loads((tokenizer_of / "config.json").read_text())["vocab_size"]
    write_llama(folder, LLAMA_13B, vocabulary, distinct_blocks=61)
    return folder
