"""Every page is opened and audited in Chromium, on the simulation's gateway and services."""

import asyncio
import re
from contextlib import asynccontextmanager
from itertools import cycle, product

import pytest
from playwright.sync_api import expect

from tests.support.console import MARKUP, NAME, refuse_a_vote, say
from tests.support.evaluations import SPEC, fair_verdict, reply_of
from tests.support.simulated_site import simulated_site
from tests.support.traffic import chat_and_report, named, promote, start_experiment
from tests.support.virtual import TOKENS, cast, ok, submit

STORY = " The herald unrolls the list of riders, and reads each name to the crowd." * 2
CONVERSATIONS = [
    {
        "memory": "Wren is a herald who knows every rider.",
        "bot_name": "Wren",
        "chat_history": [
            {"sender": ("User", "Wren")[turn % 2], "message": f"Who rides in round {number}?"}
            for turn in range(1 + number % 3 * 2)
        ],
    }
    for number in range(4)
]
SWEEP = dict(zip(("best", "good", "fair", "poor"), product((0.5, 0.9), (20, 80)), strict=True))


async def report_metrics(http):
    """Users chat in two rounds, so that the metric has a history. A verdict needs 20 an arm."""
    periods = {"best": 24, "good": 20, "fair": 8, "tuned": 1}
    retries = {arm: cycle([1] + [0] * (period - 1)) for arm, period in periods.items()}
    await chat_and_report(http, "tone", named(4), "minutes", len)
    for first in (0, 60):
        for model, count in (("prod", 30), ("tone", 60)):
            await chat_and_report(
                http, model, named(count, first), "retry", lambda e: next(retries[e])
            )
        await asyncio.sleep(45)


@asynccontextmanager
async def a_busy_yard(open_yard):
    def reply(name, seed):
        return f"{reply_of(name, seed)}{STORY}\n{MARKUP}"

    signed_in = {"tokens": TOKENS, "token": TOKENS["op"]["token"]}
    async with open_yard(reply=reply, measure_fidelity=True, **signed_in) as yard:
        world, http = yard.world, yard.http
        world.drift = lambda name: 2 if name == "tuned" else 0.2
        yard.judge.reply = lambda body: f"One stays in character.{STORY} {fair_verdict(body)}"
        for name, (temperature, top_k) in SWEEP.items():
            sampling = SPEC["generation_params"] | {"temperature": temperature, "top_k": top_k}
            title = f"smol temperature={temperature} top_k={top_k}"
            spec = {"generation_params": sampling, "labels": {"batch": "sweep"}}
            await submit(world, http, name, settle=False, model_name=title, **spec)
        await submit(world, http, "broken", settle=False, model_repo=str(world.models / "bad"))
        await submit(world, http, "tuned", model_repo=str(world.models / "red"), model_name=NAME)
        for pair in (("best", "good"), ("good", "fair"), ("fair", "poor"), ("best", "poor")):
            await cast(http, *pair, 5, 3, simulated=True)
        await yard.evaluate("nightly", CONVERSATIONS, ["best", "good", "fair"], baseline="poor")
        ok(await promote(http, "good"))
        ok(await promote(http, "best", share=0.5, metric="retry", better="lower"))
        await start_experiment(http, "tone", ["good", "fair", "tuned"])
        await cast(http, "fair", "good", 7, 12)
        await report_metrics(http)
        await refuse_a_vote(world, http, "best")
        await world.stop("scorer")
        ok(await yard.ask("waiting"))
        yield yard


@pytest.fixture
def site(open_yard):
    with simulated_site(a_busy_yard(open_yard)) as served:
        yield served


@pytest.fixture
def page(browser, site):
    with browser.new_context(base_url=site.url) as context:
        yield context.new_page()


def test_each_page_is_reached_by_links_and_is_accessible(page, site, audit):
    found, errors = [], []
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("pageerror", lambda error: errors.append(str(error)))

    def follow(*names, to, audited=None):
        for name in names:
            page.get_by_role("link", name=name, exact=True).first.click()
        expect(page.get_by_role("heading", name=to).first).to_be_visible()
        page.wait_for_load_state()
        assert page.locator("main img").count() == 0
        found.extend(audit(page, audited) if audited else ())

    page.goto("/")
    follow(to="Quality against throughput", audited="leaderboard")
    follow("Submissions", to="Submissions", audited="submissions")
    follow("broken", to="It failed at", audited="failed")
    follow("Submissions", "Batches", to="Batches", audited="batches")
    follow("sweep", to="Rating by temperature", audited="batch")
    follow("Judged rating", "top_k", to="Judged rating by top_k")
    # The simulated candidates' names say how good they are, and so where their points must lie.
    best, poor = (
        page.locator(f".estimates li:has([href$='/{name}']) circle").bounding_box()["x"]
        for name in ("best", "poor")
    )
    assert best > poor + 50

    follow("Engines", to="Engines", audited="engines")
    page.locator("main h2 a").first.click()
    follow(to="Its submissions", audited="engine")
    page.get_by_role("link", name=NAME).click()
    follow(to="Fidelity", audited="submission")
    follow("Tear down", to="Tear down", audited="teardown")
    page.goto("/console/compare?a=tuned&b=best")
    follow(to="Head to head", audited="compare")
    follow(NAME, to="Fidelity")
    follow("Experiment tone", to="Metric: minutes")
    follow("retry", "lower", to="Metric: retry", audited="experiment")
    expect(page.get_by_role("row").filter(has_text="worse")).to_contain_text(NAME)

    follow("Experiments", to="Canaries and experiments", audited="experiments")
    follow("prod", to="retry over time", audited="canary")
    page.get_by_text(" points").click()
    site.run(lambda yard: promote(yard.http, "best", share=0.75))
    expect(page.get_by_text("so far: 50%, then 75%")).to_be_visible()
    expect(page.get_by_role("region", name="Points of best")).to_be_visible()
    follow("counts as 0", to="Metric: retry")
    page.get_by_role("button", name="Roll back the canary").click()
    follow(to="Canary on prod rolled back")
    expect(page.get_by_role("link", name="counts as 0")).to_have_attribute("aria-current", "true")

    follow("Evaluations", to="Evaluations", audited="evaluations")
    follow("nightly", to="Judged ratings", audited="evaluation")
    follow("Replies and reasons", to="The judge's reasons", audited="replies")
    left, right = (each.bounding_box() for each in page.locator(".answer").all()[:2])
    assert (left["y"], left["width"]) == (right["y"], pytest.approx(right["width"], abs=1))
    follow("Evaluations", "waiting", to="Candidates", audited="evaluation-waiting")
    page.get_by_role("button", name="Cancel the evaluation").click()
    expect(page.get_by_text("It was cancelled")).to_be_visible()

    follow("Arena", to="Arena")
    say(page, "Hello")
    follow(to="Which reply is better?", audited="arena")
    follow("Operations", to="Dead letters", audited="operations")
    follow("Fix and redrive", to="Dead letter ", audited="dead-letter")
    page.goto("/console/sign-in")
    follow(to="Sign in", audited="sign-in")

    page.goto("/console/submit")
    page.get_by_label("Endpoint").select_option("gpt")
    expect(page.locator("#preview")).to_contain_text("An endpoint is sent the conversation")
    page.get_by_role("button", name="Submit").click()
    expect(page).to_have_url("/console/submissions/gpt_v1")
    assert errors == []

    page.goto("/console/submissions/nobody")
    follow(to="That did not work", audited="error")
    follow("Submit", to="Submit a model")
    page.get_by_label("best_of").fill("0")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_label("best_of")).to_have_accessible_description(re.compile("equal to 1$"))
    follow(to="Submit a model", audited="submit")
    assert found == []
