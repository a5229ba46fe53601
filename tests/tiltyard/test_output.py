"""The commands' text never contradicts itself, and has no placeholder for a missing figure."""

import asyncio
import re

import pytest

from tests.simulation.world import open_world
from tests.support.virtual import cast, ok, record, submit, virtual
from tiltyard import Client
from tiltyard.client.gates import parse_gate
from tiltyard.commands.control import lifecycle
from tiltyard.commands.submissions import evaluate, read
from tiltyard.record_text import print_leaderboard, print_record
from tiltyard_schemas import Evaluated, JudgedRating, Rated, SubmissionRecord
from tiltyard_schemas.api.arena import Standing
from tiltyard_schemas.events.ratings import Rating
from tiltyard_schemas.events.stress import ConversationProfile

PLACEHOLDER = re.compile(r"\bNone\b|\bunknown\b|\bnan\b|[ (]-[ ,.)]| \.")


@pytest.fixture(scope="module")
def life(models):
    """One model's record at each status, after 12 simulated battles, and its leaderboard."""
    found = {}

    @virtual
    async def live():
        async with open_world(models) as world, world.gateway() as http:

            async def keep():
                current = SubmissionRecord(**await record(http, "loser"))
                found[current.status] = current

            await submit(world, http, "loser", skip=["safety"], settle=False)
            await keep()
            await submit(world, http, "winner")
            await cast(http, "winner", "loser", 9, 3, simulated=True)
            await asyncio.sleep(30)
            await keep()
            ok(await http.post("/submissions/loser/deactivate"))
            await keep()
            found["leaderboard"] = [Standing(**e) for e in ok(await http.get("/leaderboard"))]
            ok(await http.post("/submissions/loser/teardown"))
            await world.until(lambda: world.state.get("loser").torn_down)
            await asyncio.sleep(5)
            await keep()

    live()
    return found


@pytest.fixture
def shown(capsys):
    def shown(record, **changes):
        print_record(record.model_copy(update=changes))
        text = capsys.readouterr().out.split("\n\n")[0]
        assert not PLACEHOLDER.search(text), text
        return dict(line.split(maxsplit=1) for line in text.splitlines()[1:])

    return shown


def test_past_battles_are_told_apart_from_new_ones(life, shown, capsys):
    for status in ("deployed", "inactive", "torndown"):
        lines = shown(life[status])
        assert lines["Rating"].endswith("from 12 battles (all simulated)")
        assert "People" not in lines
        assert lines.get("Arena") == (
            "It gets no new battles, because it is deactivated." if status == "inactive" else None
        )
    assert "battle" not in str(shown(life["pending"]))
    print_leaderboard(life["leaderboard"])
    assert re.search(r"12 \(12 simulated\).*no new battles: it is", capsys.readouterr().out)


def test_a_torn_down_model_has_no_engine_and_no_stage_to_rerun(life, shown):
    before, after = shown(life["deployed"]), shown(life["torndown"])
    assert before["Skipped"] == "safety; run it with `tiltyard rerun loser --stage safety`"
    assert after["Skipped"] == "safety"
    for name in ("Engine", "Artifact"):
        assert after[name] == f"was {before[name]}"


def test_one_reply_is_no_pick(life, shown):
    assert shown(life["deployed"])["Pick"] == "best of 8, by mean log-probability"
    assert "Pick" not in shown(life["deployed"], best_of=1)


def test_a_missing_percentile_is_left_out(life, shown):
    check = life["deployed"].stress.model_copy(
        update={"requests": 1, "mean": 2, "percentiles": {"50": 1.5}}
    )
    lines = shown(life["deployed"], stress=check)
    assert lines["Check"] == "0 of 1 request failed; mean 2.00 s, p50 1.50 s"


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [
        (None, None, "too few samples for an interval"),
        (1.5, None, "95% interval: at least 1.5"),
        (None, 2.5, "95% interval: at most 2.5"),
        (1.5, 2.5, "95% interval: 1.5 to 2.5"),
    ],
)
def test_a_throughputs_interval_shows_only_the_ends_that_it_has(life, shown, low, high, words):
    figures = {"throughput_at_budget": 2, "ci_low": low, "ci_high": high}
    profile = life["deployed"].performance.model_copy(update=figures)
    assert (
        f"2 requests a second ({words})" in shown(life["deployed"], performance=profile)["Profile"]
    )


def test_a_missed_throughput_gate_says_why_the_profile_has_no_figure(life):
    figures = dict.fromkeys(("throughput_3p7s", "throughput_3p7s_at_least"))
    profile = life["deployed"].performance.model_copy(update={"reason": "It is too slow."})
    slow = life["deployed"].model_copy(update=figures | {"performance": profile})
    gate = parse_gate("throughput_3p7s>=1")
    assert gate.miss(slow) == "throughput_3p7s>=1 (not measured. It is too slow)"
    assert gate.miss(life["pending"]) == "throughput_3p7s>=1 (not measured)"


def test_conversations_with_no_figure_do_not_blame_the_cache(life, shown):
    replayed = ConversationProfile(source="built-in", latencies=())
    profile = life["deployed"].performance.model_copy(update={"conversations": replayed})
    lines = shown(life["deployed"], performance=profile)
    assert lines["Chats"].startswith("It found no throughput within the budgets. ")


def test_a_placeholder_rating_says_so_wherever_it_shows(life, shown, monkeypatch, capsys):
    figures = {"celo_rating": 1191, "ci_low": 791, "ci_high": 1591, "flag": "unbeaten"}
    people = Rating(num_battles=1, num_wins=1, **figures)
    rating = Rated(num_battles=3, num_wins=3, num_simulated=2, people=people, **figures)
    lines = shown(life["deployed"], rating=rating)
    placeholder = "1191 (a placeholder, since it is unbeaten)"
    assert lines["Rating"] == f"{placeholder}, from 3 battles (2 simulated)"
    assert lines["People"] == f"{placeholder}, from 1 battle, without simulated votes"

    unbeaten = life["deployed"].model_copy(update={"rating": rating, "celo_rating": 1191})
    monkeypatch.setattr(Client, "submissions", lambda *_, **__: [unbeaten])
    read.list_()
    assert "1191 (unbeaten)" in capsys.readouterr().out


def test_an_evaluations_notes_state_only_what_its_result_has():
    figures = {"judged_rating": 1000, "ci_low": 900, "ci_high": 1100, "standard_error": 50}
    rating = JudgedRating(submission_id="m", win_rate=0.5, num_verdicts=1, **figures)

    def notes(**facts):
        return list(evaluate._notes(Evaluated(judge="j", ratings=(rating,), **facts)))

    assert notes() == []
    assert notes(settled=False, conversations=1, conversations_used=1, judge_calls=0) == [
        "The order at the top is not settled.",
        "It used 1 of 1 conversation.",
        "It made 0 calls to the judge.",
    ]
    assert notes(position_bias=0) == [
        "Of two equal replies, the judge picks the first 0% of the time."
    ]


def test_an_empty_result_is_a_sentence_and_not_a_table_of_nothing(monkeypatch, capsys):
    monkeypatch.setattr(Client, "_call", lambda *_, **__: [])
    lifecycle.teardown(label=["team=red"])
    read.usage()
    assert capsys.readouterr().out == "No submission matches.\nNothing was used in that period.\n"


@pytest.mark.parametrize(("low", "high", "words"), [(1, 1, "1 replica"), (2, 4, "2 to 4 replicas")])
def test_scale_gives_a_range_only_if_there_is_one(life, monkeypatch, capsys, low, high, words):
    scaled = life["deployed"].model_copy(update={"min_replicas": low, "max_replicas": high})
    monkeypatch.setattr(Client, "_call", lambda *_, **__: scaled.model_dump(mode="json"))
    lifecycle.scale("loser", low, high)
    assert capsys.readouterr().out == f"loser will have {words}.\n"


@pytest.mark.parametrize(
    ("hours", "cost", "size", "cells"),
    [
        (0.002, 0.000123, 900_000, ["<0.01", "0.000123", "<0.01", "<0.01"]),
        (0, 0, 0, ["0.00", "0.00", "0.00", "0.00"]),
        (1234.5, 2345.678, 166_600_000, ["1,234.50", "2,345.68", "0.17", "1,234.50"]),
        (1, None, 0, ["1.00", "-", "0.00", "1.00"]),
    ],
)
def test_usage_never_shows_a_little_as_none(monkeypatch, capsys, hours, cost, size, cells):
    total = {"key": "red", "submissions": 1, "cost": cost, "storage_bytes": size}
    total |= {"gpu_hours": hours, "gpu_hours_saved": hours, "unpriced_gpu_hours": 0}
    monkeypatch.setattr(Client, "_call", lambda *_, **__: [total])
    read.usage()
    assert capsys.readouterr().out.split()[-4:] == cells
