"""What goes wrong is in view, with a remedy, and no message is lost."""

import signal

import pytest
from playwright.sync_api import expect

from tests.support.api import serve_api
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


def expect_error(page, text):
    error = page.get_by_role("alert").locator(".error")
    expect(error).to_contain_text(text)
    expect(error).to_be_in_viewport(ratio=1)


def test_a_long_message_that_is_refused_comes_back_with_the_cause_in_view(browser, api):
    long = "line\n" * 200 + "end"
    with visit(browser, api.url, **PHONE) as page:
        send(page, long)
        expect_error(page, "the context holds 80")
        expect(message_box(page)).to_have_value(long)
        expect(page.locator(".user")).to_have_count(0)


def test_a_proxys_error_is_explained(page):
    bodies = steer(page)
    page.route(COMPLETIONS, lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"), times=1)
    send(page, "one")
    expect_error(page, "A proxy answered with status 502. Check that lumabri api is running")
    button(page, "Try again").click()
    expect(page.locator(".answer")).to_have_text("aaa")
    expect(page.get_by_role("alert")).to_be_empty()
    assert list(map(said, bodies)) == [["one"]]


def test_a_stream_that_just_ends_is_not_taken_as_complete(page):
    answer_with(page, event(content="half"))
    ask(page, "one")
    expect_error(page, "broke off")
    page.reload()
    expect(page.locator(".reply > footer")).to_contain_text("Incomplete")


def test_a_reply_that_failed_its_check_is_neither_shown_nor_sent_back(page):
    bodies = steer(page)
    failure = {"error": {"message": "a peer lied; ask again", "code": "audit_failed"}}
    answer_with(page, event(content="forged"), failure)
    send(page, "one")
    expect_error(page, "A peer lied; ask again.")
    expect(page.locator(".answer")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_have_text("aaa")
    assert list(map(said, bodies)) == [["one"]]


def test_a_stream_that_goes_silent_is_given_up(page):
    page.clock.install()
    with Script(page) as script:
        send(page, "one")
        script.write(event(content="half"))
        expect(page.locator(".answer")).to_have_text("half")
        page.clock.fast_forward(31_000)
        expect_error(page, "went silent")


def test_a_frozen_server_does_not_look_healthy(page, api):
    expect(page.locator("#health")).to_have_text("No swarm")
    api.process.send_signal(signal.SIGSTOP)
    try:
        expect_error(page, "The server does not answer. Check that lumabri api is running")
        expect(page.locator("#health")).to_have_text("Unknown")
    finally:
        api.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_be_empty()


def test_a_wrong_key_is_told_and_any_right_one_works_over_plain_http(browser, pack_dir, tmp_path):
    key = "s\u2013äme"
    (keys := tmp_path / "keys").write_text("plain")
    env = {"LUMABRI_API_KEY": key, "LUMABRI_API_KEY_FILE": keys}
    with (
        serve_api(tmp_path, "--local", pack_dir, key="plain", env=env) as api,
        visit(browser, api.url.replace("127.0.0.1", "home.test")) as page,
    ):
        expect(page.get_by_role("alert")).to_have_text("This server needs its API key.")
        page.get_by_label("API key").press_sequentially("wrong\u2013ä\n")
        expect_error(page, "does not know that key")
        page.get_by_label("API key").press_sequentially(f" {key}\n")
        expect(message_box(page)).to_be_focused()
        page.reload()
        steer(page)
        ask(page, "one")

        assert not page.evaluate("isSecureContext")
        button(page, "Copy").click()
        message_box(page).press("Control+V")
        expect(message_box(page)).to_have_value("aaa")


def test_another_origin_cannot_use_the_api(browser, api):
    with browser.new_context() as context:
        page = context.new_page()
        # A name that leads to this machine, as after DNS rebinding.
        assert page.goto(api.url.replace("127.0.0.1", "evil.test") + "/swarm").status == 403
        post = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "a"}'})"""
        with page.expect_response("**/v1/completions") as answered:
            page.evaluate(post, f"{api.url}/v1/completions")
        assert answered.value.status == 403


def test_a_failed_message_that_is_erased_cannot_be_tried_in_place_of_the_last(page):
    steer(page)
    ask(page, "one")
    page.route(COMPLETIONS, lambda route: route.fulfill(status=502), times=1)
    send(page, "two")
    expect(button(page, "Try again")).to_be_visible()
    message_box(page).clear()
    expect(button(page, "Try again")).to_have_count(0)


def test_a_browser_that_allows_no_storage_can_still_chat(page):
    page.add_init_script(
        """for (const name of ["localStorage", "sessionStorage"]) {
          Object.defineProperty(window, name, { get() { throw new DOMException("denied"); } });
        }"""
    )
    page.reload()
    steer(page)
    ask(page, "one")
    expect(page.locator(".answer")).to_have_text("aaa")
    expect_error(page, "This chat is not saved")
