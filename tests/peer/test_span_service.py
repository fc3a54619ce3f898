"""The Span service, through its generated stub."""

import secrets
import threading
from contextlib import closing
from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from lumabri import limits
from lumabri.bitset import Bitset
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.peer.compute import span_service
from lumabri.peer.compute.span_service import whole_layers
from lumabri.swarm.peers.directory import Directory
from lumabri.tracker.holdings import Service
from lumabri.v1.span_pb2 import SpanFeed, SpanFork, SpanRequest
from lumabri.v1.span_pb2_grpc import SpanStub
from tests.support.holders import Holders
from tests.support.swarm import wait_until

WIDTH = 128
INVALID = grpc.StatusCode.INVALID_ARGUMENT


def request(position=0, rows=3, value=0.5, **fields):
    hidden = np.full((rows, WIDTH), value, np.float32).tobytes()
    feeds = [SpanFeed(conversation=1, position=position, rows=rows)]
    usual = {"first_layer": 1, "end_layer": 3, "feeds": feeds, "carry": {"hidden": hidden}}
    return SpanRequest(**usual | fields)


class Stream:
    def __init__(self, stub, metadata=()):
        self._requests = SimpleQueue()
        self.replies = stub.Run(iter(self._requests.get, None), metadata=metadata, timeout=120)

    def send(self, message):
        self._requests.put(message)

    def call(self, message):
        self.send(message)
        return next(self.replies)

    def close(self):
        self._requests.put(None)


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


def test_layers_without_experts_go_with_their_neighbours():
    pack = SimpleNamespace(layer_count=6, experts=ExpertLayout((2, 4), 2, top_k=1, shape=None))
    assert whole_layers(pack, {2: Bitset([0, 1]), 4: Bitset([0])}) == Bitset([0, 1, 2])
    assert whole_layers(pack, {4: Bitset([0, 1])}) == Bitset([3, 4, 5])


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
