"""A server with 1 GB, and clients that send too much, or stop sending."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from select import poll

import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.limits import MAX_HTTP_CONNECTIONS, MAX_UPLOAD_BYTES, MIB
from lumabri.machine import allow_many_connections
from tests.support.api import serve_api
from tests.support.bad_requests import BAD_REQUESTS, CHAT, HELLO
from tests.support.footprint import peak_bytes
from tests.support.swarm import wait_until

pytestmark = pytest.mark.system

CAP_BYTES = 10**9


@pytest.fixture(scope="module")
def api(pack_dir, tmp_path_factory):
    capped = "prlimit", f"--as={CAP_BYTES}"
    with serve_api(tmp_path_factory.mktemp("api"), "--local", pack_dir, prefix=capped) as api:
        yield api
        assert peak_bytes(api.process.pid) < 0.6 * CAP_BYTES


def has_ended(connection):
    """Whether the server has answered, or has hung up."""
    watcher = poll()
    watcher.register(connection, 1)
    return bool(watcher.poll(0))


def status_of(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_is_refused_with_its_cause_while_others_are_served(api, name):
    bad, expected = BAD_REQUESTS[name], api.chat(max_tokens=2).lumabri["logits_sha256"]
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(api.request, bad.path, bad.body())
        assert api.chat(max_tokens=2).lumabri["logits_sha256"] == expected
        status, answer = refusal.result()
    assert status == bad.status
    assert bad.cause in answer["error"]["message"]
    assert len(json.dumps(answer)) < 500


def test_many_bad_requests_at_once_are_all_refused(api):
    body = BAD_REQUESTS["a long message of wide characters"].body()
    with ThreadPoolExecutor(24) as pool:
        refusals = [pool.submit(api.request, CHAT, body) for _ in range(24)]
        assert api.chat().choices
    assert 400 in {refusal.result()[0] for refusal in refusals} <= {400, 429}


def test_punctuation_inside_a_string_is_not_counted_as_values(api):
    body = json.dumps({"prompt": "a", "user": '[{,\\"' * 2_000_000}).encode()
    assert api.request("/v1/completions", body)[0] == 200


def test_stalled_uploads_give_way_to_those_that_move(api):
    head = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    most = b"{" + b" " * (15 * MIB)
    rest = HELLO + b',"max_tokens":1}'
    with ExitStack() as stack:
        uploads = [stack.enter_context(socket.create_connection(api.address)) for _ in range(80)]
        for upload in uploads:
            upload.sendall(head % (CHAT.encode(), len(most) + len(rest)))
            upload.sendall(most)
        kept = MAX_UPLOAD_BYTES // len(most)
        wait_until(lambda: sum(map(has_ended, uploads)) == len(uploads) - kept)
        assert status_of(uploads[0]) == 429
        assert api.chat().choices
        assert api.request(CHAT, most + rest)[0] == 200
        uploads[-1].sendall(rest)
        assert status_of(uploads[-1]) == 200


def test_a_body_of_unannounced_length_is_cut_off_too(api):
    connection = http.client.HTTPConnection(*api.address)
    connection.request("POST", CHAT, (b" " * MIB for _ in range(17)))
    assert connection.getresponse().status == 413
    connection.close()


def test_idle_connections_make_room_for_new_ones(api):
    allow_many_connections()
    with ExitStack() as stack:
        idle = []
        for _ in range(MAX_HTTP_CONNECTIONS + 50):
            idle.append(stack.enter_context(socket.create_connection(api.address)))
            idle[-1].sendall(b"POST / HTTP/1.1\r\nHost: local")
        wait_until(lambda: sum(map(has_ended, idle)) >= 50)
        assert api.chat().choices
        assert sum(map(has_ended, idle)) < 60


def test_a_conversation_that_the_template_is_slow_to_write_holds_up_no_other(tmp_path):
    checkpoint = write_fixture(tmp_path / "slow")
    (checkpoint / "chat_template.jinja").write_text(
        "{% for a in messages %}{% for b in messages %}{% for c in messages %}"
        "{% endfor %}{% endfor %}{% endfor %}{{ messages[-1].content }}"
    )
    body = json.dumps({"messages": [{"role": "user", "content": "a"}] * 3000}).encode()
    with serve_api(tmp_path / "home", "--local", checkpoint) as api, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(api.request, CHAT, body)
        wait_until(lambda: api.state()["requests"] == 1)
        for _ in range(3):
            assert api.chat(max_tokens=1).choices
        assert not slow.done()
        assert "template was stopped" in slow.result()[1]["error"]["message"]
