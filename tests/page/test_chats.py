"""Chats on the page: what is kept, and that the screen shows what the model is sent."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    COMPLETIONS,
    PHONE,
    Script,
    answer_with,
    ask,
    button,
    event,
    message_box,
    said,
    send,
    steer,
    visit,
)

pytestmark = pytest.mark.system

FORMAT_1 = {
    "format": 1, "changed_at": 1, "model": "tiny", "system": "", "sampling": {}, "draft": "and",
    "turns": [{
        "prompt": "old", "answer": "kept", "reasoning": "", "model": "tiny", "ending": "stop",
        "notices": [], "summary": None,
    }],
}  # fmt: skip


def shown(page):
    return page.locator(".user, .answer")


def titles(page):
    return page.locator("#chat-list li > :first-child")


def test_a_chat_outlives_reload_new_chat_and_back_until_it_is_deleted(page):
    bodies = steer(page)
    ask(page, "one")
    message_box(page).fill("unsent")
    page.reload()
    expect(shown(page)).to_have_text(["one", "aaa"])
    expect(message_box(page)).to_have_value("unsent")

    page.get_by_role("link", name="New chat").click()
    expect(shown(page)).to_have_count(0)
    ask(page, "other")
    expect(titles(page)).to_have_text(["other", "one"])
    page.go_back()
    expect(shown(page)).to_have_text(["one", "aaa"])
    ask(page, "two")
    assert list(map(said, bodies)) == [["one"], ["other"], ["one", "aaa", "two"]]

    tab = page.context.new_page()
    tab.goto(page.url)
    expect(shown(tab)).to_have_count(4)
    page.once("dialog", lambda dialog: dialog.dismiss())
    button(page, "Delete other").click()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete one").click()
    for each in (page, tab):
        expect(titles(each)).to_have_text(["other"])
        expect(shown(each)).to_have_count(0)
    assert page.evaluate("localStorage.length") == 1


def test_format_1_opens_and_what_cannot_be_read_is_left_alone(page):
    stored = {"old": json.dumps(FORMAT_1), "new": json.dumps(FORMAT_1 | {"format": 2}), "bad": "{"}
    for name, text in stored.items():
        page.evaluate("([k, v]) => localStorage.setItem(k, v)", [f"lumabri.chat.{name}", text])
    page.reload()
    expect(titles(page)).to_have_text(["old", "Unreadable chat", "Unreadable chat"])
    page.get_by_role("link", name="old").click()
    expect(shown(page)).to_have_text(["old", "kept"])
    expect(message_box(page)).to_have_value("and")
    assert page.evaluate("localStorage['lumabri.chat.new']") == stored["new"]


def test_a_full_storage_is_told_and_the_chat_goes_on(page):
    page.evaluate("""() => {
        for (let size = 1 << 22; size; size >>= 1)
            try { localStorage.filler = (localStorage.filler ?? "") + "x".repeat(size) } catch {}
    }""")
    steer(page)
    ask(page, "one")
    expect(page.get_by_role("alert")).to_contain_text("not saved")


def test_a_reply_goes_on_behind_another_chat_and_a_reload_keeps_its_beginning(page):
    with Script(page) as script:
        send(page, "one")
        script.write(event(content="first"))
        expect(shown(page)).to_have_text(["one", "first"])
        page.get_by_role("link", name="New chat").click()
        script.write(event(content=" second"))
        page.get_by_role("link", name="one").click()
        expect(shown(page)).to_have_text(["one", "first second"])
        page.reload()
        expect(shown(page)).to_have_text(["one", "first second"])
        expect(page.locator(".reply > footer")).to_contain_text(re.compile("Stopped|Incomplete"))


def test_a_double_click_sends_once_and_stop_before_a_token_takes_the_message_back(page):
    bodies = steer(page)
    with Script(page) as script:
        message_box(page).fill("one")
        button(page, "Send").dblclick()
        script.write(event("stop", content="whole"))
        expect(button(page, "Retry")).to_be_visible()
        expect(shown(page)).to_have_text(["one", "whole"])
    with Script(page) as script:
        send(page, "two")
        script.write(event() | {"prompt_progress": {"processed": 512, "total": 2000}})
        expect(page.locator(".progress")).to_have_text("Reading the prompt: 512 of 2,000 tokens")
        message_box(page).fill("more")
        button(page, "Stop").click()
        expect(shown(page)).to_have_text(["one", "whole"])
        expect(message_box(page)).to_have_value("two\n\nmore")
    ask(page, "three")
    assert said(bodies[-1]) == shown(page).all_inner_texts()[:-1] == ["one", "whole", "three"]


def test_retry_replaces_the_last_reply_unless_it_fails(page):
    bodies = steer(page)
    answer_with(page, event("stop", content="poor"))
    ask(page, "one")
    page.route(COMPLETIONS, lambda route: route.abort(), times=1)
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(shown(page)).to_have_text(["one", "poor"])
    button(page, "Try again").click()
    expect(shown(page)).to_have_text(["one", "aaa"])
    assert list(map(said, bodies)) == [["one"]]


def test_the_model_the_system_message_and_sampling_reach_the_server_and_are_kept(page, api):
    bodies = steer(page, logit_bias={"64": 100})
    expect(page.locator("#model-facts")).to_have_text("q8 · 80 tokens of context")
    page.get_by_label("Model", exact=True).select_option("second")
    button(page, "Settings").click()
    settings = {"System message": "Be brief", "Temperature": "0", "Max tokens": "2", "Seed": "7"}
    for label, text in settings.items():
        page.get_by_label(label).fill(text)
    button(page, "Save").click()
    page.reload()
    ask(page, "Hi")
    expect(shown(page)).to_have_text(["Hi", "aa"])
    expect(page.locator(".reply small")).to_have_attribute("title", "Seed 7")
    expect(page.locator(".reply .badge")).to_have_text("Computed here")
    assert (bodies[0]["model"], bodies[0]["temperature"]) == ("second", 0)
    assert bodies[0]["messages"][0] == {"role": "system", "content": "Be brief"}
    assert "top_p" not in bodies[0]


def test_a_full_context_says_what_the_model_did_not_see(page):
    steer(page)
    ask(page, "x" * 50)
    ask(page, "y" * 30)
    expect(page.locator("#log .notice")).to_contain_text("did not see the oldest 2 messages")


def test_on_a_phone_the_chats_and_the_swarm_are_drawers(browser, api):
    with visit(browser, api.url, **PHONE) as page:
        steer(page)
        ask(page, "one")
        expect(titles(page)).to_be_hidden()
        button(page, "Chats").tap()
        page.get_by_role("link", name="New chat").tap()
        expect(titles(page)).to_be_hidden()
        expect(shown(page)).to_have_count(0)
        page.get_by_role("button", name="Swarm").tap()
        expect(page.locator("#summary")).to_be_in_viewport()
