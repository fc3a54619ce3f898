"""The cap on the upload rate. Its arithmetic is tested on a clock that only waiting moves."""

import gc
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from lumabri.engine.run.experts import LocalExperts
from lumabri.errors import Unavailable
from lumabri.limits import MAX_ROWS_PER_CALL, MIB
from lumabri.peer import uplink
from lumabri.peer.files.publisher import Publisher
from lumabri.peer.node import Node
from lumabri.peer.uplink import Uplink
from lumabri.rpc import sockets
from lumabri.rpc.expert_wire import Codec
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.tracker.holdings import Service
from lumabri.v1.expert_pb2_grpc import ExpertStub
from lumabri.v1.maintainer_pb2 import ReadRangeRequest
from lumabri.v1.maintainer_pb2_grpc import MaintainerStub
from tests.support.experts_suite import random_call
from tests.support.maintainers import Market
from tests.support.swarm import wait_until

WEIGHTS = random.Random(0).randbytes(2 * MIB + 5)
WHOLE = Extent("weights", 0, len(WEIGHTS))


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now_s += seconds + 1e-9

    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s, sleep=sleep)
    monkeypatch.setattr(uplink, "time", clock)
    monkeypatch.setattr(uplink, "_FRAMING_BYTES", 0)
    return clock


def test_a_client_gets_the_rate_and_saves_nothing_up_while_idle(clock):
    link = Uplink(1000)
    clock.sleep(3600)
    for _ in range(11):
        link.wait_to_send("a", 500, lambda: True)
    assert clock.now_s == pytest.approx(3605)


def test_greedy_clients_share_equally_what_a_modest_one_leaves(clock):
    link, sent = Uplink(10_000), Counter()
    for tick in range(20_000):  # twenty seconds
        wants = [("large", 2000), *[("many streams", 400)] * 9]
        for client, size_bytes in wants + [("modest", 100)] * (tick % 100 == 0):
            if link._try_to_send(client, size_bytes) is None:
                sent[client] += size_bytes
        clock.sleep(0.001)
    assert sent["modest"] == 20_000
    assert [sent["large"], sent["many streams"]] == pytest.approx([90_000] * 2, abs=2000)


def test_a_message_that_is_given_up_costs_nothing(clock):
    link = Uplink(1000)
    link.wait_to_send("a", 2000, lambda: True)
    with pytest.raises(Unavailable):
        link.wait_to_send("a", 10**9, lambda: clock.now_s < 1)
    link.wait_to_send("a", 1, lambda: True)
    assert clock.now_s == pytest.approx(2)


@pytest.fixture
def market(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_bytes(WEIGHTS)
    with Market(tmp_path) as market:
        yield market


@pytest.fixture
def paced(monkeypatch):
    """The size of each message that passes through an uplink."""
    sizes, wait_to_send = [], Uplink.wait_to_send

    def record(link, client, size_bytes, wanted):
        wait_to_send(link, client, size_bytes, wanted)
        sizes.append(size_bytes)

    monkeypatch.setattr(Uplink, "wait_to_send", record)
    return sizes


def publish(market, tmp_path, settings, **options):
    node = market.enter_context(Node(settings, [Service.MAINTAINER], listen="127.0.0.1", **options))
    node.serve([Publisher(market.folder(tmp_path / "model"), "model", settings)])
    return node


def test_a_capped_download_comes_in_steps_and_is_right(market, tmp_path, paced):
    publish(market, tmp_path, market.settings(upload_mbit=80))
    assert market.open().read(WHOLE) == WEIGHTS
    assert len(WEIGHTS) < sum(paced) < 1.01 * len(WEIGHTS)
    assert max(paced) < 500_010


def maintainer_of(market, settings, relayed=False):
    directory = market.enter_context(Directory(settings))
    [peer] = wait_until(lambda: [p for p in directory.peers("model") if len(p.endpoints) > 1])
    peer = replace(peer, endpoints=tuple(r for r in peer.endpoints if r.relayed == relayed))
    link = market.enter_context(closing(directory.connect(peer, Service.MAINTAINER)))
    request = ReadRangeRequest(root=peer.files[0].version.root, **WHOLE._asdict())
    return lambda: MaintainerStub(link.channel).ReadRange(request)


def test_every_stream_of_a_crowded_thin_uplink_hears_something(market, tmp_path):
    """A whole block would take over half a minute."""
    publish(market, tmp_path, market.settings(upload_mbit=0.256))
    clients = [maintainer_of(market, market.settings()) for _ in range(3)]
    streams = [read() for read in clients for _ in range(4)]
    for stream in streams:
        data = next(stream).data + next(stream).data
        assert data == WEIGHTS[: len(data)]
        assert len(data) <= 3200
    for stream in streams:
        stream.cancel()
        assert stream.code() == grpc.StatusCode.CANCELLED


@pytest.mark.parametrize("capped", ["the peer", "its tracker", "an origin that is both"])
def test_a_relayed_download_is_paced_once(market, tmp_path, paced, capped):
    settings = market.settings(upload_mbit=800)
    if capped == "the peer":
        publish(market, tmp_path, settings)
        host = market.tracker
    elif capped == "its tracker":
        settings = replace(settings, tracker=None)
        host = market.enter_context(Node(settings, [], listen="127.0.0.1", host_tracker=True))
        publish(market, tmp_path, market.settings(tracker=str(host.tracker)))
    else:
        host = publish(market, tmp_path, replace(settings, tracker=None), host_tracker=True)
    read = maintainer_of(market, market.settings(tracker=str(host.tracker)), relayed=True)
    assert b"".join(chunk.data for chunk in read()) == WEIGHTS
    assert len(WEIGHTS) < sum(paced) < 1.1 * len(WEIGHTS)


def link_to(holders, holder):
    directory = holders.enter_context(Directory(holders.settings()))
    [peer] = (peer for peer in directory.peers("model") if peer.key == holder.key)
    return holders.enter_context(closing(directory.connect(peer, Service.EXECUTOR)))


def test_a_large_result_trickles_in(holders):
    """The result is two seconds' worth. Sent in a burst, it would be seen at one or two sizes."""
    holder = holders.holder(upload_mbit=4)
    link = link_to(holders, holder)
    shape, call = holders.pack.experts.shape, random_call(holders.pack, MAX_ROWS_PER_CALL)
    codec, address = Codec(shape.width, shape.row_bytes), link.address
    result, seen = ExpertStub(link.channel).Exec.future(codec.encode_call(call)), set()

    def arrived():
        seen.add(sum(each.received_bytes for each in sockets.counters(address).values()))
        return result.done()

    wait_until(arrived)
    assert np.array_equal(
        codec.decode_sums(result.result(), call.row_count), LocalExperts(holders.pack).start(call)()
    )
    assert len({size_bytes // 100_000 for size_bytes in seen}) > 4


def test_a_result_that_is_given_up_while_it_waits_frees_its_ram(holders):
    """The garbage collector is off, since an idle executor may never run it."""
    holder, shape = holders.holder(upload_mbit=0.01), holders.pack.experts.shape
    request = Codec(shape.width, shape.row_bytes).encode_call(random_call(holders.pack, 512))
    stub, pool = (
        ExpertStub(link_to(holders, holder).channel),
        holder.executor._service._ram._replies,
    )
    gc.disable()
    try:
        streams = [stub.ExecStream(iter([request] * 2)) for _ in range(2)]
        wait_until(
            lambda: holder.executor.batcher._last_chatter and not holder.executor.batcher._rows
        )
        wait_until(lambda: pool._lent_bytes)
        for stream in streams:
            stream.cancel()
        wait_until(lambda: not pool._lent_bytes, "the RAM to come back", 30)
    finally:
        gc.enable()


@pytest.mark.system
def test_chats_that_share_a_capped_origin_get_the_local_reply(swarm, pack_dir):
    origin = swarm.serve("--model", pack_dir, "--upload-mbit", 4, "--metrics", 0)
    ways = [("--experts", "local"), ("--experts", "remote"), ("--spans", "always")]
    began = time.monotonic()
    with ThreadPoolExecutor() as threads:
        chats = [threads.submit(swarm.chat, "--tracker", origin.address, *w) for w in ways]
    elapsed_s, local = time.monotonic() - began, swarm.chat("--local", pack_dir)
    assert {chat.result()["logits_sha256"] for chat in chats} == {local["logits_sha256"]}
    assert {chat.result()["failovers"] for chat in chats} == {0}
    assert origin.metric("lumabri_maintainer_sent_bytes_total") < 4e6 / 8 * elapsed_s
