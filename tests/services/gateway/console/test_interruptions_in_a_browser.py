"""Pages meet many tabs, reloads, a lost gateway and a lost sign-in, on real services."""

import pytest
from playwright.sync_api import expect

from tests.support.console import publish, say
from tests.support.virtual import TOKENS
from tiltyard_schemas import Topic

ODD = "/console/submissions/odd"


@pytest.fixture(scope="module")
def site_settings():
    return {"profile_batches": "1"}


def sign_in(page):
    page.get_by_label("Your token").fill(TOKENS["op"]["token"])
    page.keyboard.press("Enter")


def tab(page, path):
    (opened := page.context.new_page()).goto(path)
    return opened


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
    page.get_by_role("cell", name="chat").click()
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
    page.route("**/chat", lambda _: None, times=1)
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
