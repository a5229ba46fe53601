import asyncio
import csv
import json
import socket
import sys
from itertools import pairwise
from typing import NamedTuple

import pytest

from tests.support.engines import free_port
from tests.support.scripted_server import scripted_server
from tiltyard.cli import main
from tiltyard_schemas import PromotionRequested

SMALL = ("--input-tokens", 40, "--output-tokens", 4)
SHORT = (*SMALL, "--batches", "1,3", "--samples", 6)


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(command, url, *options, model="model"):
        arguments = [command, url, "--model", model, *options]
        monkeypatch.setattr(sys, "argv", ["tiltyard", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return Ran(end.value.code, *capsys.readouterr())

    return run


def test_stress_reports_the_references_figures(run):
    with scripted_server(delay=0.01) as server:
        ran = run("stress", server.url, "--requests", 7, "--json")
    assert (ran.code, ran.json["requests"], ran.json["failed"]) == (0, 7, 0)
    assert len(server.requests) == 7
    assert list(ran.json["percentiles"]) == ["5", *map(str, range(10, 100, 10)), "95", "99"]
    assert ran.json["mean"] >= 0.01


@pytest.mark.parametrize(
    "fault", ["empty", "garbled", "html", "500", "429", "ignores n", "error", "abort"]
)
def test_stress_counts_a_bad_reply_as_a_failure(run, fault):
    with scripted_server(fault=fault, faulty=lambda number: number == 2) as server:
        ran = run("stress", server.url, "--best-of", 2, "--json")
    assert (ran.code, ran.json["failed"], ran.json["passed"]) == (1, 1, False)
    assert ran.json["failure"] in ran.err


def test_stress_repeats_a_round_when_asked(run):
    with scripted_server(fault="500", faulty=lambda number: number == 0) as server:
        ran = run("stress", server.url, "--rounds", 3, "--json")
    assert ran.code == 0
    assert [each["failed"] for each in ran.json["rounds"]] == [1, 0]


def test_stress_shows_no_times_when_nothing_was_answered(run):
    with scripted_server(fault="500") as server:
        ran = run("stress", server.url)
    assert (ran.code, ran.out) == (1, "5 requests, 5 failed.\n")
    assert "\x1b" not in ran.err


def test_stress_gates_on_latency(run):
    with scripted_server(delay=0.02) as server:
        ran = run("stress", server.url, "--max-mean", 0.01)
    assert ran.code == 1
    assert "over the limit of 0.01 s" in ran.err


def test_every_prompt_has_the_stated_length_and_a_first_token_of_its_own(run):
    with scripted_server() as server:
        ran = run("profile", server.url, *SMALL, "--batches", "2,5", "--best-of", 3, "--json")
    assert [level["requests"] for level in ran.json["latencies"]] == [200, 200]
    assert {len(request["prompt"]) for request in server.requests} == {40}
    firsts = [request["prompt"][0] for request in server.requests]
    assert len(set(firsts)) == len(firsts) > 400
    assert {(r["n"], r["max_tokens"], r["ignore_eos"]) for r in server.requests} == {(3, 4, True)}


def test_the_adaptive_search_finds_a_real_servers_capacity(run):
    with scripted_server(delay=0.02, places=2) as server:
        ran = run("profile", server.url, *SMALL, "--budget", 0.5, "--max-seconds", 5, "--json")
    # A busy machine makes any server slower, but nothing may make this one beat 100 a second.
    assert max(level["throughput"] for level in ran.json["latencies"]) <= 105
    assert len(ran.json["latencies"]) > 1


def test_a_request_that_alone_exceeds_the_budget_gives_no_figure(run):
    with scripted_server(delay=0.02) as server:
        ran = run("profile", server.url, *SMALL, "--budget", 0.001, "--samples", 3, "--json")
    assert (ran.code, ran.json["throughput_at_budget"]) == (0, None)
    assert ran.json["reason"].startswith("One request alone takes")


def test_profile_draws_the_curve_and_saves_it(run, tmp_path):
    with scripted_server(delay=0.01) as server:
        ran = run("profile", server.url, *SHORT, "--csv", tmp_path / "c.csv", "--gpu-price", 3.6)
    assert ran.code == 0
    assert "mean latency, s" in ran.out
    rows = list(csv.DictReader((tmp_path / "c.csv").read_text().splitlines()))
    assert [row["batch_size"] for row in rows] == ["1", "3"]
    for row in rows:
        throughput = float(row["throughput"])
        assert float(row["cost_per_thousand_requests"]) == pytest.approx(1 / throughput)
        assert float(row["tokens_per_second"]) == pytest.approx(4 * throughput)
        assert 0.01 <= float(row["time_to_first_token"]) <= float(row["latency_mean"])


def test_an_open_loop_measures_each_rate(run):
    with scripted_server() as server:
        ran = run("profile", server.url, *SMALL, "--rate", "200, 100", "--samples", 10, "--json")
        drawn = run("profile", server.url, *SMALL, "--rate", 100, "--samples", 2)
    assert [level["rate"] for level in ran.json["latencies"]] == [100, 200]
    assert ran.json["throughput_at_budget"] is None
    assert "requests a second" in drawn.out


@pytest.mark.parametrize(
    "dialect",
    [
        {"vocabulary": 384},
        {"vocabulary": None},
        {"streams": False},
        {"streams_usage": False},
        {"lists_models": False},
        {"unknown_fields": ("stream_options",)},
        {"unknown_fields": ("ignore_eos",), "vocabulary": None},
    ],
    ids=str,
)
def test_profile_finds_a_wording_that_the_server_takes(run, dialect):
    with scripted_server(**dialect) as server:
        ran = run("profile", server.url, *SHORT, "--json")
    assert [level["failed"] for level in ran.json["latencies"]] == [0, 0]
    prompt = server.requests[-1]["prompt"]
    assert (len(prompt) if isinstance(prompt, list) else len(prompt.split()) + 1) == 40


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hangs", "no whole answer came in"),
        ("html", "HTML"),
        ("drops", "dropped the connection"),
        ("ends early", "dropped the connection"),
        ("errs in stream", "Out of memory"),
        ("error", "ended in `error`"),
        ("abort", "ended in `abort`"),
        ("ignores n", "n=2 replies and wrote 1"),
        ("stops early", "wrote 6 tokens where 8"),
        ("cuts prompts", "counted 10 tokens"),
        ("no usage", "reports no `usage`"),
        ("redirects", "answered 307"),
        ("400", "answered 400: No [31mroom"),
        ("429", "answered 429"),
    ],
)
def test_a_faulty_server_gets_a_message_and_no_figure(run, fault, message):
    timeout = 0.5 if fault == "hangs" else 60
    with scripted_server(fault=fault) as server:
        ran = run("profile", server.url, *SHORT, "--best-of", 2, "--timeout", timeout, "--json")
    assert ran.code != 0
    assert ran.out == ""
    assert message in ran.err


@pytest.mark.parametrize("fault", ["drops", "500", "stops early", "cuts prompts"])
def test_an_occasional_fault_is_counted_and_costs_the_level(run, fault):
    with scripted_server(fault=fault, faulty=lambda number: number == 4) as server:
        ran = run("profile", server.url, *SHORT, "--json")
    first = ran.json["latencies"][0]
    assert first["failed"] == 1
    assert first["latency_mean"] >= 60 / 6
    assert "1 of 6 requests failed" in ran.err


def test_a_server_that_dies_leaves_the_finished_levels(run, tmp_path):
    with scripted_server(fault="500", faulty=lambda number: number > 9) as server:
        ran = run("profile", server.url, *SHORT, "--csv", tmp_path / "c.csv")
    assert ran.code == 1
    assert "mean s" in ran.out
    assert len((tmp_path / "c.csv").read_text().splitlines()) == 2


@pytest.mark.parametrize("command", ["stress", "profile"])
class TestEitherCommand:
    def test_says_that_the_server_is_down(self, run, command):
        ran = run(command, f"http://127.0.0.1:{free_port()}")
        assert (ran.code, ran.out) == (1, "")
        assert "Cannot connect" in ran.err

    def test_gives_up_on_a_server_that_never_speaks(self, run, command):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            ran = run(command, f"127.0.0.1:{silent.getsockname()[1]}", "--timeout", 0.1)
        assert (ran.code, ran.out) == (1, "")
        assert "timed out" in ran.err

    @pytest.mark.parametrize(("lists", "words"), [(True, "model, other"), (False, "not exist")])
    def test_says_that_the_model_is_not_there(self, run, command, lists, words):
        with scripted_server(lists_models=lists) as server:
            ran = run(command, server.url, model="modle")
        assert (ran.code, ran.out) == (2, "")
        assert words in ran.err

    def test_sends_the_key_and_never_shows_it(self, run, command):
        options = SHORT if command == "profile" else ()
        with scripted_server(key="right") as server:
            wrong = run(command, server.url, *options, "--api-key", "sk-secret")
            right = run(command, server.url + "/v1/", *options, "--api-key", "Bearer right\n")
        assert (wrong.code, right.code) == (2, 0)
        assert "--api-key" in wrong.err
        assert "sk-secret" not in wrong.out + wrong.err

    def test_says_that_the_server_has_no_tls(self, run, command):
        with scripted_server() as server:
            ran = run(command, server.url.replace("http", "https"))
        assert ran.code == 2
        assert "http://" in ran.err


@pytest.mark.parametrize(
    "options",
    [
        ("--batches", "1,x"),
        ("--batches", "0"),
        ("--batches", "100000"),
        ("--samples", 0),
        ("--budget", "nan"),
        ("--budget", -1),
        ("--timeout", 0),
        ("--rate", "fast"),
        ("--rate", "inf"),
        ("--rate", 1, "--batches", 1),
        ("--gpu-price", "nan"),
        ("--budget-on", "p100"),
        ("--budget-on", "0.9"),
        ("--ttft-budget", 0),
        ("--ttft-budget-on", "p90"),
        ("--tpot-budget", 1, "--output-tokens", 1),
        ("--truncation-step", 64, "--conversations", "built-in"),
        ("--like", __file__),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name_before_any_request(run, options):
    with scripted_server() as server:
        ran = run("profile", server.url, *options)
    assert (ran.code, server.requests) == (2, [])
    assert options[0] in ran.err


def test_a_csv_that_cannot_be_written_is_refused_before_any_request(run, tmp_path):
    with scripted_server() as server:
        ran = run("profile", server.url, "--csv", tmp_path / "missing" / "c.csv")
    assert (ran.code, server.requests) == (2, [])


def test_both_commands_work_on_the_engine(run, tiny_engine):
    # A random model may end a reply at once, and one legible reply of four is enough.
    checked = run("stress", tiny_engine.url, "--output-tokens", 16, "--best-of", 4, "--json")
    profiled = run("profile", tiny_engine.url, *SHORT, "--best-of", 2, "--json")
    assert (checked.code, checked.json["failed"]) == (0, 0)
    assert [level["failed"] for level in profiled.json["latencies"]] == [0, 0]


CHAT = ("/chat/completions",)
BOTH = ("/completions", *CHAT)


@pytest.mark.parametrize(
    ("script", "path", "options", "field"),
    [
        ({"routes": CHAT}, "", (), "messages"),
        ({"routes": BOTH}, "", (), "prompt"),
        ({"routes": BOTH}, "", ("--api", "chat"), "messages"),
        ({"routes": BOTH}, "/v1/chat/completions", (), "messages"),
        ({"routes": CHAT, "base": "/api/paas/v4"}, "/api/paas/v4/", (), "messages"),
        ({"routes": CHAT, "base": "/v1beta/openai"}, "/v1beta/openai", (), "messages"),
        ({"base": "/team", "lists_models": False}, "/team", (), "prompt"),
        ({"base": "/team/v1"}, "/team", (), "prompt"),
        ({"routes": CHAT, "base": "", "lists_models": False}, "", (), "messages"),
        ({"routes": CHAT, "unknown_fields": ("max_tokens", "ignore_eos")}, "", (), "messages"),
    ],
    ids=str,
)
def test_both_commands_find_the_api(run, script, path, options, field):
    with scripted_server(**script) as server:
        checked = run("stress", server.url + path, *options)
        profiled = run("profile", server.url + path, *SHORT, *options, "--json")
    assert (checked.code, profiled.code) == (0, 0)
    assert all(field in request for request in server.requests)
    for level in profiled.json["latencies"]:
        assert (level["failed"], level["input_tokens"]) == (0, 40)
        assert level["time_to_first_token"] > 0


def test_replies_that_end_by_themselves_are_measured_at_their_length(run):
    with scripted_server(fault="ignores ignore_eos", routes=CHAT) as server:
        ran = run("profile", server.url, *SHORT, "--json")
    assert [(e["failed"], e["output_tokens"]) for e in ran.json["latencies"]] == [(0, 3)] * 2
    assert "replies may end early" in ran.err


def test_budgets_are_named_and_need_a_stream(run):
    budgets = ("--budget", 60, "--budget-on", "p90", "--ttft-budget", 50, "--ttft-budget-on", "p99")
    with scripted_server() as server:
        ran = run("profile", server.url, *SHORT, *budgets)
        server.streams = False
        refused = run("profile", server.url, *SHORT, *budgets)
    assert "p99 TTFT s" in ran.out
    assert "60 s of p90 latency and 50 s of p99 time to first token: at least" in ran.out
    assert (refused.code, "does not stream" in refused.err) == (2, True)


def test_a_search_starts_from_a_saved_profile(run, tmp_path):
    search = (*SMALL, "--budget", 60, "--samples", 2, "--max-batch-size", 20, "--json")
    with scripted_server(delay=0.01) as server:
        saved = run("profile", server.url, *search, "--batches", 17).out
        (tmp_path / "like.json").write_text(saved, encoding="utf-16")
        ran = run("profile", server.url, *search, "--like", tmp_path / "like.json")
    assert [level["batch_size"] for level in ran.json["latencies"]] == [1, 17, 20]


@pytest.fixture
def chats(tmp_path):
    said = [("user", "how are you"), ("assistant", "very well"), ("user", "and now")]
    said += [("assistant", "still very well thank you"), ("user", "bye")]
    messages = [{"role": role, "content": text} for role, text in said]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    return ("--conversations", tmp_path / "chats.jsonl", "--batches", 1, "--samples", 30)


def test_conversations_are_replayed_turn_by_turn_at_their_own_lengths(run, chats):
    with scripted_server(routes=BOTH) as server:
        ran = run("profile", server.url, *chats, "--output-tokens", 9, "--json")
    turns = server.requests[1:]
    asked = {(len(each["messages"]), each["max_tokens"], "ignore_eos" in each) for each in turns}
    assert asked == {(1, 2, True), (3, 5, True), (5, 9, False)}
    for old, new in pairwise(turns):
        assert new["messages"][:-2] == (old["messages"] if len(old["messages"]) < 5 else [])
    openings = [str(each["messages"]) for each in turns if len(each["messages"]) == 1]
    assert len(set(openings)) == len(openings)
    assert (ran.json["throughput_3p7s"], ran.json["throughput_3p7s_at_least"]) == (None, None)
    assert ran.json["conversations"]["cache_hit_rate"] is None


@pytest.mark.parametrize("best_of", [1, 4])
@pytest.mark.parametrize("counts", ["usage", "metrics"])
def test_the_hit_rate_is_counted_with_one_reply(run, chats, counts, best_of):
    with scripted_server(routes=CHAT, counts_cache=counts) as server:
        ran = run("profile", server.url, *chats, "--best-of", best_of, "--json")
    # The turns have 8, 19 and 32 tokens, and the first finds only the two that open a message.
    assert ran.json["conversations"]["cache_hit_rate"] == pytest.approx(29 / 59, abs=0.04)


def test_an_address_with_no_metrics_is_refused_before_the_search(run, chats):
    with scripted_server(routes=CHAT) as server:
        ran = run("profile", server.url, *chats, "--metrics-url", server.url)
    assert (ran.code, server.requests) == (2, [])
    assert "no counters" in ran.err


def test_a_gateway_is_asked_for_one_reply_only_while_hits_are_counted(run, chats):
    with scripted_server(routes=CHAT, counts_cache="metrics") as server:
        run("profile", server.url, *chats, "--metrics-url", server.url)
    assert [each.get("best_of") for each in server.requests[:30]] == [None] * 30
    assert server.requests[-1]["best_of"] == 1


@pytest.mark.parametrize("fault", [None, "ignores ignore_eos"])
def test_replies_that_end_before_their_recorded_length_get_a_warning(run, chats, fault):
    with scripted_server(routes=CHAT, fault=fault) as server:
        ran = run("profile", server.url, *chats, "--output-tokens", 9)
    assert ("ended early" in ran.err) == bool(fault)


def test_a_conversation_that_opens_with_a_greeting_still_alternates(run, tmp_path):
    said = [{"role": role, "content": "Hi"} for role in ("assistant", "user", "assistant")]
    (file := tmp_path / "chats.json").write_text(json.dumps({"messages": said}))
    with scripted_server(routes=CHAT) as server:
        run("profile", server.url, "--conversations", file, "--batches", 1, "--samples", 2)
    roles = [each["role"] for each in server.requests[-1]["messages"]]
    assert roles == ["user", "assistant", "user"]


def test_a_forbidden_route_does_not_hide_the_other(run):
    with scripted_server(routes=CHAT, forbidden=("/completions",)) as server:
        assert run("profile", server.url, *SHORT).code == 0


def test_a_budget_on_tokens_warns_that_users_wait_for_the_best_reply(run):
    with scripted_server() as server:
        ran = run("profile", server.url, *SHORT, "--best-of", 2, "--ttft-budget", 1)
    assert "sees nothing until" in ran.err


@pytest.mark.parametrize("options", [(), ("--input-tokens", 400, "--truncation-step", 100)])
@pytest.mark.parametrize("routes", [CHAT, ("/completions",)])
def test_long_conversations_keep_to_the_servers_context(run, routes, options):
    load = ("--batches", 2, "--samples", 20, "--conversations", "built-in")
    with scripted_server(routes=routes, window=500) as server:
        ran = run("profile", server.url, *load, *options, "--json")
    assert ran.json["latencies"][0]["failed"] == 0
    assert ("end early" in ran.err) == (not options)


async def test_an_alias_is_profiled_through_the_gateway(run, chat_fixture, tiny_llama, tiny_engine):
    limits = {"max_input_tokens": 200, "max_output_tokens": 8, "best_of": 2}
    await chat_fixture.add("bot", tiny_llama, tiny_engine, generation_params=limits)
    await chat_fixture.publish("bot", PromotionRequested(alias="production"))
    load = ("--batches", 2, "--samples", 4, "--json")
    async with chat_fixture.gateway() as url:
        for traffic in (("--input-tokens", 150), ("--conversations", "built-in")):
            ran = await asyncio.to_thread(run, "profile", url, *load, *traffic, model="production")
            assert ran.code == 0, ran.err
            (level,) = ran.json["latencies"]
            assert (level["requests"], level["failed"]) == (4, 0), ran.err
            assert level["time_to_first_token"] > 0
