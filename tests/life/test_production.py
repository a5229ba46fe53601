"""Real engines behind the gateway, on the embedded default."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from threading import Event

import openai
import pytest

from tests.support.installation import eventually, installation
from tiltyard import Client, GatewayError
from tiltyard_schemas import HealthChanged, Topic


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with installation(tmp_path_factory.mktemp("production")) as started:
        started.deploy("old", "new", "third")
        yield started


def test_an_alias_never_fails_a_request_through_promote_and_rollback(site):
    client, done, calls, steps = site.client, Event(), [], []

    def call_without_pause():
        with Client(site.url) as own:
            while not done.is_set():
                began = time.monotonic()
                name = own.chat("prod", "Hello").model_name
                calls.append((began, time.monotonic(), name))

    client.promote("old", "prod")
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call_without_pause) for _ in range(2)]
        for change, target in [
            (lambda: None, "old"),
            (lambda: client.promote("new", "prod"), "new"),
            (lambda: client.rollback("prod"), "old"),
        ]:
            change()
            since, before = time.monotonic(), len(calls)
            eventually(lambda n=before: len(calls) > n + 20 or any(each.done() for each in callers))
            steps.append((since, time.monotonic(), target))
        done.set()
        for caller in callers:
            caller.result()
    for since, until, target in steps:
        assert {name for began, ended, name in calls if since < began and ended < until} == {target}
    assert site.metric("gateway", 'tiltyard_chat_seconds_count{model="new"}') >= 15


def test_a_canary_grows_to_all_with_no_failure_and_no_user_going_back(site):
    client, done, users = site.client, Event(), [f"user-{n}" for n in range(40)]
    writers = defaultdict(list)
    app = openai.OpenAI(base_url=f"{site.url}/v1", api_key="unused", max_retries=0)

    def call_without_pause(own, stream):
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        for user in cycle(own):
            reply = app.chat.completions.create(model="app", user=user, stream=stream, **request)
            reply = list(reply)[-1] if stream else reply
            client.feedback("retry", 0, completion_id=reply.id)
            writers[user].append(reply.model)
            if done.is_set():
                return

    def on_the_candidate():
        """Waits until each user has made a whole request since the last change."""
        before = {user: len(writers[user]) for user in users}

        def all_have_asked():
            assert not [each.result() for each in callers if each.done()]
            return all(len(writers[user]) > before[user] + 1 for user in users)

        eventually(all_have_asked)
        return sum(writers[user][-1] == "new" for user in users)

    client.promote("old", "app")
    client.promote("new", "app", share=0.05, metric="retry", better="lower")
    with app, ThreadPoolExecutor() as pool:
        callers = [pool.submit(call_without_pause, users[n::4], n < 2) for n in range(4)]
        try:
            counts = [on_the_candidate()]
            for share in (0.5, 1):
                client.promote("new", "app", share=share)
                counts.append(on_the_candidate())
        finally:
            done.set()
    assert [each.result() for each in callers] == [None] * 4
    print(f"{sum(map(len, writers.values()))} requests. Users on the candidate: {counts}.")
    assert 0 < counts[0] < 6 < 13 < counts[1] < 27 < counts[2] == 40
    assert all(each == sorted(each, reverse=True) for each in writers.values())
    eventually(lambda: client.canary_metric("app", "retry").final)
    assert client.canary_metric("app", "retry").arms[1].users == counts[1]
    assert "was promoted, at 50%" in site.command("canary", "app")
    assert site.command("canary", "app", "--json")["report"]["metric"] == "retry"
    client.remove_alias("app")


def test_a_killed_engine_shows_unhealthy_gets_no_battles_and_answers_again(site):
    client = site.client
    (engine,) = site.engines()[client.status("third").deployment]
    # With its weights away, the repair cannot finish before the test has looked.
    weights = site.home / "store" / client.status("third").artifact.folder / "model.safetensors"
    away = weights.rename(site.home / "away")
    engine.kill()
    record = eventually(lambda: (found := client.status("third")).unhealthy and found)
    assert (record.status, record.ineligible_reason) == ("deployed", "its engine is unhealthy")
    assert all("third" not in dict(client.pairing()).values() for _ in range(30))
    eventually(lambda: site.metric("reaper", "tiltyard_engines_unhealthy") == 1)
    with pytest.raises(GatewayError) as refusal:
        client.chat("third", "Hello")
    assert refusal.value.code == 503
    eventually(lambda: "model.safetensors is missing" in client.status("third").unhealthy)
    away.rename(weights)
    site.wait("third", "deployed")

    site.engines()[record.deployment][0].kill()

    def reports():
        events = site.events(Topic.CLAIMS)
        return [each.data.healthy for each in events if isinstance(each.data, HealthChanged)]

    # The first outage is reported again when its cause, the missing file, is found.
    eventually(lambda: reports() == [False, False, True, False, True])
    assert client.chat("third", "Hello").model_output
    assert len(site.engines()[record.deployment]) == 1


def test_scaling_starts_and_stops_replicas(site):
    deployment = site.client.status("new").deployment
    for count in (2, 1):
        site.command("scale", "new", "--min", count, "--max", count)
        eventually(lambda count=count: len(site.engines()[deployment]) == count)
        for _ in range(20):
            assert site.client.chat("new", "Hello").model_name == "new"


def test_a_reward_model_is_a_submission_that_picks_and_is_held(site):
    reward = site.tiny("reward", labels=("good", "bad")) | {"submission_type": "reward"}
    site.client.submit(reward | {"reward_head": {"good": 1, "bad": -1}}, "judge")
    site.client.submit(site.tiny() | {"reward_model": "judge"}, "picky")
    assert site.wait("picky").reward_model == "judge"
    judge = site.wait("judge")
    assert (judge.holds, judge.safety) == (("submission:picky",), None)
    assert judge.latencies
    assert site.client.chat("picky", "Hello").model_output


def test_the_commands_report_as_json_and_as_text(site):
    site.client.vote(site.client.battle("Hello").battle_id, "a")
    for arguments in [
        *(("status", "old"), ("list", "--status", "deployed,protected"), ("logs", "old")),
        *(("leaderboard",), ("usage", "--by", "stage"), ("aliases",), ("preferences", "old")),
        *(("protect", "old"), ("teardown", "--older-than", "0", "--dry-run"), ("pause",)),
        *(("resume",), ("lag",), ("doctor",), ("events", "--type", "Deployed"), ("dead-letters",)),
        *(("experiment", "create", "x", "old", "new"), ("experiment", "list")),
        ("experiment", "create", "y", "old", "new", "--weights", "90%,10%"),
        ("experiment", "show", "y", "--metric", "retry", "--better", "lower"),
        ("replay", "stress", "--dry-run"),
    ]:
        assert site.command(*arguments).strip()
        assert site.command(*arguments, "--json") is not None


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (("status", "nobody"), 2, "no submission 'nobody'"),
        (("status", "../pause"), 2, "is not an id"),
        (("submit", "missing.yaml"), 2, "Cannot read missing.yaml"),
        (("submit", "o/n", "--profile", "int3"), 2, "profile"),
        (("submit", "o/n", "--require", "speed>1"), 2, "no figure 'speed'"),
        (("teardown",), 2, "either an ID or filters"),
        (("list", "--older-than", "soon"), 2, "such as 90s"),
        (("wait", "old", "--require", "best_of>=3"), 1, "missed best_of>=3 (it is 2)"),
        (("wait", "old", "--for", "torndown", "--timeout", "0"), 1, "not torndown within 0 s"),
        (("promote", "new", "--as", "prod", "--share", "5"), 2, "such as 5%"),
        (("promote", "new", "--as", "prod", "--share", "5%", "--metric", "m"), 2, "a direction"),
        (("retry", "old"), 1, "only a failed submission"),
        (("replay", "stress"), 2, "The stress is running"),
    ],
)
def test_a_command_that_cannot_do_its_job_says_why(site, arguments, code, words):
    assert words in site.command(*arguments, code=code)
