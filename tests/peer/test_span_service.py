"""The Span service, through its generated stub."""

import secrets
import threading
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import grpc
import numpy as np
import pytest

from lumabri import limits
from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed
from lumabri.peer.compute import span_service
from lumabri.peer.compute.batcher import LEAST_PASS_ROWS, Batcher
from lumabri.peer.compute.conversations import ConversationStore
from lumabri.peer.compute.ram_pool import CallRam
from lumabri.peer.compute.span_service import SpanService
from lumabri.rpc.span_wire import Boundary
from lumabri.swarm.peers.directory import Directory
from lumabri.tracker.holdings import Service
from lumabri.v1.span_pb2 import SpanFeed, SpanFork, SpanRequest
from lumabri.v1.span_pb2_grpc import SpanStub
from tests.support.families import IDS
from tests.support.holders import Holders
from tests.support.models import open_pack
from tests.support.span_stream import Stream
from tests.support.swarm import wait_until

WIDTH = 128
INVALID = grpc.StatusCode.INVALID_ARGUMENT


def request(position=0, rows=3, value=0.5, **fields):
    hidden = np.full((rows, WIDTH), value, np.float32).tobytes()
    feeds = [SpanFeed(conversation=1, position=position, rows=rows)]
    usual = {"first_layer": 1, "end_layer": 3, "feeds": feeds, "carry": {"hidden": hidden}}
    return SpanRequest(**usual | fields)


@pytest.fixture(scope="module")
def served(pack_dir, tmp_path_factory):
    with Holders(tmp_path_factory.mktemp("swarm"), pack_dir) as holders:
        holder = holders.holder((1, 2))
        directory = holders.enter_context(Directory(holders.settings()))
        [peer] = (peer for peer in directory.peers("model") if peer.key == holder.key)
        link = holders.enter_context(closing(directory.connect(peer, Service.EXECUTOR)))
        stub = SpanStub(link.channel)
        yield SimpleNamespace(
            holder=holder,
            offer=peer.experts[0],
            stream=lambda **options: holders.enter_context(closing(Stream(stub, **options))),
        )


def test_the_tracker_lists_its_whole_layers(served):
    assert served.offer.whole_layers == Bitset([1, 2])


def test_no_other_stream_can_continue_fork_or_close_a_conversation(served):
    owner, stranger = served.stream(), served.stream()
    assert owner.call(request()).carry
    assert stranger.call(request(position=3)).resume_at == [0]
    theft = [SpanFork(conversation=2, source=1, length=3)]
    feeds = [SpanFeed(conversation=2, position=3, rows=3)]
    reply = stranger.call(request(forks=theft, closed=[1], feeds=feeds))
    assert (reply.resume_at, reply.carry) == ([0], {})
    assert owner.call(request(position=3)).carry


def test_conversations_end_when_closed_and_with_their_stream(served):
    before, stream = set(served.holder.conversations._owners), served.stream()
    stream.call(request())
    assert stream.call(request(position=3, closed=[1])).resume_at == [0]
    assert not served.holder.conversations._owners - before
    stream.call(request())
    assert served.holder.conversations._owners - before
    stream.replies.cancel()
    wait_until(lambda: not served.holder.conversations._owners - before, "the state to be freed")


MALFORMED = {
    "no layers": (request(end_layer=1), INVALID),
    "layers past the end": (request(end_layer=2**32 - 1), INVALID),
    "layers held elsewhere": (request(first_layer=0), grpc.StatusCode.UNAVAILABLE),
    "other layers than before": (request(end_layer=2), INVALID),
    "no feed": (request(feeds=[]), INVALID),
    "no rows": (request(rows=0), INVALID),
    "too many rows": (request(rows=limits.MAX_SPAN_ROWS + 1), INVALID),
    "past the context": (request(position=2**32 - 1), INVALID),
    "fed twice": (request(rows=2, feeds=[SpanFeed(rows=1)] * 2), INVALID),
    "too many forks": (request(forks=[SpanFork()] * (limits.MAX_SPAN_FEEDS + 1)), INVALID),
    "too many closed": (request(closed=range(limits.MAX_SPAN_CONVERSATIONS + 1)), INVALID),
    "short carry": (request(carry={"hidden": bytes(4 * WIDTH)}), INVALID),
    "unknown array": (request(carry={"other": bytes(12 * WIDTH)}), INVALID),
    "extra array": (request(carry={"hidden": bytes(12 * WIDTH), "other": b""}), INVALID),
    "not a number": (request(value=np.nan), INVALID),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_request_ends_only_its_own_stream(served, fault):
    bystander, stream, (message, code) = served.stream(), served.stream(), MALFORMED[fault]
    assert bystander.call(request()).carry == stream.call(request()).carry
    with pytest.raises(grpc.RpcError) as refusal:
        stream.call(message)
    assert refusal.value.code() == code
    assert bystander.call(request(position=3)).carry


def test_another_build_is_refused(served):
    with pytest.raises(grpc.RpcError, match="numerics"):
        served.stream(metadata=[("lumabri-numerics", "0")]).call(request())


def test_a_call_stops_between_layers_when_its_chatter_has_gone(served, monkeypatch):
    batcher, layers, release = served.holder.executor.batcher, [], threading.Event()
    before, contexts, greet = set(served.holder.conversations._owners), [], span_service.greet
    monkeypatch.setattr(span_service, "greet", lambda *a: contexts.append(a[1]) or greet(*a))
    stream, run = served.stream(), batcher.run
    stream.call(request())

    def run_when_released(chatter, call):
        layers.append(call.layer)
        return release.wait() and run(chatter, call)

    monkeypatch.setattr(batcher, "run", run_when_released)
    stream.send(request(position=3))
    try:
        wait_until(lambda: layers, "the first layer")
        stream.replies.cancel()
        wait_until(lambda: not contexts[0].is_active(), "the cancellation")
    finally:
        release.set()
    wait_until(lambda: not served.holder.conversations._owners - before, "the call to end")
    assert layers == [1]


@pytest.mark.parametrize("one_source", [True, False])
def test_calls_beyond_a_limit_are_refused_at_once(served, monkeypatch, one_source):
    most = limits.MAX_SPAN_CALLS_PER_SOURCE if one_source else limits.MAX_SPAN_CALLS
    if not one_source:
        monkeypatch.setattr(span_service, "source_of", lambda _: secrets.token_hex())
    batcher, release = served.holder.executor.batcher, threading.Event()
    run = batcher.run
    monkeypatch.setattr(batcher, "run", lambda *call: release.wait() and run(*call))
    streams = [served.stream() for _ in range(most + 1)]
    try:
        for stream in streams:
            stream.send(request())
        [refused] = wait_until(lambda: [s for s in streams if s.replies.done()], "a refusal")
    finally:
        release.set()
    assert refused.replies.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert all(next(stream.replies).carry for stream in streams if stream is not refused)


def test_feeds_that_are_sent_ahead_are_answered_in_order(served):
    """The third rewinds, and the fifth skips positions, so it is sent back and the sixth runs."""
    steps = [(0, 40), (40, 1), (30, 3), (33, 32), (70, 1), (65, 2)]
    requests = [request(*step, value=0.1 * number) for number, step in enumerate(steps, 1)]
    patient, eager = served.stream(), served.stream()
    expected = [patient.call(each) for each in requests]
    assert [list(reply.resume_at) for reply in expected] == [[], [], [], [], [65], []]
    for each in requests:
        eager.send(each)
    for wanted in expected:
        reply = next(eager.replies)
        assert (reply.carry, reply.resume_at) == (wanted.carry, wanted.resume_at)


def test_streams_over_parts_of_a_span_share_its_layers_and_give_its_result(served, monkeypatch):
    whole = served.stream().call(request(rows=32))
    monkeypatch.setattr(Pack, "layer", lambda *_: pytest.fail("a layer was built again"))
    middle = served.stream().call(request(rows=32, end_layer=2))
    last = served.stream().call(request(rows=32, first_layer=2, carry=middle.carry))
    assert last.carry == whole.carry != middle.carry


def test_idle_streams_hold_up_no_call(served):
    idle = [served.stream() for _ in range(limits.MAX_SPAN_CALLS + 1)]
    assert len({stream.call(request()).carry["hidden"] for stream in idle}) == 1
    for stream in idle:
        stream.replies.cancel()


def test_passes_that_are_cut_for_lack_of_ram_give_the_same_bits(family_pack_dir):
    """Half of the layers are read from disk, and the cuts fall inside and between feeds."""
    pack, counts = open_pack(family_pack_dir), (45, 19, 1, 70)
    experts, count = LocalExperts(pack), pack.layer_count
    carry = pack.ends().embed(np.int32(IDS[: sum(counts)]))
    local = LocalLayers(pack, experts)
    expected = local.run(carry, [Feed(local.open(), rows) for rows in counts])
    message = SpanRequest(
        end_layer=count,
        feeds=[SpanFeed(conversation=number, rows=rows) for number, rows in enumerate(counts)],
        carry=Boundary(pack.family, 0).encode(carry),
    )
    context = mock.Mock(**{"peer.return_value": "ipv4:127.0.0.1:1", "invocation_metadata": list})
    passes = mock.Mock(wraps=experts)
    budgets = CallRam(0), ConversationStore(10**9, 600), mock.Mock()
    with closing(SpanService(pack, {}, Batcher(passes), *budgets)) as service:
        service.offer(Bitset.below(count), Bitset.below(count // 2))
        [reply] = service.Run(iter([message]), context)
    assert dict(reply.carry) == Boundary(pack.family, count).encode(expected)
    assert max(len(call.args[0].rows) for call in passes.start.call_args_list) == LEAST_PASS_ROWS
