import asyncio
import json
import re

import pytest

from tests.support.console import MARKUP
from tests.support.engines import save_tiny_llama
from tests.support.evaluations import SPEC, fair_verdict, questions, reply_of
from tests.support.page_text import read_page
from tests.support.virtual import TOKENS, bearer, ok, record, submit, virtual
from tiltyard_gateway.console.judged_pairs import pairs_of
from tiltyard_schemas import Topic
from tiltyard_schemas.api.evaluations import JudgedConversation
from tiltyard_schemas.events.transcripts import VerdictGiven

HERE = "/console/evaluations/e1"


def orders(first, second):
    pairs = (("x", "y", first), ("y", "x", second))
    return [
        {"model_a": a, "model_b": b} | ({"winner": winner} if winner else {"problem": "Timed out."})
        for a, b, winner in pairs
    ]


def expire_transcripts(world):
    for partition, records in world.log.records.items():
        if partition.topic is Topic.TRANSCRIPTS:
            records.clear()


def scores(**given):
    return [{"model_a": name, "score": score} for name, score in given.items()]


@pytest.mark.parametrize(
    ("texts", "verdicts", "outcome"),
    [
        ("12", orders("model_a", "model_b"), "one"),
        ("12", orders("tie", "model_a"), "other"),
        ("12", orders("model_a", "model_a"), "tie"),
        ("12", orders("model_a", None), "left_out"),
        ("12", orders("model_a", "model_b")[:1], "unjudged"),
        ("12", [{"model_a": "x", "model_b": "z", "winner": "model_a"}], "unjudged"),
        ("12", scores(y=0, x=-1.5, z=9), "other"),
        ("11", [], "tie"),
        ((None, None), [], "left_out"),
    ],
)
def test_a_pairs_outcome_rests_on_both_of_its_own_verdicts(texts, verdicts, outcome):
    about = {"conversation_id": "c"}
    line = JudgedConversation(
        **about,
        conversation=None,
        replies=[about | {"submission_id": n, "text": t} for n, t in zip("xy", texts, strict=True)],
        verdicts=[about | {"key": "k"} | each for each in verdicts],
    )
    assert [each.outcome for each in pairs_of([line], "x", "y")] == [outcome]
    assert pairs_of([line], "x", "absent") == []


@virtual
async def test_an_evaluation_shows_its_ratings_and_each_pair_with_the_judges_reasons(open_yard):
    async with open_yard("best", "good", "poor", reply=lambda *a: reply_of(*a) + MARKUP) as yard:
        http = yard.http
        yard.judge.reply = lambda body: MARKUP + fair_verdict(body)
        assert "There are none yet" in (await read_page(http, "/console/evaluations")).text
        asked = [f"{MARKUP} {number}?" for number in range(24)]
        result = await yard.evaluate("e1", asked, ["best", "good"], baseline="poor")
        for query, listed in (({"candidate": " good "}, True), ({"status": "failed"}, False)):
            assert (
                HERE in (await read_page(http, "/console/evaluations", **query)).links
            ) == listed

        page, best = await read_page(http, HERE), result["ratings"][0]
        assert "best {judged_rating:.0f} {ci_low:.0f} to {ci_high:.0f}".format(**best) in page.text
        assert "poor 1000 baseline" in page.text
        assert page.column("Figures of each candidate", "Raw rating") == [
            f"{each['raw_rating']:.0f}" for each in result["ratings"]
        ]

        lines = map(json.loads, (await http.get("/evaluations/e1/transcript")).text.splitlines())
        replies = [{e["submission_id"]: e["text"] for e in line["replies"]} for line in lines]
        quality = [{name: float(text.split()[1]) for name, text in e.items()} for e in replies]
        upsets = [e for e, q in zip(replies, quality, strict=True) if q["poor"] > q["good"]]
        assert 0 < len(upsets) < 12
        text = (await read_page(http, f"{HERE}/replies", one="good", outcome="other")).text
        assert f"Prefers good: {24 - len(upsets)} Prefers poor: {len(upsets)}" in text
        for each in upsets:
            assert f"good {each['good']} poor preferred {each['poor']}" in text
        reason = f"With good as A and poor as B, it picks B. {MARKUP}It is better."
        assert text.count(reason) == len(upsets)

        text = (await read_page(http, f"{HERE}/replies", offset=20)).text
        assert text.count("With best as A and poor as B") == 4
        same = await read_page(http, f"{HERE}/replies", one="best", other="best")
        assert "Choose two different" in same.text
        unknown = await read_page(http, f"{HERE}/replies", 404, one="who")
        assert "is not a candidate" in unknown.text

        expire_transcripts(yard.world)
        assert (await read_page(http, f"{HERE}/replies", offset=20)).text == text, "it was kept"
        await asyncio.sleep(300)
        assert "has expired" in (await read_page(http, f"{HERE}/replies", 410)).text


@virtual
async def test_only_its_requester_and_operators_read_replies_and_cancel(open_yard):
    async with open_yard("good", tokens=TOKENS, token=TOKENS["op"]["token"]) as yard:
        http = yard.http
        await submit(yard.world, http, "best", "poor", developer_uid="sam", **SPEC)
        ok(await http.post("/submissions/good/promote", json={"alias": "live"}))
        await yard.world.stop("scorer")
        ok(await yard.ask(judge="live", headers=bearer("sam")))
        for name, owns in (("sam", True), ("op", True), ("sue", False)):
            page = await read_page(http, HERE, headers=bearer(name))
            assert "Waiting for a scorer" in page.text
            assert (f"{HERE}/replies" in page.links, "Cancel the" in page.text) == (owns, owns)
            await read_page(http, f"{HERE}/replies", 200 if owns else 403, bearer(name))
        for name, code in (("vi", 403), ("sue", 403), ("sam", 303), ("sam", 303)):
            assert (await http.post(f"{HERE}/cancel", headers=bearer(name))).status_code == code
        assert "It was cancelled" in (await read_page(http, HERE)).text


@virtual
async def test_a_failed_evaluation_says_why_and_shows_what_the_judge_said(open_yard):
    async with open_yard("best", "poor") as yard:
        yard.judge.reply = lambda _: "I cannot say."
        ok(await yard.ask("e1", 20))
        failure = (await yard.ended())["failure"]
        assert failure["cause"] in (await read_page(yard.http, HERE)).text
        text = (await read_page(yard.http, f"{HERE}/replies", outcome="left_out")).text
        assert "it gives no verdict" in text
        assert "I cannot say." in text


@virtual
async def test_a_default_evaluation_by_a_reward_model_shows_progress_and_scores(
    open_yard, tmp_path
):
    (file := tmp_path / "held-out.csv").write_text("\n".join(["prompt", *questions(40)]))
    default = {"file": file, "judge": "rm", "baseline": "live"}
    settings = {f"default_evaluation_{name}": value for name, value in default.items()}
    async with open_yard("poor", evaluation_concurrency=1, **settings) as yard:
        world, http = yard.world, yard.http
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        folder = str(save_tiny_llama(world.models / "scores", labels=("reward",), **sizes))
        await submit(world, http, "rm", model_repo=folder, submission_type="reward", skip="profile")
        ok(await http.post("/submissions/poor/promote", json={"alias": "live"}))
        await submit(world, http, "best", settle=False, labels={"batch": "b"}, **SPEC)
        await world.until(lambda: len(world.of_type(VerdictGiven)) > 10)
        (running,) = ok(await http.get("/evaluations?candidate=best"))
        path = f"/console/evaluations/{running['evaluation_id']}"
        assert re.search(r"verdicts\): \d+ of at most 40", (await read_page(http, path)).text)

        await world.until(world.settled)
        assert path in (await read_page(http, "/console/submissions/best")).links
        rating = (await record(http, "best"))["judged_rating"]
        batch = await read_page(http, "/console/batch", name="b")
        assert batch.column("Varied fields and results", "Default evaluation")[0].startswith(
            f"{rating:.0f} "
        )
        text = (await read_page(http, f"{path}/replies")).text
        given = {f"{each.data.score:.4g}" for each in world.of_type(VerdictGiven)}
        shown = re.findall(r"The judge's score: (\S+)", text)
        assert (len(shown), set(shown) <= given) == (40, True)
