"""The server's side of `ExecStream`, as grpcio's ordinary client sees it."""

import queue
import threading
from contextlib import ExitStack

import grpc
import pytest

from lumabri.errors import BadInput, Unavailable
from lumabri.limits import KIB
from lumabri.rpc.access import Prover, token_proof
from lumabri.rpc.server import Capacity, Server
from lumabri.rpc.sources import caller
from lumabri.settings import Settings
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest
from lumabri.v1.expert_pb2_grpc import ExpertServicer, ExpertStub, add_ExpertServicer_to_server
from tests.support.swarm import TIMEOUT_S, wait_until

ECHO, REFUSE, CRASH, LINGER, FLOOD = (ExecRequest(layer=n, rows=b"rows") for n in range(5))
STREAMS = 3


class Service(ExpertServicer):
    def __init__(self):
        self.began, self.ended = queue.SimpleQueue(), queue.SimpleQueue()

    def Exec(self, request, context):
        return ExecReply()

    def ExecStream(self, requests, context):
        context.send_initial_metadata([("to", dict(context.invocation_metadata()).get("from", ""))])
        self.began.put(context)
        try:
            for request in requests:
                if request == REFUSE:
                    raise BadInput("refused; send another")
                if request == CRASH:
                    raise ZeroDivisionError
                if request == LINGER:
                    wait_until(lambda: not context.is_active())
                while request == FLOOD:
                    yield ExecReply(sums_int32=bytes(1000 * KIB))
                yield ExecReply(sums_int32=request.rows)
        finally:
            self.ended.put(context)


@pytest.fixture
def service(tmp_path):
    service, settings = Service(), Settings(tmp_path, encrypt=False, token="secret")
    service.server = server = Server(settings, "127.0.0.1", 0, Capacity(STREAMS, 9, 8 * KIB))
    add_ExpertServicer_to_server(service, server.grpc)
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as service.channel:
        prover = Prover(token_proof(settings, server.key))
        service.stub = ExpertStub(grpc.intercept_channel(service.channel, prover))
        yield service
    server.stop()
    wait_until(lambda: not server.grpc._state.active_rpc_count)


def kept_open(stack, service, *requests):
    leave = threading.Event()
    stack.callback(leave.set)

    def slowly():
        yield from requests
        leave.wait()

    stream = service.stub.ExecStream(slowly())
    service.began.get(timeout=TIMEOUT_S)
    return stream


def test_requests_are_answered_in_order_until_the_client_has_finished(service):
    requests = [ExecRequest(rows=b"%d" % number) for number in range(50)]
    stream = service.stub.ExecStream(iter(requests), metadata=[("from", "me")])
    assert [reply.sums_int32 for reply in stream] == [request.rows for request in requests]
    assert (stream.code(), stream.initial_metadata()) == (grpc.StatusCode.OK, (("to", "me"),))
    context = service.ended.get(timeout=TIMEOUT_S)
    assert type(context).__module__ == "lumabri.rpc.direct_serving"


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        (REFUSE, "INVALID_ARGUMENT", "refused; send another"),
        (CRASH, "UNKNOWN", "see its log"),
        (ExecRequest(rows=bytes(9 * KIB)), "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=["refusal", "bug", "too large"],
)
def test_a_failure_ends_the_stream_with_its_status(service, request_, code, words):
    stream = service.stub.ExecStream(iter([request_]))
    assert stream.code().name == code
    assert words in stream.details()
    assert len(list(service.stub.ExecStream(iter([ECHO])))) == 1


def test_the_guard_stands_before_it(service):
    stream = ExpertStub(service.channel).ExecStream(iter([ECHO]))
    assert (stream.code(), stream.initial_metadata()) == (grpc.StatusCode.UNAUTHENTICATED, ())
    assert service.began.empty()


@pytest.mark.parametrize("requests", [[], [LINGER], [FLOOD]], ids=["idle", "busy", "sending"])
@pytest.mark.parametrize("ending", ["cancel", "close", "stop"])
def test_the_handler_ends_with_its_call(service, requests, ending):
    with ExitStack() as stack:
        stream = kept_open(stack, service, *requests)
        ends = {"cancel": stream.cancel, "close": service.channel.close}
        ends.get(ending, service.server.stop)()
        service.ended.get(timeout=TIMEOUT_S)


def test_asking_who_made_a_cancelled_call_is_no_crash(service):
    stream = service.stub.ExecStream(iter([LINGER]))
    context = service.began.get(timeout=TIMEOUT_S)
    assert caller(context).host == "127.0.0.1"
    context._call.cancel()
    assert stream.code() == grpc.StatusCode.CANCELLED
    with pytest.raises(Unavailable, match="cancelled"):
        caller(context)


def test_its_streams_count_towards_the_ports_limit(service):
    with ExitStack() as stack:
        streams = [kept_open(stack, service) for _ in range(STREAMS)]
        for refused in (service.stub.ExecStream(iter([ECHO])), service.stub.Exec.future(ECHO)):
            assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        streams[0].cancel()
        wait_until(lambda: service.stub.Exec.future(ECHO).code() == grpc.StatusCode.OK)


def test_calls_that_were_refused_are_freed(service):
    [method] = service.server._direct
    with ExitStack() as stack:
        streams = [kept_open(stack, service) for _ in range(STREAMS)]
        for _ in range(30):
            service.stub.ExecStream(iter([ECHO])).code()
        wait_until(lambda: service.stub.ExecStream(iter([])).code() and len(method._ending) <= 2)
        assert all(stream.is_active() for stream in streams)
