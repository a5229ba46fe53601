"""The console's main jobs, and what interrupts them, in Chromium on real services and engines."""

import csv
import io

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.console import MARKUP, NAME, publish, say
from tests.support.installation import installation
from tests.support.virtual import TOKENS, bearer
from tiltyard import Client
from tiltyard_schemas import Topic

ODD = "/console/submissions/odd"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = {"tokens": TOKENS, "profile_batches": "1"}
    with installation(tmp_path_factory.mktemp("console"), **settings) as started:
        started.client = Client(started.url, TOKENS["op"]["token"])
        started.client.submit(started.tiny() | {"model_name": NAME}, "odd")
        started.wait("odd")
        yield started


@pytest.fixture
def page(browser, site):
    context = browser.new_context(base_url=site.url)
    opened = context.new_page()
    opened.errors = []
    opened.on("console", lambda line: line.type == "error" and opened.errors.append(line.text))
    opened.on("pageerror", lambda error: opened.errors.append(str(error)))
    opened.on(
        "request", lambda sent: sent.url.startswith(site.url) or opened.errors.append(sent.url)
    )
    opened.goto("/")
    sign_in(opened)
    expect(opened.get_by_role("heading", level=1)).to_have_text("Leaderboard")
    yield opened
    context.close()


def sign_in(page):
    page.get_by_label("Your token").fill(TOKENS["op"]["token"])
    page.keyboard.press("Enter")


def tab(page, path):
    (opened := page.context.new_page()).goto(path)
    return opened


def test_a_model_is_submitted_watched_talked_to_voted_on_and_torn_down(page, site):
    page.get_by_role("link", name="Submit", exact=True).click()
    page.get_by_label("Repo").fill(site.tiny("second", seed=1)["model_repo"])
    page.get_by_label("Name", exact=True).fill("Second")
    page.get_by_label("max_input_tokens").fill("64")
    page.get_by_label("max_output_tokens").fill("8")
    page.get_by_label("response_template").fill("{bot_name} says:\\n")
    expect(page.locator("#preview")).to_contain_text("User: Who rides first?\nWren says:")
    site.stop("quantizer")
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("#status")).to_have_text("pending")
    page.evaluate("window.sameLoad = true")
    site.start("quantizer")
    expect(page.locator("#status")).to_have_text("deployed")
    expect(page.locator("#log")).to_contain_text("Finished check")
    page.get_by_label("Your message").fill("Hello")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#chat li.bot")).to_have_count(1)
    assert page.evaluate("window.sameLoad")

    board = page.context.new_page()
    board.goto("/")
    row = board.get_by_role("row").filter(has_text="second_v1")
    expect(row).to_contain_text("no votes yet")
    page.goto("/console/arena")
    for vote in ("B is better", "A tie"):
        page.get_by_label("Your message").fill("Hello")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Which reply is better?")).to_be_visible()
        assert "second_v1" not in page.content()
        replies = page.locator(".reply p").all_text_contents()
        page.get_by_role("button", name=vote).click()
        expect(page.locator("#revealed")).to_contain_text("second_v1")
        chosen = replies["You chose B" in page.locator("#revealed").text_content()]
        assert page.locator("li.bot").last.text_content() == f"Bot: {chosen}"
    board.bring_to_front()
    expect(row.get_by_role("cell").nth(3)).to_have_text("2")

    page.bring_to_front()
    page.goto("/console/submissions/second_v1")
    page.get_by_role("link", name="Resubmit").click()
    expect(page.get_by_label("response_template")).to_have_value("{bot_name} says:\\n")
    page.goto("/console/submissions/second_v1")
    page.get_by_role("link", name="Tear down").click()
    assert site.client.status("second_v1").status == "deployed"
    page.get_by_role("button", name="Tear it down").click()
    expect(page.locator("#status")).to_have_text("torndown")
    assert page.errors == []


def test_markup_stays_text_in_names_replies_logs_and_the_csv(page, site):
    expect(page.get_by_role("link", name=NAME)).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    rows = csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig")))
    assert f"'{NAME}" in [row["display_name"] for row in rows]

    page.goto("/console/submissions/odd")
    publish(site, Topic.PROGRESS, "Logged", "odd", message=f"streamed {MARKUP}")
    expect(page.locator("#log")).to_contain_text(f"streamed {MARKUP}")
    page.reload()
    expect(page.locator("#log")).to_contain_text(f"streamed {MARKUP}")
    expect(page.get_by_role("heading", level=1)).to_contain_text(NAME)
    # A random model cannot be made to write markup, so an earlier reply of it is put in the form.
    earlier = f'{{"chat_history": [{{"sender": "Bot", "message": "{MARKUP}"}}]}}'
    page.locator("[name=conversation]").evaluate("(field, text) => field.value = text", earlier)
    say(page, MARKUP)
    expect(page.locator("#chat li")).to_contain_text([f"Bot: {MARKUP}", f"User: {MARKUP}", "Bot:"])
    page.reload()
    expect(page.locator("#chat li").first).to_have_text(f"Bot: {MARKUP}")
    assert page.locator("main img").count() == 0
    assert page.errors == []


def test_the_cookie_is_closed_to_scripts_and_to_other_sites(page, site):
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
    # Another port of the same host is the same site to a cookie, so only Origin tells them apart.
    page.goto(f"http://127.0.0.1:{site.ports['reaper']}/healthz")
    page.set_content(f'<form method="post" action="{site.url}/console/operations/pause"><button>Go')
    page.get_by_role("button", name="Go").click()
    expect(page.locator("body")).to_contain_text("Another site's page")
    assert not site.client.overview().paused
    with httpx.Client(base_url=site.url, trust_env=False, headers=bearer("vi")) as voter:
        assert "default-src 'none'" in voter.get("/").headers["Content-Security-Policy"]
        assert voter.get("/console/operations").status_code == 403


def test_many_tabs_leave_the_browser_its_connections(page, site):
    tabs = [tab(page, ODD) for _ in range(7)]
    publish(site, Topic.PROGRESS, "Logged", "odd", message="for every tab")
    for each in tabs:
        expect(each.locator("#log div", has_text="for every tab")).to_have_count(1)
    page.goto(ODD)
    say(page, "Hello")
    expect(page.locator("#chat li.bot")).to_have_count(1)


def test_a_table_in_use_goes_on_updating_and_a_lost_gateway_is_shown(page, site):
    page.goto("/console/submissions")
    arena = tab(page, "/console/arena")
    link = page.locator("tbody a[href$=odd]")
    page.get_by_role("cell", name="chat").first.click()
    link.focus()
    site.client.submit({"model_repo": str(site.models / "missing")}, "broken")
    expect(page.get_by_role("row").filter(has_text="broken")).to_contain_text("failed")
    expect(link).to_be_focused()

    site.kill("gateway")
    try:
        expect(page.locator("#connection")).to_contain_text("does not answer. This page was last")
        say(arena, "Anyone?")
        expect(arena.locator("#connection")).to_contain_text("does not answer")
    finally:
        site.start("gateway")
    site.client.teardown("broken")
    expect(page.get_by_role("row").filter(has_text="broken")).to_contain_text("torndown")
    for each in (page, arena):
        expect(each.locator("#connection")).to_be_hidden()


def test_a_conversation_outlasts_a_reload_back_an_action_and_the_network(page, site):
    turns, message = page.locator("#chat li:not(.sending)"), page.get_by_label("Your message")
    page.goto(ODD)
    say(page, "First")
    expect(turns).to_have_count(2)
    message.fill("Half typed")

    def press(name, then):
        page.get_by_role("button", name=name).click()
        expect(page.locator("#status")).to_have_text(then)

    for interrupt in (
        page.reload,
        lambda: (page.goto("/"), page.go_back()),
        lambda: press("Protect", "protected"),
        lambda: press("Release operator", "deployed"),
    ):
        interrupt()
        expect(turns).to_have_count(2)
        expect(message).to_have_value("Half typed")

    page.context.set_offline(True)
    message.press("Enter")
    expect(page.locator("#notice")).to_contain_text("you can send that again")
    page.context.set_offline(False)
    page.route("**/chat", lambda _: None, times=2)
    message.press("Enter")
    page.get_by_role("button", name="Stop waiting").click()
    expect(message).to_have_value("Half typed")
    message.press("Enter")
    expect(page.locator("li.sending")).to_have_text("Half typed")
    page.reload()
    expect(message).to_have_value("Half typed")
    message.press("Enter")
    expect(turns).to_contain_text(["First", "Bot:", "Half typed", "Bot:"])
    page.get_by_role("link", name="Start a new conversation").click()
    expect(turns).to_have_count(0)


def test_a_battle_outlasts_a_reload_and_a_sign_in(page, site):
    site.client.submit(site.tiny(), "twin")
    site.wait("twin")
    page.goto("/console/arena")
    say(page, "Hello")
    expect(page.locator(".reply")).to_have_count(2)
    replies = page.locator(".reply").all_text_contents()
    page.reload()
    expect(page.locator("#ballot")).to_be_visible()
    page.context.clear_cookies()
    page.get_by_role("button", name="A is better").click()
    sign_in(page)
    expect(page.locator("#ballot")).to_be_visible()
    assert page.locator(".reply").all_text_contents() == replies
    page.get_by_role("button", name="A is better").click()
    expect(page.locator("#revealed")).to_contain_text("You chose A")
    site.client.teardown("twin")


def test_signing_out_in_one_tab_closes_the_log_in_another(page, site):
    other = tab(page, ODD)
    other.get_by_label("Alias").fill("typed")
    page.get_by_role("button", name="Sign out op").click()
    expect(other.get_by_role("heading", level=1)).to_have_text("Sign in")
    publish(site, Topic.PROGRESS, "Logged", "odd", message="a private line")
    assert "Finished check" not in other.content()
    sign_in(page)
    expect(other.locator("#log")).to_contain_text("a private line")
    expect(other.get_by_label("Alias")).to_have_value("typed")


def test_signing_in_keeps_a_filled_form_and_a_links_query(page, site):
    page.goto("/console/submit?like=odd")
    page.get_by_label("Name", exact=True).fill("Kept")
    page.get_by_label("Drop whole turns").check()
    expect(page.locator("#sent")).to_contain_text("truncate_by_message")
    page.context.clear_cookies()
    page.get_by_role("button", name="Submit").click()
    sign_in(page)
    expect(page.get_by_label("Name", exact=True)).to_have_value("Kept")
    expect(page.get_by_label("Drop whole turns")).to_be_checked()
    page.get_by_role("button", name="Discard it").click()
    expect(page.get_by_label("Drop whole turns")).not_to_be_checked()

    for path in ("/console/compare?a=odd&b=odd", "/?search=a%26b+%C3%A9&sort=display_name"):
        page.context.clear_cookies()
        page.goto(path)
        sign_in(page)
        expect(page).to_have_url(path)
