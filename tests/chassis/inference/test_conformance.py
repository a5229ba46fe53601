"""One suite for both engines: what Tiltyard relies on of vLLM's API, and chat on top of it.

Every expected token and score comes from transformers, so the engines also agree with each other.
"""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.chassis.inference.adapter_conformance import LORA_FLAGS, TestAdapters  # noqa: F401
from tests.support.chat_fixture import open_chat_fixture
from tests.support.engines import engine
from tests.support.vllm import vllm
from tiltyard_chassis.errors import BadInputError, PermanentError
from tiltyard_chassis.inference.completions import parse_whole
from tiltyard_chassis.inference.endpoints.probes import probe_endpoint
from tiltyard_deployer.supervision.probes import probe_readiness
from tiltyard_schemas import ChatMessage, ChatRequest
from tiltyard_stress.fidelity import answers
from tiltyard_stress.stress_check.requests import send_check_request
from tiltyard_stress.workloads.deployment import DeploymentWorkload
from tiltyard_stress.workloads.engine_load import EngineLoad

PROMPT = "The herald called the riders"
HELLO = ChatRequest(chat_history=[ChatMessage(sender="User", message="Tell me a story.")])
LIMITS = {"max_input_tokens": 96, "max_output_tokens": 12}


@pytest.fixture(scope="module", params=[engine, vllm], ids=["tiltyard_engine", "vllm"])
def servers(request, tiny_llama, tiny_classifier):
    starts = [
        request.param(tiny_llama, *LORA_FLAGS, name="writer", max_model_len=256),
        request.param(tiny_classifier, name="scorer", max_model_len=256),
    ]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            writer, scorer = pool.map(stack.enter_context, starts)
        yield SimpleNamespace(writer=writer, scorer=scorer)


@pytest.fixture(scope="module")
def reference(tiny_llama, tiny_classifier):
    import torch
    from transformers import (
        LlamaForCausalLM,
        LlamaForSequenceClassification,
        RepetitionPenaltyLogitsProcessor,
    )

    writer = LlamaForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    scorer = LlamaForSequenceClassification.from_pretrained(tiny_classifier, dtype=torch.float32)
    tokenizer = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))

    def logprobs(tokens):
        return writer(torch.tensor([tokens])).logits[0].log_softmax(-1).detach().numpy()

    def greedy(text, count, penalty=0.0):
        prompt, written = tokenizer.encode(text).ids, []
        for _ in range(count):
            scores = logprobs(prompt + written)[-1]
            written.append(int((scores - penalty * np.bincount(written, minlength=384)).argmax()))
        return written

    def penalized(prompt, count, penalty):
        tokens, process = torch.tensor([prompt]), RepetitionPenaltyLogitsProcessor(penalty)
        for _ in range(count):
            scores = process(tokens, writer(tokens).logits[:, -1])
            tokens = torch.cat([tokens, scores.argmax(-1, keepdim=True)], dim=1)
        return tokens[0, len(prompt) :].tolist()

    return SimpleNamespace(
        penalized=penalized,
        encode=lambda text: tokenizer.encode(text).ids,
        decode=tokenizer.decode,
        logprobs=logprobs,
        greedy=greedy,
        logits=lambda text: scorer(torch.tensor([tokenizer.encode(text).ids])).logits[0].tolist(),
    )


def post(server, path, **body):
    return httpx.post(server.url + path, json={"model": server.model, **body}, timeout=120)


def complete(servers, **body):
    ask = {"prompt": PROMPT, "logprobs": 0, "return_tokens_as_token_ids": True, **body}
    return post(servers.writer, "/v1/completions", **ask).raise_for_status().json()


def tokens_of(choice):
    return [int(name.removeprefix("token_id:")) for name in choice["logprobs"]["tokens"]]


def test_lists_its_model_and_tokenizes(servers, reference):
    (model,) = httpx.get(f"{servers.writer.url}/v1/models").json()["data"]
    assert (model["id"], model["max_model_len"]) == ("writer", 256)
    answer = post(servers.writer, "/tokenize", prompt=PROMPT).json()
    assert answer["tokens"] == reference.encode(PROMPT)


def test_prompt_logprobs_are_those_of_transformers_even_for_a_cached_prompt(servers, reference):
    prompt = reference.encode(PROMPT * 12)
    expected = reference.logprobs(prompt)[:-1]
    for _ in range(2):
        answer = post(servers.writer, "/v1/completions", **answers.request(prompt))
        (choice,) = parse_whole(answer.content).choices
        found = answers.predictions([prompt], answers.positions(choice, prompt, "writer"))
        np.testing.assert_allclose(found.logprobs, -np.sort(-expected)[:, :20], atol=2e-3)
        named = np.take_along_axis(expected, found.tokens, 1)
        np.testing.assert_allclose(found.logprobs, named, atol=2e-3)
    first, second, *_ = answer.json()["choices"][0]["prompt_logprobs"]
    own = second[str(prompt[1])]
    assert (first, own["rank"]) == (None, (expected[0] >= expected[0, prompt[1]]).sum())
    for more in ({"prompt_logprobs": 21}, {"prompt_logprobs": 1, "stream": True}):
        refusal = post(servers.writer, "/v1/completions", prompt=prompt, **more)
        assert (refusal.status_code, "logprobs" in refusal.text) == (400, True)


def test_greedy_text_is_transformers_for_a_text_or_its_tokens(servers, reference):
    expected = reference.greedy(PROMPT, 16)
    for prompt in (PROMPT, reference.encode(PROMPT)):
        (choice,) = complete(servers, prompt=prompt, temperature=0)["choices"]
        assert (tokens_of(choice), choice["finish_reason"]) == (expected, "length")
        assert choice["text"].rstrip("\ufffd") == reference.decode(expected).rstrip("\ufffd")


def test_n_replies_differ_and_carry_the_models_own_logprobs(servers, reference):
    prompt = reference.encode(PROMPT)
    answer = complete(
        servers, n=8, temperature=1.5, top_k=40, max_tokens=6, ignore_eos=True, seed=1
    )
    assert [choice["index"] for choice in answer["choices"]] == list(range(8))
    assert len({choice["text"] for choice in answer["choices"]}) > 4
    assert answer["usage"]["prompt_tokens"] == len(prompt)
    assert answer["usage"]["completion_tokens"] == 48
    for choice in answer["choices"]:
        written = tokens_of(choice)
        rows = reference.logprobs(prompt + written)[len(prompt) - 1 : -1]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(
            rows[range(6), written], abs=1e-3
        )


def test_a_seed_repeats(servers):
    first, again, other = (
        [tokens_of(choice) for choice in complete(servers, n=2, seed=seed)["choices"]]
        for seed in (7, 7, 70)
    )
    assert first == again != other


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1.0}])
def test_each_filter_can_leave_only_the_likeliest_token(servers, reference, narrow):
    (choice,) = complete(servers, temperature=2, max_tokens=8, **narrow)["choices"]
    assert tokens_of(choice) == reference.greedy(PROMPT, 8)


def test_penalties_count_the_replys_own_tokens(servers, reference):
    (choice,) = complete(servers, temperature=0, frequency_penalty=-2)["choices"]
    assert tokens_of(choice) == reference.greedy(PROMPT, 16, -2) != reference.greedy(PROMPT, 16)


def test_the_repetition_penalty_counts_the_prompt_too(servers, reference):
    tokens = reference.encode(PROMPT)
    tokens += reference.greedy(PROMPT, 1) + tokens
    for penalty in (0.3, 3.0):
        ask = {"prompt": tokens, "temperature": 0, "ignore_eos": True}
        (choice,) = complete(servers, **ask, repetition_penalty=penalty)["choices"]
        assert tokens_of(choice) == reference.penalized(tokens, 16, penalty)
        assert tokens_of(choice) != reference.penalized(tokens, 16, 1.0)


def test_a_stop_token_ends_a_reply_unless_it_comes_too_soon(servers, reference):
    expected = reference.greedy(PROMPT, 3)
    stop = {"temperature": 0, "stop_token_ids": expected[-1:]}
    (choice,) = complete(servers, **stop)["choices"]
    assert (tokens_of(choice), choice["finish_reason"]) == (expected, "stop")
    (choice,) = complete(servers, **stop, min_tokens=5)["choices"]
    assert len(tokens_of(choice)) > 5


def a_word_in(text):
    """Two characters that the text first has some way in."""
    pairs = (text[at : at + 2] for at in range(3, len(text) - 1))
    return next(p for p in pairs if p.isascii() and p.isprintable() and text.index(p) >= 3)


@pytest.mark.parametrize("included", [False, True])
def test_a_stop_string_ends_a_reply(servers, reference, included):
    text = reference.decode(reference.greedy(PROMPT, 16))
    word = a_word_in(text)
    answer = complete(servers, temperature=0, stop=[word], include_stop_str_in_output=included)
    (choice,) = answer["choices"]
    assert choice["text"] == text[: text.index(word)] + word * included
    assert choice["finish_reason"] == "stop"


def test_a_stream_adds_up_to_the_whole_answer(servers):
    body = {"prompt": PROMPT, "n": 3, "seed": 3, "max_tokens": 10, "ignore_eos": True}
    whole = complete(servers, **body)
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    lines = post(servers.writer, "/v1/completions", **body, **stream).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]
    pieces = [choice for chunk in chunks for choice in chunk["choices"]]
    for choice in whole["choices"]:
        its = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in its) == choice["text"]
        assert its[-1]["finish_reason"] == "length"
    assert chunks[-1]["usage"]["completion_tokens"] == 30


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"stop": list("abcde")}, 400),
        ({"n": 2, "temperature": 0}, 400),
        ({"prompt": [5] * 3000, "max_tokens": 7}, 400),
        ({"prompt": [100_000]}, 400),
        ({"top_p": 0}, 400),
        ({"model": "another"}, 404),
    ],
    ids=["five stops", "greedy n", "too long", "unknown token", "top_p", "unknown model"],
)
def test_refuses(servers, body, status):
    answer = post(servers.writer, "/v1/completions", **{"prompt": PROMPT, **body})
    assert answer.status_code == status
    assert answer.json()["error"]["message"]


def test_the_whole_window_can_be_used(servers):
    answer = complete(servers, prompt=[5] * 250, max_tokens=6, ignore_eos=True)
    assert answer["usage"]["total_tokens"] == 256
    assert post(servers.scorer, "/classify", input=[[5] * 256]).status_code == 200


def test_classifies_raw_or_as_probabilities(servers, reference):
    texts = [PROMPT, "Hello there"]
    raw = post(servers.scorer, "/classify", input=texts, use_activation=False).json()["data"]
    for text, each in zip(texts, raw, strict=True):
        assert each["probs"] == pytest.approx(reference.logits(text), abs=1e-3)
    (activated,) = post(servers.scorer, "/classify", input=PROMPT).json()["data"]
    weights = np.exp(reference.logits(PROMPT))
    assert activated["probs"] == pytest.approx(weights / weights.sum(), abs=1e-3)
    assert activated["label"] == ("helpful", "funny", "toxic")[weights.argmax()]


async def test_both_kinds_of_deployment_pass_the_readiness_probe(servers, chat_fixture):
    engines = chat_fixture.chat.engines
    await probe_readiness(engines, servers.writer.url, "writer", classifies=False)
    await probe_readiness(engines, servers.scorer.url, "scorer", classifies=True)
    assert await engines.healthy(servers.writer.url)


async def test_eight_stopping_words_at_temperature_0_with_best_of_8(
    servers, reference, chat_fixture, tiny_llama
):
    params = {**LIMITS, "temperature": 0, "best_of": 8, "stopping_words": []}
    await chat_fixture.add("free", tiny_llama, servers.writer, generation_params=params)
    free = await chat_fixture.chat.turn("free", HELLO)
    written = reference.decode(reference.greedy(free.model_input, 12))
    assert free.model_output.rstrip("\ufffd") == written.strip().rstrip("\ufffd")

    # The engine is told of the shortest four, so it writes on past the one that occurs.
    word = a_word_in(written)
    params["stopping_words"] = ["ψ", "ж", "ש", "ก", "Bot: ψ", "<|im_end|>", "</s>", word]
    await chat_fixture.add("stopped", tiny_llama, servers.writer, generation_params=params)
    stopped = await chat_fixture.chat.turn("stopped", HELLO)
    assert stopped.model_output == written[: written.index(word)].strip()
    turn = await chat_fixture.chat.prepare(chat_fixture.chat.serving("stopped"), HELLO)
    pieces = [piece async for piece in turn.stream(120)]
    assert "".join(piece.text for piece in pieces) == stopped.model_output
    assert pieces[-1].finish_reason == "stop"


async def test_a_special_token_is_a_stopping_word_and_never_shows(
    servers, chat_fixture, tiny_llama
):
    # Near-uniform sampling writes any one token within 16 replies of 150.
    params = {"max_input_tokens": 96, "max_output_tokens": 150, "temperature": 2, "top_k": 0}
    params |= {"best_of": 16, "stopping_words": ["<|im_end|>"]}
    await chat_fixture.add("wild", tiny_llama, servers.writer, generation_params=params)
    turn = await chat_fixture.chat.prepare(chat_fixture.chat.serving("wild"), HELLO, seed=1)
    raw = complete(servers, **turn.body)["choices"]
    assert any(tokens_of(choice)[-1] == 2 for choice in raw)
    assert not any(2 in tokens_of(choice)[:-1] for choice in raw)
    replies = await turn.ranked()
    assert sorted(reply.tokens for reply in replies) == sorted(len(tokens_of(c)) for c in raw)
    assert not any("<|" in reply.text or "<s>" in reply.text for reply in replies)


async def test_the_reward_model_picks(
    servers, reference, chat_fixture, tiny_llama, tiny_classifier
):
    await add_reward(chat_fixture, tiny_classifier, servers.scorer)
    await chat_fixture.add(
        "bot", tiny_llama, servers.writer, reward="judge", generation_params=LIMITS
    )
    turn = await chat_fixture.chat.prepare(chat_fixture.chat.serving("bot"), HELLO, seed=5)
    texts = [reply.text for reply in await turn.ranked() if reply.text]
    logits = [reference.logits(f"{turn.input.text} {text}\n") for text in texts]
    rewards = [helpful - 2 * toxic for helpful, _, toxic in logits]
    assert len(set(texts)) > 4
    assert rewards == sorted(rewards, reverse=True)
    assert (await chat_fixture.chat.turn("bot", HELLO, seed=5)).model_output == texts[0]


async def add_reward(chat_fixture, folder, server):
    await chat_fixture.add(
        "judge",
        folder,
        server,
        submission_type="reward",
        reward_head={"helpful": 1, "toxic": -2},
        generation_params={"max_input_tokens": 192},
    )


async def test_every_kind_is_checked_and_profiled(
    servers, chat_fixture, tiny_llama, tiny_classifier
):
    await add_reward(chat_fixture, tiny_classifier, servers.scorer)
    await chat_fixture.add(
        "bot", tiny_llama, servers.writer, reward="judge", generation_params=LIMITS
    )
    guard = {"submission_type": "guard", "generation_params": LIMITS}
    await chat_fixture.add("guard", tiny_llama, servers.writer, **guard, guard_format="llama-guard")
    guard |= {"guard_format": "classifier", "unsafe_labels": ["toxic"]}
    await chat_fixture.add("labeller", tiny_classifier, servers.scorer, **guard)
    sizes = {"bot": (96, 12, 8), "judge": (192, 1, 1), "guard": (96, 1, 1), "labeller": (96, 1, 1)}
    for name, size in sizes.items():
        context, chat = chat_fixture.context, chat_fixture.chat
        await send_check_request(context, chat.serving(name), 120)
        model = await chat.model(chat.serving(name), "profiler")
        reward = await chat.reward_model_of(model)
        load, firsts = EngineLoad(model), []
        workload = DeploymentWorkload(model, load, reward, asyncio.Semaphore(), context.random)
        assert (workload.input_tokens, workload.output_tokens, workload.best_of) == size
        await workload.send(workload.prompt(), timeout=120, on_first_token=lambda: firsts.append(1))  # noqa: B023
        await load.aclose()
        assert firsts == [1]


async def test_a_guards_verdict_has_the_likeliest_tokens(
    servers, reference, chat_fixture, tiny_llama
):
    guard = {"submission_type": "guard", "guard_format": "llama-guard", "generation_params": LIMITS}
    await chat_fixture.add("guard", tiny_llama, servers.writer, **guard)
    messages = [{"role": "user", "content": "Hello"}]
    verdict = await chat_fixture.chat.complete("guard", messages, max_tokens=1, top_logprobs=5)
    prompt = reference.encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    expected = reference.logprobs(prompt)[-1]
    assert verdict.logprobs == pytest.approx([expected.max()], abs=1e-3)
    words = {reference.decode([token]): expected[token] for token in np.argsort(-expected)[:5]}
    words.pop("\ufffd", None)
    assert words
    assert {word: verdict.top_logprobs[0][word] for word in words} == pytest.approx(words, abs=1e-3)


async def test_vllms_chat_route_serves_as_an_endpoint(servers, tiny_llama, tmp_path):
    writer = servers.writer
    if "tiltyard_engine" in writer.process.args:
        pytest.skip("The built-in engine has no chat route.")
    endpoints = {
        "real": {"url": writer.url, "model": writer.model},
        "typo": {"url": writer.url, "model": "wrtier"},
    }
    async with open_chat_fixture(tmp_path, endpoints=endpoints) as fixture:
        chat, greedy = fixture.chat, LIMITS | {"temperature": 0, "repetition_penalty": 1.5}
        await fixture.add("own", tiny_llama, writer, assistant=True, generation_params=greedy)
        await fixture.add("outside", endpoint="real", generation_params=greedy)
        own, outside = [await chat.turn(name, HELLO) for name in ("own", "outside")]
        assert outside.model_output == own.model_output != ""

        own, turn = [await chat.prepare(chat.serving(name), HELLO) for name in ("own", "outside")]
        pieces = [piece async for piece in turn.stream(60)]
        assert "".join(piece.text for piece in pieces) == outside.model_output
        assert (len(pieces) > 2, turn.input_tokens) == (True, own.input_tokens)

        overrides = {"temperature": 1, "top_k": 20, "min_p": 0.01, "best_of": 4}
        turn = await chat.prepare(chat.serving("outside"), HELLO, seed=1, overrides=overrides)
        scores = [reply.mean_logprob for reply in await turn.ranked()]
        assert scores == sorted(set(scores), reverse=True)
        assert len(scores) == 4

        assert await chat.endpoint("real").lists_models()
        await probe_endpoint(chat.endpoint("real"), 60)
        with pytest.raises(PermanentError, match=r"404.*wrtier.*url and model"):
            await probe_endpoint(chat.endpoint("typo"), 60)
        too_long = [{"role": "user", "content": "Hi " * 300}]
        with pytest.raises(BadInputError, match="maximum context length"):
            await chat.ask_endpoint("real", too_long, max_tokens=9)
