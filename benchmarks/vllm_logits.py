"""As the `--worker-extension-cls` of vLLM, this saves the logits of each prompt that is scored."""

import os
import time

import numpy as np
from vllm.model_executor.layers.logits_processor import LogitsProcessor

_forward = LogitsProcessor.forward


def _saving(*arguments, **keywords):
    logits = _forward(*arguments, **keywords)
    # A step of sampling has one row for each reply.
    if len(logits) > 8:
        np.save(f"{os.environ['SAVED_LOGITS']}/{time.time_ns()}", logits.float().numpy())
    return logits


LogitsProcessor.forward = _saving


class Saving:
    """vLLM needs a class to import."""
