"""The pages of results in Chromium, on the simulation's gateway and services."""

import asyncio
from contextlib import asynccontextmanager
from itertools import product
from random import Random

import pytest
from playwright.sync_api import expect

from tests.support.console import MARKUP, NAME
from tests.support.evaluations import SPEC, fair_verdict, reply_of
from tests.support.simulated_site import simulated_site
from tests.support.traffic import completions, feedback, named, promote, start_experiment
from tests.support.virtual import cast, ok, submit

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


async def report_metrics(http, model, first, retry_rates):
    random = Random(first)
    for each in await completions(http, model, named(50, first)):
        about = {"completion_id": each["id"]}
        await feedback(http, "retry", random.random() < retry_rates[each["model"]], **about)
        await feedback(http, "minutes", random.gauss(12, 3), **about)
    await asyncio.sleep(45)


@asynccontextmanager
async def a_busy_yard(open_yard):
    def reply(name, seed):
        return f"{reply_of(name, seed)}{STORY}\n{MARKUP}"

    async with open_yard(reply=reply, measure_fidelity=True) as yard:
        world, http = yard.world, yard.http
        world.drift = lambda name: 2 if name == "tuned" else 0.2
        yard.judge.reply = lambda body: f"One stays in character.{STORY} {fair_verdict(body)}"
        for name, (temperature, top_k) in SWEEP.items():
            sampling = SPEC["generation_params"] | {"temperature": temperature, "top_k": top_k}
            title = f"smol temperature={temperature} top_k={top_k}"
            spec = {"generation_params": sampling, "labels": {"batch": "sweep"}}
            await submit(world, http, name, settle=False, model_name=title, **spec)
        await submit(world, http, "tuned", model_repo=str(world.models / "red"), model_name=NAME)
        for pair in (("best", "good"), ("good", "fair"), ("fair", "poor"), ("best", "poor")):
            await cast(http, *pair, 14, 8, simulated=True)
        await yard.evaluate("nightly", CONVERSATIONS, ["best", "good", "fair"], baseline="poor")
        ok(await promote(http, "good"))
        ok(await promote(http, "best", share=0.5, metric="retry", better="lower"))
        await start_experiment(http, "tone", ["good", "fair", "tuned"], weights=[2, 1, 1])
        await cast(http, "fair", "good", 7, 12)
        rates = {"best": 0.1, "good": 0.45, "fair": 0.45, "tuned": 0.9}
        for first in range(0, 200, 50):
            await asyncio.gather(*(report_metrics(http, e, first, rates) for e in ("prod", "tone")))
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

    page.goto("/console/submissions")
    follow("Batches", to="Batches", audited="batches")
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
    follow(to="Fidelity", audited="fidelity")
    follow("Experiment tone", to="Metric: minutes")
    follow("retry", "lower", to="Metric: retry", audited="experiment")
    expect(page.get_by_role("row").filter(has_text="worse")).to_contain_text(NAME)

    follow("Experiments", to="Canaries and experiments", audited="experiments")
    follow("prod", to="retry over time", audited="canary")
    page.get_by_text(" points").click()
    site.run(lambda yard: promote(yard.http, "best", share=0.75))
    expect(page.get_by_text("so far: 50%, then 75%")).to_be_visible()
    expect(page.get_by_role("region", name="Points of best")).to_be_visible()
    page.get_by_role("button", name="Roll back the canary").click()
    follow(to="Canary on prod rolled back")

    follow("Evaluations", to="Evaluations", audited="evaluations")
    follow("nightly", to="Judged ratings", audited="evaluation")
    follow("Replies and reasons", to="The judge's reasons", audited="replies")
    page.set_viewport_size({"width": 1280, "height": 800})
    left, right = (each.bounding_box() for each in page.locator(".answer").all()[:2])
    assert (left["y"], left["width"]) == (right["y"], pytest.approx(right["width"], abs=1))
    follow("Evaluations", "waiting", to="Candidates", audited="evaluation-waiting")
    page.get_by_role("button", name="Cancel the evaluation").click()
    expect(page.get_by_text("It was cancelled")).to_be_visible()

    follow("Submit", to="Submit a model")
    page.get_by_label("Endpoint").select_option("gpt")
    expect(page.locator("#preview")).to_contain_text("An endpoint is sent the conversation")
    page.get_by_role("button", name="Submit").click()
    expect(page).to_have_url("/console/submissions/gpt_v1")
    assert (found, errors) == ([], [])
