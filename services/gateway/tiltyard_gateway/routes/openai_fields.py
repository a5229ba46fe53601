"""This module sorts out the request fields that Tiltyard does not implement.

One that would change the output is refused, unless its value asks for what happens anyway.
"""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # OpenAI's fields.
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("logprobs", "top_logprobs"), (False,)),
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    # vLLM's fields, with those of its earlier releases.
    **dict.fromkeys(("use_beam_search", "watermarking", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("ignore_eos", "min_tokens", "echo", "add_special_tokens"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_token_offsets", "return_prompt_text"), (False,)),
    **dict.fromkeys(("stop_token_ids", "bad_words", "logprob_token_ids", "documents"), ([],)),
    **dict.fromkeys(("structured_outputs", "vllm_xargs", "repetition_detection"), ({},)),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("truncate_prompt_tokens", "thinking_token_budget"), (-1,)),
    **dict.fromkeys(("prompt_logprobs", "allowed_token_ids", "chat_template"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structural_tag", "logits_processors"), ([],)),
    "length_penalty": (1,),
    "skip_special_tokens": (True,),
    "truncation_side": ("left",),
    # Other servers' fields, which front ends send to any server.
    **dict.fromkeys(("typical_p", "tfs", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("top_a", "mirostat", "mirostat_mode", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "smoothing_factor"), (0,)),
    **dict.fromkeys(("grammar", "json_schema", "regex", "suffix", "system"), ("",)),
    **dict.fromkeys(("enable_thinking", "think", "thinking", "reasoning"), (False,)),
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict", "stop_sequences"), ()),
}
_INSTEAD = {
    **dict.fromkeys(("enable_thinking", "think", "thinking", "reasoning"), "chat_template_kwargs"),
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict"), "max_tokens"),
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "system": "a system message",
}
_NO_EFFECT = {
    *("metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "parallel_tool_calls"),
    *("priority", "request_id", "session_id", "stream_interval", "spaces_between_special_tokens"),
    *("return_tokens_as_token_ids", "routed_experts_prompt_start", "media_io_kwargs"),
    *("mm_processor_kwargs", "mm_payload", "return_mm_kwargs"),
}
"""These cannot change a reply, given what is refused."""
_MAX_UNKNOWN = 64


def unknown_fields(request: Mapping[str, Any], implemented: Collection[str]) -> list[str]:
    """Returns the fields that nothing is known of. Raises ValueError for one that is refused."""
    unknown: list[str] = []
    for name, value in request.items():
        if name in _NEUTRAL_VALUES:
            if value not in _NEUTRAL_VALUES[name] and not _is_switched_off(name, request):
                remedy = f"use {_INSTEAD[name]}" if name in _INSTEAD else "leave it out"
                raise ValueError(f"{name} is not supported; {remedy}")
        elif name not in implemented and name not in _NO_EFFECT:
            unknown.append(shown := ascii(name[:80]))
            if close := get_close_matches(name[:80].lower(), implemented, n=1, cutoff=0.85):
                raise ValueError(f"unknown field {shown}; did you mean '{close[0]}'?")
            if len(unknown) > _MAX_UNKNOWN:
                raise ValueError(f"over {_MAX_UNKNOWN} fields are unknown; leave them out")
    return unknown


def _is_switched_off(name: str, request: Mapping[str, Any]) -> bool:
    switch = {"tools": "tool_choice", "functions": "function_call"}.get(name)
    return switch is not None and request.get(switch) == "none"
