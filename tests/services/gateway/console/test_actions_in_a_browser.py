"""Actions, forms and figures in Chromium. The simulation's clock stands still between steps."""

import asyncio
import re
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.simulation.world import open_world
from tests.support.console import refuse_a_vote, say
from tests.support.simulated_site import simulated_site
from tests.support.virtual import cast, ok, submit
from tiltyard_schemas import BattleJudged, Logged, StageStarted, TeardownRequested

NAMES = {"first": "alpha", "second": "Beta", "third": "gamma"}
SETTINGS = {"hardware": {"cpu": {"memory_gb": 80, "price_per_gpu_hour": 0.5}}, "grace_seconds": 900}


@asynccontextmanager
async def rated_models(models):
    async with open_world(models, **SETTINGS) as world, world.gateway() as http:
        for name, title in NAMES.items():
            await submit(world, http, name, model_name=title, developer_uid="ann")
        await submit(world, http, "apart", ranking_group="another")
        await cast(http, "first", "second", 6, 4)
        await cast(http, "second", "third", 6, 4)
        await asyncio.sleep(30)
        yield SimpleNamespace(world=world, http=http)


@pytest.fixture
def site(models):
    with simulated_site(rated_models(models)) as served:
        served.world = served.run(lambda it: asyncio.sleep(0, it.world))
        served.post = lambda path, **body: ok(served.run(lambda it: it.http.post(path, json=body)))
        served.submit = lambda *names, **spec: served.run(
            lambda it: submit(it.world, it.http, *names, **spec)
        )
        served.until = lambda *given: served.run(lambda it: it.world.until(*given))
        served.sleep = lambda seconds: served.run(lambda _: asyncio.sleep(seconds))
        yield served


@pytest.fixture
def page(browser, site):
    errors = []
    with browser.new_context(base_url=site.url) as context:
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert errors == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def double_click(page, name, until):
    """The second click comes after the first has changed the page, as a person's does."""
    button(page, name).hover()
    page.mouse.down()
    page.mouse.up()
    expect(until).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.evaluate("fetch('/console/session').then(() => null)")
    expect(page.locator("[aria-busy], #notice:visible")).to_have_count(0)


def test_a_double_click_has_one_effect(page, site, models):
    page.goto("/console/submit")
    page.get_by_label("Repo").fill(str(models / "bad"))
    button(page, "Submit").dblclick()
    expect(page.locator("#status")).to_have_text("pending")
    site.until(site.world.settled)
    double_click(page, "Retry", until=page.locator("#status .pending"))
    assert (site.world.state.get("bad_v1").attempt, site.world.state.get("bad_v2")) == (2, None)

    page.goto("/console/submissions/first")
    double_click(page, "Deactivate", until=button(page, "Reactivate"))
    assert site.world.state.get("first").status == "inactive"
    for name in ("second", "third"):
        site.post(f"/submissions/{name}/promote", alias="prod")
    page.goto("/console/operations")
    double_click(
        page, "Roll back to Beta (second)", until=button(page, "Roll back to gamma (third)")
    )
    assert site.world.state.resolve("prod") == "second"


def test_a_form_whose_answer_was_lost_can_be_sent_again_after_a_reload(page, site, models):
    def lose_the_answer(route):
        route.fetch(max_redirects=0)
        route.abort()

    page.goto("/console/submit")
    page.get_by_label("Repo").fill(str(models / "good"))
    page.route("**/console/submit", lose_the_answer, times=1)
    button(page, "Submit").click()
    expect(page.locator("#notice")).to_contain_text("It is safe to send this again")
    page.reload()
    expect(page.locator("#notice")).to_contain_text("what you typed earlier")
    button(page, "Submit").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("good_v1 pending")
    assert site.world.state.get("good_v2") is None


def test_typing_on_and_selecting_a_reply_cast_no_vote(page, site):
    before = len(site.world.of_type(BattleJudged))
    page.goto("/console/arena")
    say(page, "Hello")
    expect(page.locator("#ballot")).to_be_visible()
    page.keyboard.type("a bit of text\n")
    box = page.locator(".reply p").first.bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(box["x"] + 60, box["y"] + 8)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()")
    page.keyboard.type("tab ")
    expect(page.locator("[aria-busy], #revealed")).to_have_count(0)

    page.keyboard.press("Escape")
    page.keyboard.press("b")
    expect(page.locator("#revealed")).to_contain_text("You chose B")
    expect(page.get_by_label("Your message")).to_have_value("a bit of text")
    assert [each.data.winner for each in site.world.of_type(BattleJudged)[before:]] == ["model_b"]


def test_a_phone_shows_both_replies_before_the_votes(browser, site):
    phone = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
    with browser.new_context(base_url=site.url, **phone) as context:
        (page := context.new_page()).goto("/console/arena")
        say(page, "A long message. " * 60)
        replies = page.locator(".reply p")
        for side in range(2):
            expect(replies.nth(side)).to_be_in_viewport()
        replies.first.evaluate("reply => reply.textContent = 'A long reply. '.repeat(200)")
        a, b = (each.bounding_box() for each in replies.all())
        assert (a["y"], round(a["width"])) == (b["y"], round(b["width"]))
        assert b["x"] + b["width"] <= 360
        votes = page.locator("#ballot button").all()
        assert min(each.bounding_box()["y"] for each in votes) > a["y"] + a["height"]


def shown_time(locator):
    text = re.search(r"torn down at (.{16}) UTC", locator.text_content())[1]
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def test_deactivating_and_ending_an_experiment_say_when_deletion_follows(page, site, audit):
    site.post("/experiments", name="trial", arms=["second", "third"])
    site.post("/experiments/trial/start")
    site.post("/submissions/third/deactivate")
    site.sleep(200)
    page.goto("/console/submissions/first")
    expect(page.locator("#actions")).to_contain_text("torn down for good after 15 minutes")
    button(page, "Deactivate").click()
    expect(page.locator("#head")).to_contain_text(re.compile(r"in \d\d min. That is final"))
    promised = {"first": shown_time(page.locator("#head"))}

    page.goto("/console/operations")
    page.get_by_role("link", name="End", exact=True).click()
    expect(page.locator("main")).to_contain_text("Ending is final")
    expect(page.locator("main")).to_contain_text("gamma (third) is deactivated")
    promised["third"] = shown_time(page.locator("main"))
    assert audit(page, "end-experiment") == []
    button(page, "End it").click()
    expect(page.locator(".status.ended")).to_be_visible()
    assert shown_time(page.locator("main")) == promised["third"]
    site.until(lambda: len(site.world.of_type(TeardownRequested)) == 2, 1000)
    for event in site.world.of_type(TeardownRequested):
        assert 0 <= (event.time - promised[event.subject]).total_seconds() < 90


def test_the_bar_and_the_chat_box_follow_the_record(page, site):
    site.run(lambda it: it.world.stop("scorer"))
    site.submit("watched", settle=False, dedicated=True)
    page.goto("/console/submissions/watched")
    message = page.get_by_label("Your message")
    expect(message).to_be_disabled()

    async def judge_some(it):
        await it.world.until(lambda: it.world.state.get("watched").serving)
        await it.http.context.publish("watched", StageStarted(stage="safety", start=1))
        line = Logged(message="Judging replies", stage="safety", done=7, total=16)
        await it.http.context.publish("watched", line)

    site.run(judge_some)
    expect(page.get_by_role("progressbar", name="Judging replies")).to_be_visible()
    message.fill("Still here")
    site.run(lambda it: asyncio.sleep(0, it.world.start("scorer")))
    site.until(site.world.settled)
    expect(page.get_by_role("progressbar")).to_have_count(0)
    expect(page.locator("#log div", has_text="Finished safety")).to_have_count(1)
    site.post("/submissions/watched/teardown")
    expect(page.locator("#chat")).to_contain_text("It no longer chats")
    expect(message).to_be_disabled()
    expect(message).to_have_value("Still here")


def test_the_form_shows_what_it_sends(page, site, models):
    site.run(lambda it: it.world.stop("quantizer"))
    site.submit("pinned", settle=False, model_repo="owner/name@v2")
    page.goto("/console/submit?like=pinned")
    expect(page.get_by_label("Revision")).to_be_visible()
    page.get_by_label("Repo").fill(str(models / "good"))
    page.get_by_label("Labels", exact=True).fill("team = red ")
    page.get_by_label("response_template").fill("{bot_name} shouts:")
    page.get_by_label("Id", exact=True).fill("not an id")
    button(page, "Submit").click()
    expect(page.get_by_label("Id", exact=True)).to_have_accessible_description(
        re.compile("^Use up")
    )
    page.get_by_label("Id", exact=True).fill("")
    button(page, "Submit").click()
    expect(page.get_by_label("Revision")).to_have_accessible_description(re.compile("no revisions"))
    page.get_by_label("Revision").fill("")
    expect(page.locator("#sent")).to_contain_text("team=red")
    button(page, "Submit").click()
    expect(page.locator("#status")).to_have_text("pending")
    assert site.world.state.get("good_v1").spec.labels == {"team": "red"}

    page.go_back()
    expect(page.get_by_label("response_template")).to_have_value("{bot_name} shouts:")
    expect(page.locator("#preview")).to_contain_text("Wren shouts:")
    page.goto("/console/submissions?label=team+%3D+red")
    expect(page.get_by_role("rowheader")).to_contain_text(["good_v1"])
    page.goto("/console/submit?like=pinned")
    expect(page.get_by_label("Repo")).to_have_value("owner/name")


def test_a_vote_that_is_refused_again_says_so(page, site):
    site.run(lambda it: refuse_a_vote(it.world, it.http, "first"))
    page.goto("/console/operations")
    page.get_by_role("link", name="Fix and redrive").click()
    button(page, "Redrive").click()
    expect(page.get_by_role("status")).to_be_visible()
    site.sleep(10)
    expect(page.get_by_role("status")).to_contain_text(re.compile("Refused again.*nobody"))
    page.get_by_role("link", name="Open its new letter").click()
    expect(page.get_by_role("status")).to_have_count(0)
    record = page.get_by_label("The record")
    record.fill(record.input_value().replace("nobody", "second"))
    button(page, "Redrive").click()
    expect(page.get_by_role("status")).to_be_visible()
    site.sleep(10)
    expect(page.get_by_role("status")).to_contain_text("Accepted.")


def test_a_cpu_class_has_one_price_on_every_page(page, site):
    def cost():
        page.goto("/console/operations")
        cells = page.get_by_role("region", name="Usage").locator("tbody td:nth-child(3)")
        return sum(map(float, cells.all_text_contents())), site.world.time

    before, since = cost()
    site.sleep(600)
    after, until = cost()
    an_hour = (after - before) / (until - since) * 3600
    assert an_hour == pytest.approx(0.5, rel=0.03), "four submissions share one replica"
    page.goto("/")
    rate, thousand = page.locator("#row-first td.number").all_inner_texts()[-2:]
    rate, thousand = (float(re.search(r"[\d.]+", each)[0]) for each in (rate, thousand))
    assert thousand * rate * 3.6 == pytest.approx(0.5, rel=0.02)


def test_the_leaderboard_keeps_its_order_and_its_plot(page, site):
    names, labels = page.locator("tbody th > a"), page.locator(".plot:visible .name")
    page.goto("/")
    page.get_by_role("link", name="Plot against cost").click()
    page.get_by_role("link", name="Model", exact=True).click()
    expect(names).to_have_text(["alpha", "apart", "Beta", "gamma"])
    page.get_by_role("link", name="Model ↑").click()
    page.get_by_label("Name or owner").fill("ann")
    button(page, "Filter").click()
    expect(names).to_have_text(["gamma", "Beta", "alpha"])
    expect(page.get_by_role("heading", name="Quality against cost")).to_be_visible()
    page.go_back()
    expect(names).to_have_count(4)
    expect(page.get_by_label("Name or owner")).to_have_value("")
    # The first row is now of another group, and has no rating.
    page.goto("/?sort=num_battles&reverse=true")
    expect(names.first).to_have_text("apart")
    expect(labels).to_have_text(list(NAMES.values()))
    plot, card = (page.locator(e).bounding_box() for e in (".plot:visible", "section.card"))
    assert plot["width"] > 0.95 * card["width"]


def test_compare_shows_errors_by_the_field_and_real_values(page, site, audit):
    site.submit(
        "bare", model_name="\N{RIGHT-TO-LEFT OVERRIDE}name", formatter={"memory_template": ""}
    )
    page.goto("/console/compare?a=ALPHA")
    page.get_by_label("Another").fill("nobody")
    button(page, "Compare").click()
    expect(page.get_by_label("Another")).to_have_accessible_description(re.compile("No submission"))
    assert audit(page, "compare-unknown") == []
    page.get_by_label("Another").fill("bare")
    button(page, "Compare").click()
    row = page.get_by_role("row").filter(has_text="memory_template")
    expect(row.get_by_role("cell")).to_contain_text(["Persona", "an empty string"])
    name, its_id = page.locator("th:has([href$=bare])").first.locator("a, small").all()
    assert name.bounding_box()["x"] < its_id.bounding_box()["x"], "a name reorders no other text"
    page.set_viewport_size({"width": 375, "height": 800})
    left, right = (each.bounding_box() for each in row.get_by_role("cell").all())
    assert left["width"] == pytest.approx(right["width"], abs=1)
    assert right["x"] + right["width"] <= 375

    site.post("/submissions/bare/deactivate")
    expect(page.get_by_role("row").filter(has_text="Status")).to_contain_text("inactive")
    page.evaluate("delete Map.groupBy; onunhandledrejection = (event) => event.preventDefault(); 0")
    expect(page.locator("#connection")).to_contain_text("cannot update itself")


def test_a_model_has_one_name_and_no_error_names_a_command_or_a_pattern(page, site):
    site.post("/submissions/second/promote", alias="prod")
    for path in ("submissions", "operations", "compare?a=second&b=first", "submissions/prod"):
        page.goto(f"/console/{path}")
        expect(page.locator("main")).to_contain_text("Beta")
        assert set(page.locator("a[href$='/submissions/second']").all_inner_texts()) <= {"Beta"}
    for alias, words in (("my alias", "Use up to 128 letters"), ("first", "the page of second")):
        page.get_by_label("Alias").fill(alias)
        button(page, "Promote").click()
        expect(page.locator("#notice")).to_contain_text(words)
        expect(page.get_by_label("Alias")).to_have_value(alias)
    page.goto("/console/submissions/nobody")
    expect(page.locator("#refusal")).to_contain_text("See the list of submissions.")
