"""Calls over kept-open streams, against a real server that holds back its answers."""

import queue
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import grpc
import pytest

from lumabri.errors import BadInput, Unavailable
from lumabri.rpc import streams
from lumabri.rpc.channel import ClosableChannel
from lumabri.rpc.server import Capacity, Server
from lumabri.rpc.streams import CallStream, StreamPool, wait_for_any
from lumabri.settings import Settings
from lumabri.v1.expert_pb2 import ExecReply
from tests.support.swarm import TIMEOUT_S, wait_until

LARGE = bytes(24 << 20)


class Echo:
    """Both ends: the server answers when told to, and the client's side notes what it hears."""

    name = "the echo"

    def __init__(self):
        self.channel = None
        self.streams, self.heard, self.sent = [], [], []
        self.arrived = queue.SimpleQueue()
        self.released = threading.Event()
        self.read_by = None

    def serve(self, requests, context):
        """Reads requests in groups, each ended by one with a full stop, and then answers them."""
        self.streams.append(context)
        context.send_initial_metadata([("greeting", "hello")])
        group = []
        for request in requests:
            self.arrived.put(request)
            if request == b"refuse":
                raise BadInput("refused; send another")
            if request.startswith(b"held"):
                self.released.wait(TIMEOUT_S)
            group.append(request)
            if request.endswith(b"."):
                yield from (LARGE if each == b"large." else each.upper() for each in group)
                self.sent += group
                group = []

    def wait_for(self, *requests):
        assert [self.arrived.get(timeout=TIMEOUT_S) for _ in requests] == list(requests)

    def open_stream(self, requests):
        return self.channel.stream_stream("/test.Echo/Run")(requests)

    def greet(self, metadata):
        assert ("greeting", "hello") in metadata

    def answered(self, call, reply):
        self.read_by = threading.current_thread().name
        if reply == b"NONSENSE.":
            raise Unavailable("the echo answered nonsense")
        if reply == b"BUG.":
            raise ZeroDivisionError
        self.heard.append(("answered", call.request))
        return reply

    def failed(self, call, error):
        self.heard.append(("failed", call.request))

    def abandoned(self, call):
        self.heard.append(("abandoned", call.request))


@pytest.fixture
def echo(tmp_path):
    echo, earlier = Echo(), readers()
    server = Server(Settings(tmp_path, encrypt=False), "127.0.0.1", 0, Capacity())
    methods = {"Run": grpc.stream_stream_rpc_method_handler(echo.serve)}
    server.grpc.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("test.Echo", methods)]
    )
    server.start()
    echo.address, echo.server = f"127.0.0.1:{server.port}", server
    options = [("grpc.max_receive_message_length", 2 * len(LARGE))]
    with ClosableChannel(grpc.insecure_channel(echo.address, options)) as echo.channel:
        yield echo
    server.stop()
    wait_until(lambda: not readers() - earlier)  # Each ends only once gRPC has freed its call.


def readers():
    return {thread for thread in threading.enumerate() if thread.name == "replies"}


@pytest.fixture
def caller():
    """A thread other than the main one, which never reads a reply itself."""
    with ThreadPoolExecutor(1, "caller") as thread:
        yield thread


@pytest.fixture
def pool(echo, monkeypatch):
    """It has one idle stream, whose own thread does not read unless it is asked to."""
    monkeypatch.setattr(streams, "_UNATTENDED_S", 3600)
    pool = StreamPool(echo)
    pool.send(b"open.").result(TIMEOUT_S)
    echo.wait_for(b"open.")
    echo.heard.clear()
    [echo.stream] = pool._idle
    wait_until(lambda: not echo.stream._reading.locked())
    yield pool
    monkeypatch.undo()
    echo.stream.read_in_background()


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


def test_a_request_leaves_at_once_and_its_caller_reads_the_reply(echo, pool, caller):
    call = pool.send(b"held.")
    echo.wait_for(b"held.")
    waiting = caller.submit(call.result, TIMEOUT_S)
    wait_until(lambda: echo.stream._deadline < float("inf"))
    echo.released.set()
    assert waiting.result() == b"HELD."
    assert echo.read_by.startswith("caller")


def test_a_reply_that_is_waited_for_says_so(echo, pool, caller, monkeypatch):
    resume = echo.stream._rpc.next_event

    def next_event():
        if not echo.stream._nudges:
            echo.released.set()
        return resume()

    monkeypatch.setattr(echo.stream._rpc, "next_event", next_event)
    call = pool.send(b"held.")
    assert caller.submit(call.result).result(TIMEOUT_S) == b"HELD."
    assert call.was_awaited


def test_a_large_reply_arrives_while_nobody_reads(echo, pool, caller):
    call = pool.send(b"large.")
    wait_until(lambda: b"large." in echo.sent)  # Flow control holds it until the bytes are taken.
    assert not echo.heard
    assert caller.submit(call.result).result(TIMEOUT_S) == LARGE


def test_a_reply_that_was_there_already_says_so(echo, pool, caller):
    call = pool.send(b"one.")
    wait_until(lambda: caller.submit(call.done).result())
    assert call.result(0) == b"ONE."
    assert not call.was_awaited


def test_a_caller_that_reads_can_time_out_and_wait_again(echo, pool, caller):
    call = pool.send(b"held.")
    for timeout_s in (-1, 0, 0.01):
        assert isinstance(caller.submit(call.result, timeout_s).exception(TIMEOUT_S), TimeoutError)
    echo.released.set()
    assert caller.submit(call.result).result(TIMEOUT_S) == b"HELD."


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (lambda echo, call: call.cancel(), CancelledError),
        (lambda echo, call: echo.channel.close(), Unavailable),
        (lambda echo, call: echo.server.stop(), Unavailable),
    ],
    ids=["cancelled", "channel closed", "server stopped"],
)
def test_a_caller_that_reads_is_released(echo, pool, caller, end, error):
    call = pool.send(b"never answered")
    echo.wait_for(b"never answered")
    waiting = caller.submit(call.result)
    wait_until(echo.stream._reading.locked)
    end(echo, call)
    assert isinstance(waiting.exception(TIMEOUT_S), error)


def test_the_first_of_several_calls_to_end_is_noticed(echo, pool, caller):
    calls = [pool.send(b"held."), pool.send(b"never answered")]
    assert not caller.submit(wait_for_any, calls, 0.01).result()
    echo.released.set()
    assert caller.submit(wait_for_any, calls, TIMEOUT_S).result()
    assert [call.done() for call in calls] == [True, False]


def test_a_call_that_nobody_waits_for_ends_by_itself(echo):
    pool = StreamPool(echo)
    for _ in range(2):
        ended = threading.Event()
        pool.send(b"one.").add_done_callback(lambda _, ended=ended: ended.set())
        assert ended.wait(TIMEOUT_S)
    assert len(echo.streams) == 1


def test_a_pool_does_not_use_a_stream_that_ended_while_it_was_idle(echo):
    pool = StreamPool(echo)
    first = pool.send(b"one.")
    first.result(TIMEOUT_S)
    echo.streams[0].cancel()
    wait_until(lambda: first.stream.error)
    assert pool.send(b"two.").result(TIMEOUT_S) == b"TWO."


def test_a_pool_moves_to_a_new_channel_at_once(echo, pool, monkeypatch):
    echo.channel.close()
    monkeypatch.undo()
    with ClosableChannel(grpc.insecure_channel(echo.address)) as echo.channel:
        assert pool.send(b"one.").result(TIMEOUT_S) == b"ONE."


def test_a_reply_that_is_no_message_fails_its_call(echo):
    method = echo.channel.stream_stream("/test.Echo/Run", None, ExecReply.FromString)
    echo.open_stream = method
    with pytest.raises(Unavailable, match="not a valid message"):
        StreamPool(echo).send(b"\xff.").result(TIMEOUT_S)


def test_threads_that_share_a_pool_each_get_their_own_replies(echo):
    pool = StreamPool(echo)

    def ask(number):
        call = pool.send(b"call %d." % number)
        if number % 7 == 0 and call.cancel(late=False):
            return
        if number % 3 == 0:
            assert wait_for_any([call], TIMEOUT_S)
        assert call.result(TIMEOUT_S) == b"CALL %d." % number

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(ask, range(400)))


_LEAVER = """
import sys, threading, grpc
from lumabri.rpc.channel import ClosableChannel
from lumabri.rpc.streams import StreamPool

class FarEnd:
    name = "the echo"
    greet = answered = failed = lambda *_: None
    def open_stream(self, requests):
        return channel.stream_stream("/test.Echo/Run")(requests)

for _ in range(10):  # Each is the only channel, so closing it is what would shut gRPC down.
    with ClosableChannel(grpc.insecure_channel(sys.argv[1])) as channel:
        pool = StreamPool(FarEnd())
        pool.send(b"one.").result()
        waiter = threading.Thread(target=pool.send(b"never answered").exception)
        waiter.start()
    waiter.join()
channel = ClosableChannel(grpc.insecure_channel(sys.argv[1]))
pool.send(b"one.").result()
threading.Thread(target=pool.send(b"never answered").result, daemon=True).start()
"""


def test_a_program_can_close_channels_and_exit_while_threads_wait(echo):
    command = [sys.executable, "-c", _LEAVER, echo.address]
    ended = subprocess.run(command, capture_output=True, timeout=TIMEOUT_S)
    assert (ended.returncode, ended.stderr) == (0, b"")
