"""Calls over kept-open streams, against a real server that holds back its answers."""

import queue
from concurrent.futures import CancelledError

import grpc
import pytest

from lumabri.errors import BadInput, Unavailable
from lumabri.rpc.server import Capacity, Server
from lumabri.rpc.streams import CallStream, StreamPool
from lumabri.settings import Settings
from tests.support.swarm import TIMEOUT_S, wait_until


class Echo:
    """Both ends: the server answers when told to, and the client's side notes what it hears."""

    name = "the echo"

    def __init__(self):
        self.channel = None
        self.streams, self.heard = [], []
        self.arrived = queue.SimpleQueue()

    def serve(self, requests, context):
        """Reads requests in groups, each ended by one with a full stop, and then answers them."""
        self.streams.append(context)
        context.send_initial_metadata([("greeting", "hello")])
        group = []
        for request in requests:
            self.arrived.put(request)
            if request == b"refuse":
                raise BadInput("refused; send another")
            group.append(request)
            if request.endswith(b"."):
                yield from (each.upper() for each in group)
                group = []

    def wait_for(self, *requests):
        assert [self.arrived.get(timeout=TIMEOUT_S) for _ in requests] == list(requests)

    def open_stream(self, requests):
        return self.channel.stream_stream("/test.Echo/Run")(requests)

    def greet(self, metadata):
        assert ("greeting", "hello") in metadata

    def answered(self, call, reply):
        if reply == b"NONSENSE.":
            raise Unavailable("the echo answered nonsense")
        if reply == b"BUG.":
            raise ZeroDivisionError
        self.heard.append(("answered", call.request))

    def failed(self, call, error):
        self.heard.append(("failed", call.request))

    def abandoned(self, call):
        self.heard.append(("abandoned", call.request))


@pytest.fixture
def echo(tmp_path):
    echo = Echo()
    server = Server(Settings(tmp_path, encrypt=False), "127.0.0.1", 0, Capacity())
    methods = {"Run": grpc.stream_stream_rpc_method_handler(echo.serve)}
    server.grpc.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("test.Echo", methods)]
    )
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as echo.channel:
        yield echo
    server.stop()


def test_calls_are_sent_before_earlier_ones_are_answered(echo):
    stream = CallStream(echo)
    calls = [stream.send(b"one"), stream.send(b"two")]
    echo.wait_for(b"one", b"two")
    assert not any(call.done() for call in calls)
    calls.append(stream.send(b"three."))
    assert [call.result(TIMEOUT_S) for call in calls] == [b"ONE", b"TWO", b"THREE."]
    assert echo.heard == [("answered", call.request) for call in calls]
    assert len(echo.streams) == 1


def test_more_in_flight_than_any_buffer_holds_comes_back_in_order(echo):
    stream = CallStream(echo)
    requests = [b"%d" % number * 50_000 + b"." for number in range(300)]
    calls = [stream.send(request) for request in requests]
    assert [call.result(TIMEOUT_S) for call in calls] == requests


def test_a_refusal_fails_every_call_in_flight_and_is_reported_once(echo):
    stream = CallStream(echo)
    assert stream.send(b"first.").result(TIMEOUT_S) == b"FIRST."
    calls = [stream.send(b"waiting"), stream.send(b"refuse")]
    for call in calls:
        with pytest.raises(BadInput, match="refused"):
            call.result(TIMEOUT_S)
    assert echo.heard == [("answered", b"first."), ("failed", b"waiting")]
    assert stream.send(b"late.").exception(0) is stream.error


@pytest.mark.parametrize(("late", "heard"), [(True, [("abandoned", b"two")]), (False, [])])
def test_a_cancel_ends_the_stream_and_its_other_calls(echo, late, heard):
    stream = CallStream(echo)
    first, second = stream.send(b"one"), stream.send(b"two")
    echo.wait_for(b"one", b"two")
    assert second.cancel(late=late)
    with pytest.raises(CancelledError):
        second.result(0)
    assert isinstance(first.exception(TIMEOUT_S), Unavailable)
    wait_until(lambda: not echo.streams[0].is_active())
    assert echo.heard == heard


def test_a_reply_that_is_rejected_fails_its_call(echo):
    with pytest.raises(Unavailable, match="nonsense"):
        CallStream(echo).send(b"nonsense.").result(TIMEOUT_S)


def test_a_bug_in_reading_a_reply_leaves_no_call_waiting(echo, monkeypatch):
    monkeypatch.setattr("threading.excepthook", (crashes := queue.SimpleQueue()).put)
    assert isinstance(CallStream(echo).send(b"bug.").exception(TIMEOUT_S), Unavailable)
    assert crashes.get(timeout=TIMEOUT_S).exc_type is ZeroDivisionError


def test_a_stream_on_a_closed_channel_fails_its_calls(echo):
    echo.channel.close()
    assert isinstance(CallStream(echo).send(b"one.").exception(0), Unavailable)


def test_a_pool_reuses_streams_and_keeps_its_calls_apart(echo):
    pool = StreamPool(echo)
    stuck = pool.send(b"never answered")
    for request in (b"one.", b"two.", b"three."):
        assert pool.send(request).result(TIMEOUT_S) == request.upper()
    assert stuck.cancel()
    assert pool.send(b"four.").result(TIMEOUT_S) == b"FOUR."
    assert len(echo.streams) == 2
