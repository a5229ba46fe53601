"""The peer, run in an environment of its own: `PATH PROFILE SRC DST [GROUP_SIZE [TEXTS_JSON]]`."""

import json
import os
import sys
from pathlib import Path

VERSION = "0.15.0"
SCHEMES = {"w8a8": "W8A8", "fp8": "FP8_DYNAMIC", "w4a16": "W4A16", "w4a16-calibrated": "W4A16"}


def command(*arguments):
    from tests.support.environments import environment

    python = environment("llmcompressor", [f"llmcompressor=={VERSION}"])
    return [python, "-P", __file__, *arguments]


def main(path, profile, source, destination, group_size=None, texts=None):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(SCHEMES[profile], ["Linear"])
    if group_size and scheme.weights.group_size:
        scheme.weights.group_size = int(group_size)
    if path == "model_free_ptq":
        from llmcompressor import model_free_ptq

        ignore = ["lm_head", "model.embed_tokens"]
        options = {"ignore": ignore, "max_workers": os.cpu_count(), "device": "cpu"}
        model_free_ptq(source, destination, scheme=scheme, **options)
        return
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    data = {}
    if texts:
        from datasets import Dataset

        samples = json.loads(Path(texts).read_text())
        data = {"dataset": Dataset.from_dict({"text": samples}), "max_seq_length": 2048}
        data["num_calibration_samples"] = len(samples)
    modifier = GPTQModifier if texts else QuantizationModifier
    recipe = modifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    oneshot(model=source, recipe=recipe, output_dir=destination, **data)


if __name__ == "__main__":
    main(*sys.argv[1:])
