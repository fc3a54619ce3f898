"""Trading a code for an invitation, on loopback. Nothing here announces or looks."""

import os
import queue
from contextlib import ExitStack, closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lumabri.cli.shared.showing import why_no_code
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.limits import MAX_CODE_GUESSES
from lumabri.pairing import code as code_module
from lumabri.pairing.client import pair
from lumabri.pairing.code import Code, read_code
from lumabri.pairing.handshake import Handshake
from lumabri.pairing.server import PairingServer
from lumabri.rpc.access import PROOF_HEADER
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import Dialer
from lumabri.rpc.invitation import Invitation
from lumabri.rpc.server import Capacity, Server
from lumabri.rpc.status import Denied, Overloaded, calling
from lumabri.trust.identity import load_identity
from lumabri.v1.pairing_pb2 import PairReply, PairRequest
from lumabri.v1.pairing_pb2_grpc import PairingStub, add_PairingServicer_to_server
from tests.support.swarm import wait_until

INVITATION = Invitation(Address("127.0.0.1", 7300), bytes(32), bytes(32), "the token")


class Origin:
    def __init__(self, nodes):
        self.settings, self.code, self.reports = nodes.settings(token="the token"), Code(600), []
        self.key = load_identity(self.settings).public
        self.server = PairingServer(
            self.settings, Address("127.0.0.1", 0), self.code, [INVITATION], self.reports.append
        )
        self.address = nodes.enter_context(closing(self.server)).address
        channel = Dialer(nodes.settings()).channel(self.address, self.key)
        self.channel = nodes.enter_context(channel)
        self.wrong = f"{(int(self.code.digits) + 1) % 10**8:08}"

    def call(self, *requests):
        with calling("origin"):
            return list(PairingStub(self.channel).Pair(iter(requests)))


@pytest.fixture
def origin(nodes):
    return Origin(nodes)


def serve_as_another(nodes, behaviour):
    """A server with a key of its own, whose `Pair` is `behaviour(requests, context, key)`."""
    server = Server(nodes.settings(), "127.0.0.1", 0, Capacity())
    nodes.callback(server.stop)
    methods = {"Pair": lambda _, requests, context: behaviour(requests, context, server.key)}
    add_PairingServicer_to_server(type("Other", (), methods)(), server.grpc)
    server.start_bare()
    return Address("127.0.0.1", server.port)


def test_one_code_admits_more_machines_than_it_bears_guesses(nodes, origin):
    for _ in range(MAX_CODE_GUESSES + 1):
        assert pair(nodes.settings(), origin.address, origin.code.digits) == INVITATION.line()
    assert origin.reports == ["The machine at 127.0.0.1 has joined."] * (MAX_CODE_GUESSES + 1)


def test_wrong_codes_are_refused_and_use_the_code_up(nodes, origin):
    for guess in range(MAX_CODE_GUESSES):
        assert pair(nodes.settings(), origin.address, origin.code.digits) == INVITATION.line()
        with pytest.raises(Denied, match="the code is wrong"):
            pair(nodes.settings(), origin.address, origin.wrong)
        assert sum("without the right code" in line for line in origin.reports) == guess + 1
    with pytest.raises(LumabriError, match="withdrawn after 5 wrong guesses"):
        pair(nodes.settings(), origin.address, origin.code.digits)


@pytest.mark.parametrize("clock", ["monotonic", "time"])
def test_a_code_expires_by_either_clock_even_during_an_attempt(nodes, origin, monkeypatch, clock):
    handshake, requests = Handshake.of_joiner(origin.code.digits, origin.key), queue.SimpleQueue()
    requests.put(PairRequest(spake2=handshake.message))
    replies = PairingStub(origin.channel).Pair(iter(requests.get, None))
    secret = handshake.finish(next(replies).spake2)

    now = {name: getattr(code_module.time, name) for name in ("monotonic", "time")}
    later = now | {clock: lambda: now[clock]() + 600}
    monkeypatch.setattr(code_module, "time", type("Clocks", (), later))
    requests.put(PairRequest(confirmation=secret.confirmation))
    requests.put(None)
    with pytest.raises(LumabriError, match="has expired"), calling("origin"):
        next(replies)
    with pytest.raises(LumabriError, match="has expired"):
        pair(nodes.settings(), origin.address, origin.code.digits)
    origin.server.close()
    with pytest.raises(Unavailable, match="it has expired"):
        pair(nodes.settings(), origin.address, origin.code.digits)


def test_hanging_up_costs_a_guess(nodes, origin):
    for _ in range(MAX_CODE_GUESSES):
        requests = queue.SimpleQueue()
        requests.put(PairRequest(spake2=Handshake.of_joiner(origin.wrong, origin.key).message))
        with Dialer(nodes.settings()).channel(origin.address, origin.key) as channel:
            assert next(PairingStub(channel).Pair(iter(requests.get, None))).spake2
        requests.put(None)
    wait_until(lambda: origin.code.is_withdrawn)


def test_guesses_at_once_count_together():
    code = Code(600)
    with ExitStack() as stack:
        for _ in range(MAX_CODE_GUESSES):
            stack.enter_context(code.guess())
        with pytest.raises(Overloaded):
            stack.enter_context(code.guess())


@pytest.mark.parametrize(
    "message", [b"", b"A", b"B" + bytes(32), b"A\x01" + bytes(31), b"A\x02" + bytes(31), b"A" * 99]
)
def test_what_is_no_handshake_is_refused(origin, message):
    with pytest.raises(Denied, match="no SPAKE2 message"):
        origin.call(PairRequest(spake2=message))


def test_a_machine_in_the_middle_gets_nothing(nodes, origin):
    seen, headers = [], []

    def pass_everything_on(requests, context, _):
        headers.extend(name for name, _ in context.invocation_metadata())
        with calling("origin"):
            for reply in PairingStub(origin.channel).Pair(requests):
                seen.append(reply.WhichOneof("step"))
                yield reply

    middle = serve_as_another(nodes, pass_everything_on)
    with pytest.raises(Denied, match="the code is wrong"):
        pair(nodes.settings(token="of another swarm"), middle, origin.code.digits)
    assert seen == ["spake2"]
    assert headers
    assert PROOF_HEADER not in headers


@pytest.mark.parametrize(
    ("its_code", "line", "refusal"),
    [
        ("00000000", INVITATION.line(), "does not know that code"),
        ("12345678", "@{file}", "no invitation that can be read"),
        ("12345678", "\x1b[2J", "no invitation that can be read"),
    ],
)
def test_only_an_invitation_is_taken_and_only_with_the_code(
    nodes, tmp_path, its_code, line, refusal
):
    (file := tmp_path / "invitation").write_text(INVITATION.line())

    def admit_anyone(requests, _, key):
        handshake = Handshake.of_server(its_code, key)
        secret = handshake.finish(next(requests).spake2)
        yield PairReply(spake2=handshake.message)
        next(requests)
        yield PairReply(sealed=secret.seal(line.format(file=file)))

    with pytest.raises(LumabriError, match=refusal):
        pair(nodes.settings(), serve_as_another(nodes, admit_anyone), "12345678")


def test_the_port_has_no_other_method_and_the_swarm_not_this_one(nodes, origin):
    tracker = nodes.tracker(token="the token")
    with Dialer(nodes.settings()).channel(tracker.tracker, tracker.key) as at_tracker:
        for call in (
            lambda: health_pb2_grpc.HealthStub(origin.channel).Check(
                health_pb2.HealthCheckRequest()
            ),
            lambda: origin.channel.unary_unary("/lumabri.v1.Tracker/Locate")(b""),
            lambda: origin.channel.unary_unary("/lumabri.v1.Pulse/Follow")(b""),
            lambda: at_tracker.unary_unary("/lumabri.v1.Pairing/Pair")(os.urandom(8)),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                call()
            assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_there_is_no_pairing_without_tls(nodes, origin):
    with pytest.raises(BadInput, match="needs TLS"):
        pair(nodes.settings(encrypt=False), origin.address, origin.code.digits)


@pytest.mark.parametrize(
    "typed", ["0123 4567", "01234567", "0123-4567", "0123–4567.", "０１２３ ４５６７"]
)
def test_a_code_is_read_as_people_type_it(typed):
    assert read_code(typed) == "01234567"


@pytest.mark.parametrize("typed", ["0123 456", "0123 45678", "O123 4567", "+1234567", "1234_567"])
def test_a_slip_costs_no_guess(typed):
    with pytest.raises(BadInput, match="8 digits"):
        read_code(typed)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost", "LocalHost"])
def test_a_swarm_on_loopback_has_no_code(nodes, host):
    reason = why_no_code(nodes.settings(discovery=True), [Invitation(Address(host, 7300))])
    assert reason == "this swarm listens only on loopback"
