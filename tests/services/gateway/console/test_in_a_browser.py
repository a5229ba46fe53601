"""The console's main jobs in Chromium, on real services and engines."""

import csv
import io

import httpx
from playwright.sync_api import expect

from tests.support.console import MARKUP, NAME, publish, say
from tests.support.installation import eventually
from tests.support.virtual import bearer
from tiltyard_schemas import Topic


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


def test_every_page_is_accessible_at_both_widths_in_light_and_dark(page, site, audit):
    client = site.client
    site.deploy("rival")
    client.submit({"model_repo": str(site.models / "missing")}, "broken")
    for winner in ("a", "b", "tie", "a"):
        client.vote(client.battle("Hello").battle_id, winner, simulated=True)
    for name in ("odd", "rival"):
        client.promote(name, "production")
    client.create_experiment("trial", ["odd", "rival"])
    publish(site, Topic.CONTROL, "Nonsense", "odd")
    eventually(lambda: client.status("rival").num_battles == 4 and client.status("broken").failure)

    def battle():
        page.get_by_label("Your message").fill("Hello")
        page.keyboard.press("Enter")
        page.get_by_text("Which reply is better?").wait_for()

    def refused_form():
        page.get_by_label("best_of").fill("0")
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_label("best_of")).to_have_accessible_description(
            "Input should be greater than or equal to 1"
        )

    def dead_letter():
        page.get_by_role("link", name="Fix and redrive").click()
        page.get_by_label("The record").wait_for()

    pages = {
        "leaderboard": ("/", None),
        "submissions": ("/console/submissions", None),
        "submit": ("/console/submit", refused_form),
        "submission": ("/console/submissions/odd", None),
        "failed": ("/console/submissions/broken", None),
        "teardown": ("/console/submissions/odd/teardown", None),
        "compare": ("/console/compare?a=odd&b=rival", None),
        "arena": ("/console/arena", battle),
        "operations": ("/console/operations", None),
        "dead-letter": ("/console/operations", dead_letter),
        "error": ("/console/submissions/nobody", None),
        "sign-in": ("/console/sign-in", None),
    }
    found = []
    for name, (path, then) in pages.items():
        page.goto(path)
        if then:
            then()
        found += audit(page, name)
    assert found == []
