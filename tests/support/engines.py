"""Tiny models with real tokenizers, and engines that serve them on a free port."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
_CORPUS = """
The herald called the riders to the field, and the crowd rose to see them pass. Who will win today?
I think that the knight with the green shield has the better horse, but she is young and he is not.
Hello there, how are you? I am well, thank you for asking. Tell me a story about the sea and a ship.
User: what would you like to talk about? Bot: anything you like, my friend. Yes, no, safe, unsafe.
"""


class Server(NamedTuple):
    url: str
    """Without `/v1`."""
    model: str
    process: subprocess.Popen
    log: Path


def save_tokenizer(folder, *, adds_bos=False):
    """A byte-level BPE of 384 tokens, which encodes any text, and a ChatML template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 3)]
        )
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "<|endoftext|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def save_tiny_llama(folder, *, seed=0, labels=(), adds_bos=False, **config):
    """A random bfloat16 Llama that transformers and vLLM load. It takes no torch to write.

    With `labels` it is a sequence classifier that has one head for each.
    """
    import numpy as np

    config = {
        "architectures": ["LlamaForSequenceClassification" if labels else "LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": save_tokenizer(folder, adds_bos=adds_bos).get_vocab_size(),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 3,
        "eos_token_id": 0,
        "pad_token_id": 0,
        "dtype": "bfloat16",
        **config,
    }
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    random = np.random.default_rng(seed)
    tensors = {
        name: random.normal(0, 0.1, shape) if len(shape) == 2 else np.ones(shape)
        for name, shape in _llama_shapes(config, len(labels)).items()
    }
    _save_bfloat16(Path(folder, "model.safetensors"), tensors)
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder)


def _llama_shapes(config, heads):
    width, inner, vocabulary = (
        config[f"{key}_size"] for key in ("hidden", "intermediate", "vocab")
    )
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    if heads:
        shapes["score"] = (heads, width)
    elif not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocabulary, width)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (shared, width),
            "self_attn.v_proj": (shared, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _save_bfloat16(path, tensors):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        data = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, model, variables=None, *, deadline=400):
    """Run an engine's command line, and yield a `Server` once `/health` answers."""
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile(prefix="engine-", suffix=".log") as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=log,
            stderr=subprocess.STDOUT,
            env=variables,
            start_new_session=True,
        )
        server = Server(url, model, process, Path(log.name))
        try:
            give_up = time.monotonic() + deadline
            while not _healthy(url):
                if process.poll() is not None or time.monotonic() > give_up:
                    raise RuntimeError(
                        f"The engine did not start:\n{server.log.read_text()[-6000:]}"
                    )
                time.sleep(0.05)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _healthy(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def engine_command(folder, port, *flags, name="model", max_model_len=2048):
    command = [
        *(sys.executable, "-m", "tiltyard_engine", "--model", folder, "--served-model-name", name),
        *("--host", "127.0.0.1", "--port", port, "--max-model-len", max_model_len, *flags),
    ]
    return [str(part) for part in command]


@contextmanager
def engine(folder, *flags, name="model", max_model_len=2048):
    """Serve a model's folder with `tiltyard_engine`."""
    port = free_port()
    command = engine_command(folder, port, *flags, name=name, max_model_len=max_model_len)
    with serving(command, port, name) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    labels = ("helpful", "funny", "toxic")
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-classifier"), seed=1, labels=labels)


@pytest.fixture(scope="session")
def tiny_engine(tiny_llama):
    with engine(tiny_llama) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_classifier_engine(tiny_classifier):
    with engine(tiny_classifier, name="classifier") as server:
        yield server
