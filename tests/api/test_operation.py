"""What the operator of a server needs: health, metrics, a log, web origins and long prompts."""

import hashlib
import http.client
import json
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lumabri.errors import BadInput
from lumabri.settings import Settings
from tests.support.api import serve_api
from tests.support.swarm import wait_until

KEY, SITE = {"Authorization": "Bearer sesame"}, "https://chat.example.org"


@pytest.fixture(scope="module")
def api(pack_dir, tmp_path_factory):
    env = {"LUMABRI_API_ORIGINS": "HTTPS://Chat.Example.org:443/, app://obsidian.md"}
    with serve_api(
        tmp_path_factory.mktemp("api"), "--local", pack_dir, key="sesame", env=env
    ) as api:
        yield api


def call(api, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(*api.address)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def metric(api, name, **labels):
    families = text_string_to_metric_families(call(api, "GET", "/metrics", **KEY)[2])
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_health_needs_no_key_and_metrics_do(api):
    assert api.request("/health") == (200, {"status": "ok"})
    assert api.request("/metrics")[0] == 401


def test_metrics_count_requests_and_tokens(api):
    def read():
        route = {"route": "/v1/chat/completions", "status": "200"}
        tokens = (metric(api, "lumabri_api_tokens_total", kind=k) for k in ("prompt", "completion"))
        return metric(api, "lumabri_api_requests_total", **route), *tokens

    requests, prompt, completion = read()
    usage = api.chat().usage
    expected = requests + 1, prompt + usage.prompt_tokens, completion + usage.completion_tokens
    wait_until(lambda: read() == expected)
    assert api.request("/made-up", **KEY)[0] == 404
    assert "made-up" not in call(api, "GET", "/metrics", **KEY)[2]


def test_a_client_that_leaves_is_not_counted_as_a_failure(api):
    body = json.dumps({"prompt": "a", "max_tokens": 8000, "logit_bias": {"256": -100}})
    with closing(http.client.HTTPConnection(*api.address)) as connection:
        connection.request("POST", "/v1/completions", body, KEY)
        wait_until(lambda: metric(api, "lumabri_api_active_requests"))
    wait_until(lambda: metric(api, "lumabri_api_requests_total", status="499"))
    assert metric(api, "lumabri_api_replies_total", ending="cancelled") == 1
    assert not metric(api, "lumabri_api_requests_total", status="503")


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(api):
    earlier = len(api.log.read_text())
    usage = api.chat("a private matter", max_tokens=7, logit_bias={"256": -100}).usage
    api.request("/a%0Ab%1B?secret=private")
    wait_until(lambda: "GET /a%0Ab%1B 401" in api.log.read_text())
    lines = api.log.read_text()[earlier:].splitlines()
    line = [line for line in lines if "completion_tokens=7 " in line][-1]
    assert "POST /v1/chat/completions 200" in line
    assert f"key={hashlib.sha256(b'sesame').hexdigest()[:8]} model=tiny" in line
    assert f"prompt_tokens={usage.prompt_tokens} " in line
    assert line.endswith("ending=length")
    assert not any(word in api.log.read_text() for word in ("private", "sesame"))


def test_a_listed_origin_may_call_and_still_needs_the_key(api):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    site, body = {"Origin": SITE, "Sec-Fetch-Site": "cross-site"}, '{"prompt": "a"}'
    for method, headers, expected in (
        ("OPTIONS", asking, 200),
        ("POST", KEY, 200),
        ("POST", {}, 401),
    ):
        status, answer, _ = call(api, method, "/v1/completions", body, **site, **headers)
        assert (status, answer["Access-Control-Allow-Origin"]) == (expected, SITE)
    for other in (f"{SITE}.example.com", f"{SITE}:8443", "http://chat.example.org", "null"):
        status, answer, _ = call(api, "POST", "/v1/completions", body, Origin=other, **KEY)
        assert (status, answer["Access-Control-Allow-Origin"]) == (403, None)


@pytest.mark.parametrize(
    "origins", ["*", "null", "example.org", "https://*.example.org", "http://a/b"]
)
def test_an_origin_is_listed_in_full(tmp_path, origins):
    with pytest.raises(BadInput, match="list each origin in full"):
        Settings.load({"LUMABRI_API_ORIGINS": origins}, home=tmp_path)


def test_embeddings_and_images_are_refused_by_name(api):
    status, answer = api.request("/v1/embeddings", b"{}", **KEY)
    assert (status, "get embeddings elsewhere" in answer["error"]["message"]) == (404, True)
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    body = json.dumps({"messages": [picture]}).encode()
    status, answer = api.request("/v1/chat/completions", body, **KEY)
    assert (status, "image_url" in answer["error"]["message"]) == (400, True)
