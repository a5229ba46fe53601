"""The peer, in an environment of its own: `METHOD PROFILE SRC DST [GROUP_SIZE [TEXTS_JSON]]`.

The methods are its two paths that need no data, `oneshot` and `model_free_ptq`, and the calibrated
recipes of its own examples: `gptq`, `awq` and `smoothquant+gptq`.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

VERSION = "0.15.0"
SCHEMES = {"w8a8": "W8A8", "fp8": "FP8_DYNAMIC", "w4a16": "W4A16"}
WITHOUT_IMPORTS = "seconds without imports: "


def command(*arguments):
    from tests.support.environments import environment

    python = environment("llmcompressor", [f"llmcompressor=={VERSION}"])
    return [python, "-P", __file__, *arguments]


def prepare(method, profile, source, destination, group_size=None, texts=None):
    """Imports all that the method needs, and returns the call that runs it."""
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(SCHEMES[profile.removesuffix("-calibrated")], ["Linear"])
    if group_size and scheme.weights.group_size:
        scheme.weights.group_size = int(group_size)
    if method == "model_free_ptq":
        from llmcompressor import model_free_ptq

        ignore = ["lm_head", "model.embed_tokens"]
        options = {"ignore": ignore, "max_workers": os.cpu_count(), "device": "cpu"}
        return partial(model_free_ptq, source, destination, scheme=scheme, **options)
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    if not torch.cuda.is_available():
        # Its AWQ pins memory for copies to a GPU, which fails where there is none.
        torch.Tensor.pin_memory = lambda tensor: tensor
    data = {}
    if texts:
        samples = json.loads(Path(texts).read_text())
        data = {"dataset": Dataset.from_dict({"text": samples}), "max_seq_length": 2048}
        data["num_calibration_samples"] = len(samples)
        data["precision"] = os.environ.get("PEER_PRECISION", "auto")
    targets = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    recipe = {
        "oneshot": lambda: [QuantizationModifier(**targets)],
        "gptq": lambda: [GPTQModifier(**targets)],
        "awq": lambda: [AWQModifier(duo_scaling="both"), QuantizationModifier(**targets)],
        "smoothquant+gptq": lambda: [
            SmoothQuantModifier(smoothing_strength=0.8),
            GPTQModifier(**targets),
        ],
    }[method]()
    return partial(oneshot, model=source, recipe=recipe, output_dir=destination, **data)


if __name__ == "__main__":
    run = prepare(*sys.argv[1:])
    began = time.perf_counter()
    run()
    print(f"\n{WITHOUT_IMPORTS}{time.perf_counter() - began:.2f}")
