"""The page beside a real swarm."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.api import serve_api
from tests.support.browser import SUMMARY, answer_with, ask, event, steer, visit
from tests.support.swarm import wait_until

pytestmark = pytest.mark.system


def test_the_swarm_is_shown_as_it_grows_loses_a_peer_and_dies(browser, swarm, pack_dir, tmp_path):
    private = {"LUMABRI_TOKEN": "ours"}
    origin = swarm.serve("--model", pack_dir, "--no-exec", env=private)
    flags = "--tracker", origin.invitation, "--experts", "remote", "--spans", "never"
    slowly = {"LUMABRI_SPECULATE": 0}
    with serve_api(tmp_path / "api", *flags, env=slowly) as api, visit(browser, api.url) as page:
        expect(page.locator("#map .gap")).to_have_count(4)
        expect(page.locator("#health")).not_to_have_text("Healthy")

        name = "<b>kitchen</b>"
        joining = "--join", origin.invitation, "--hold", 64
        donor = swarm.serve(*joining, env={"LUMABRI_MACHINE_NAME": name})
        expect(page.locator("#map .ram")).to_have_count(4)
        expect(page.locator("#health")).to_have_text("Healthy")
        expect(page.locator("#peers b")).to_have_text(["Tracker", "Peer 1", name])
        shown = page.locator("aside").inner_text() + json.dumps(api.state())
        assert donor.key.hex()[:8] not in shown
        assert "127.0.0.1" not in shown

        steer(page)
        ask(page, "Hello")
        expect(page.locator(".reply .badge")).to_have_text("Checked")
        kitchen = page.locator("#peers li").last
        expect(kitchen).to_contain_text(re.compile(r"[\d.]+ MB in RAM · [\d.]+ MB on disk"))
        expect(kitchen).to_contain_text(re.compile(r"[\d.]+ ms a call"))

        wait_until(lambda: api.state()["requests"] == 0)
        for server in (donor, origin):
            server.kill()
        expect(page.locator("#health")).to_have_text(re.compile("Down|Offline"))
        expect(page.locator("#peers li").first).to_contain_text("Trackerdown")
        expect(kitchen.locator(".badge")).to_have_text("down")
        expect(page.locator("#map .gap")).to_have_count(4)
        expect(page.locator("#problems p").first).to_be_visible()


@pytest.mark.parametrize(
    ("checked", "unchecked", "label"),
    [(9, 0, "Checked"), (1, 8, "Sampled, the rest on trust"), (0, 9, "Taken on trust")],
)
def test_a_reply_keeps_its_notices_and_whether_it_was_checked(page, checked, unchecked, label):
    summary = SUMMARY | {"rows_checked": checked, "rows_unchecked": unchecked}
    notice = event(content="a") | {"notices": ["a peer stopped answering"]}
    answer_with(page, notice, event("stop") | {"lumabri": summary})
    ask(page, "Hello")
    page.reload()
    expect(page.locator(".reply .badge")).to_have_text(label)
    expect(page.locator(".reply .notice")).to_have_text("A peer stopped answering.")
