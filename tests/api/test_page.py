"""The page, in headless Chromium."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.api import serve_api
from tests.support.swarm import TIMEOUT_S, Swarm, wait_until

pytestmark = pytest.mark.system

COMPLETIONS = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium"
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        # Only names under .test resolve, to this machine: the browser can reach nothing else.
        rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=chromium, args=[rules, "--no-proxy-server"]
        )


@pytest.fixture(scope="module")
def api(pack_dir, tmp_path_factory):
    with serve_api(tmp_path_factory.mktemp("api"), "--local", pack_dir, "--ctx", 80) as api:
        yield api


@contextmanager
def visit(browser, api):
    """On leaving, the page must have raised nothing, and asked no other host for anything."""
    urls, errors = [], []
    with browser.new_context() as context:
        context.set_default_timeout(TIMEOUT_S * 1000)
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(api.url)
        yield page
    assert errors == []
    assert [url for url in urls if not url.startswith(f"{api.url}/")] == []


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def steer(page, **parameters):
    """Add parameters to the page's requests. Returns the list of their bodies."""
    bodies = []

    def forward(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | parameters))

    page.route(COMPLETIONS, forward)
    return bodies


def test_a_chat_keeps_its_history_until_it_is_reset(browser, api):
    with visit(browser, api) as page:
        expect(page.locator("#model")).to_have_text("tiny · q8 · 80 tokens of context")
        expect(page.locator("#status")).to_contain_text("this machine alone")
        bodies = steer(page, logit_bias={"64": 100}, max_tokens=3)
        for count, text in enumerate(["one", "two"], start=1):
            send(page, text)
            expect(page.get_by_text("tokens/s")).to_have_count(count)
        expect(page.locator(".answer")).to_have_text(["aaa", "aaa"])
        page.get_by_role("button", name="New chat").click()
        send(page, "three")
        expect(page.get_by_text("tokens/s")).to_have_count(1)
    said = [[message["content"] for message in body["messages"]] for body in bodies]
    assert said == [["one"], ["one", "aaa", "two"], ["three"]]


def test_a_full_context_drops_old_turns_and_an_error_keeps_the_message(browser, api):
    with visit(browser, api) as page:
        steer(page, logit_bias={"64": 100}, max_tokens=3)
        send(page, "x" * 50)
        expect(page.get_by_text("tokens/s")).to_have_count(1)
        send(page, "y" * 30)
        expect(page.get_by_text("2 old messages")).to_be_visible()
        send(page, "z" * 90)
        expect(page.locator(".error")).to_contain_text("the context holds 80")
        expect(page.get_by_label("Message")).to_have_value("z" * 90)


def test_a_reply_that_failed_midway_is_not_sent_back_to_the_model(browser, api):
    chunks = [{"choices": [{"delta": {"content": "forged"}}]}, {"error": {"message": "peer lied"}}]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    with visit(browser, api) as page:
        bodies = steer(page, max_tokens=3)
        page.route(COMPLETIONS, lambda route: route.fulfill(body=body), times=1)
        send(page, "one")
        expect(page.locator(".error")).to_have_text("peer lied")
        expect(page.get_by_label("Message")).to_have_value("one")
        page.keyboard.press("Enter")
        expect(page.get_by_text("tokens/s")).to_have_count(1)
    assert bodies[0]["messages"] == [{"role": "user", "content": "one"}]


def test_markdown_is_shown_and_html_stays_text(browser, api):
    hostile = "<img src=//a.test/x onerror=alert(1)> ![i](http://a.test/y) <script>x()</script>"
    answer = f"# Title\n**b** `c` {hostile}\n\n- one\n- two\n\n"
    answer += "|a|b|\n|-|-|\n|1|2|\n```py\n<i>\n```\rz\u2028"
    deltas = [{"reasoning_content": hostile}, *({"content": letter} for letter in answer)]
    body = "".join(f"data: {json.dumps({'choices': [{'delta': d}]})}\n\n" for d in deltas)
    with visit(browser, api) as page:
        page.route(COMPLETIONS, lambda route: route.fulfill(body=body))
        send(page, hostile)
        expect(page.locator(".answer")).to_contain_text(re.compile(r"z\s*$"))
        shown = {"h3": ["Title"], "strong": ["b"], "li": ["one", "two"], "td": ["1", "2"]}
        for tag, texts in (shown | {"pre": ["<i>"], "p:has(code)": [f"b c {hostile}"]}).items():
            expect(page.locator(f".answer {tag}")).to_have_text(texts)
        expect(page.locator(".user, .reasoning")).to_have_text([hostile, hostile])
        assert page.locator("#log :is(img, script, i, a)").count() == 0


def test_the_swarm_is_shown_live_and_stop_ends_a_reply(browser, pack_dir, tmp_path):
    with Swarm(tmp_path) as swarm:
        origin = swarm.serve("--model", pack_dir, "--no-exec")
        slowly = {"LUMABRI_SPECULATE": 0}  # or the reply could end before the click
        with (
            serve_api(tmp_path / "api", "--tracker", origin.address, env=slowly) as api,
            visit(browser, api) as page,
        ):
            expect(page.locator("#map .gap")).to_have_count(4)
            donor = swarm.serve("--join", origin.address, "--hold", 64)
            expect(page.locator("#map .single")).to_have_count(4)
            expect(page.locator("#peers td:first-child")).to_have_text(["1", "2"])
            shown = page.locator("aside").inner_text() + json.dumps(api.state())
            assert donor.key.hex()[:8] not in shown
            assert "127.0.0.1" not in shown

            steer(page, logit_bias={"64": 100})
            send(page, "Hello")
            expect(page.locator(".answer")).to_contain_text("aaa")
            page.get_by_role("button", name="Stop").click()
            expect(page.get_by_text("Stopped", exact=True)).to_be_visible()
            wait_until(lambda: api.state()["requests"] == 0)

            donor.stop()
            expect(page.locator("#map .gap")).to_have_count(4)


@pytest.mark.parametrize(("percent", "fate"), [(0, "taken on trust"), (100, "checked")])
def test_a_reply_says_whether_it_was_checked(browser, pack_dir, tmp_path, percent, fate):
    with Swarm(tmp_path) as swarm:
        flags = "--tracker", swarm.serve("--model", pack_dir).address, "--spans", "always"
        with (
            serve_api(tmp_path / "api", *flags, env={"LUMABRI_VERIFY": percent}) as api,
            visit(browser, api) as page,
        ):
            steer(page, logit_bias={"64": 100}, max_tokens=3)
            send(page, "Hello")
            expect(page.get_by_text("tokens/s")).to_contain_text(
                re.compile(rf"/s · \d+ rows {fate}")
            )
            expect(page.get_by_text("Layers 0\u20133 on peer 1")).to_be_visible()
            expect(page.locator(f"dt:text-is('Rows {fate}') + dd")).not_to_have_text("0")


def test_the_page_asks_for_the_key(browser, pack_dir, tmp_path):
    with serve_api(tmp_path, "--local", pack_dir, key="sesame") as api, visit(browser, api) as page:
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_contain_text("tiny")
        expect(page.get_by_label("Message")).to_be_visible()
        page.reload()
        expect(page.locator("#model")).to_contain_text("tiny")


def test_another_origin_cannot_use_the_api(browser, api):
    with browser.new_context() as context:
        page = context.new_page()
        # A name that leads to this machine, as after DNS rebinding.
        assert page.goto(api.url.replace("127.0.0.1", "evil.test") + "/swarm").status == 403
        post = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "a"}'})"""
        with page.expect_response("**/v1/completions") as answered:
            page.evaluate(post, f"{api.url}/v1/completions")
        assert answered.value.status == 403


def test_a_message_goes_to_the_model_that_is_chosen(browser, pack_dir, tmp_path):
    flags = "--local", pack_dir, "--local", f"second={pack_dir}", "--ctx", 80
    with serve_api(tmp_path, *flags) as api, visit(browser, api) as page:
        page.get_by_label("Model").select_option("second")
        send(page, "Hello")
        wait_until(lambda: "model=second" in api.log.read_text())
        expect(page.locator("#model")).to_have_text("q8 · 80 tokens of context")
