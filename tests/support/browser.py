"""The page in headless Chromium, and replies that a test writes piece by piece."""

import json
import queue
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect, sync_playwright

from tests.support.swarm import TIMEOUT_S

COMPLETIONS = "**/v1/chat/completions"
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
SUMMARY = {"decode_tok_s": 9, "rows_checked": 0, "rows_unchecked": 0, "dropped": 0, "seed": 1}


@contextmanager
def launch():
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium"
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        # Only names under .test resolve, to this machine: the browser can reach nothing else.
        rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=chromium, args=[rules, "--no-proxy-server"]
        )


@contextmanager
def visit(browser, url, **options):
    """On leaving, the page must have raised nothing, broken no policy, and asked no other host."""
    urls, errors, messages = [], [], []
    with browser.new_context(**options) as context:
        context.set_default_timeout(TIMEOUT_S * 1000)
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda message: messages.append(message.text))
        page = context.new_page()
        page.goto(url)
        expect(page.locator("#health")).not_to_have_text("Connecting")
        yield page
    assert errors == []
    assert [text for text in messages if "Content Security Policy" in text] == []
    assert [each for each in urls if not each.startswith((f"{url}/", *Script.urls))] == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def message_box(page):
    return page.get_by_label("Message", exact=True)


def send(page, text):
    message_box(page).fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    """Send a message, and wait for the end of its reply."""
    replies = page.locator(".reply > footer")
    before = replies.count()
    send(page, text)
    expect(replies).to_have_count(before + 1)


def steer(page, **parameters):
    """Add parameters to the page's requests, and return the list of their bodies.

    By default the model says "aaa".
    """
    bodies, parameters = [], parameters or {"logit_bias": {"64": 100}, "max_tokens": 3}

    def forward(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | parameters))

    page.route(COMPLETIONS, forward)
    return bodies


def said(body):
    return [message["content"] for message in body["messages"]]


def event(finish_reason=None, **delta):
    chunk = {"choices": [{"delta": delta, "finish_reason": finish_reason}]}
    return chunk | ({"lumabri": SUMMARY} if finish_reason else {})


def frames(*events):
    return "".join(f"data: {json.dumps(each)}\n\n" for each in events)


def answer_with(page, *events, status=200):
    """The next request gets these events, and then the end of the stream."""
    body = frames(*events)
    page.route(COMPLETIONS, lambda route: route.fulfill(status=status, body=body), times=1)


class Script:
    """The page's next request goes to a server that streams whatever `write` is given."""

    urls = ()

    def __init__(self, page):
        self._page, self._frames = page, queue.SimpleQueue()
        coming = self._frames

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                with suppress(OSError):
                    for frame in iter(coming.get, None):
                        self.wfile.write(frame.encode())

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)

    def __enter__(self):
        threading.Thread(target=self._server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}/"
        Script.urls = (url,)
        self._page.route(COMPLETIONS, lambda route: route.continue_(url=url), times=1)
        return self

    def write(self, *events):
        self._frames.put(frames(*events))

    def __exit__(self, *_):
        self._frames.put(None)
        self._server.server_close()
