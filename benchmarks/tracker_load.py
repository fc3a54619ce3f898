"""One tracker under 2,000 simulated donors of a model with 82,000 experts, with churn.

A donor does to the tracker all that a real one does. Over a TLS connection of its own, it
registers, reports its share as held, listens at the relay, pings, and follows `Locate`. The donors
share one process. Another plays a newly arrived chatter, and times requests for the whole list.
"""

import asyncio
import multiprocessing
import random
import re
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from grpc import aio, ssl_channel_credentials

from lumabri.bitset import Bitset
from lumabri.limits import MAX_MESSAGE_BYTES
from lumabri.machine import allow_many_connections
from lumabri.rpc import tls
from lumabri.rpc.dialer import Dialer
from lumabri.rpc.invitation import Invitation
from lumabri.settings import Settings
from lumabri.tracker import registration, wire
from lumabri.tracker.client import CALL_TIMEOUT_S
from lumabri.tracker.holdings import ExpertHolding, Offer, Service
from lumabri.tracker.service import BEATS_PER_LEASE, HEARTBEAT_S
from lumabri.trust.keys import SecretKey
from lumabri.v1.relay_pb2 import ListenRequest
from lumabri.v1.relay_pb2_grpc import RelayStub
from lumabri.v1.tracker_pb2 import LocateRequest
from lumabri.v1.tracker_pb2_grpc import TrackerStub
from tests.support.nodes import version
from tests.support.swarm import Swarm

LAYERS, PER_LAYER, CAPACITY = 92, 896, 128
JOINS_PER_S, MEASURED_S = 25, 45
CHURN_PER_S = 4
LOCATES_PER_S = 20

FINGERPRINT = dict(family="kimi_k3", numerics="1", format="q4", isa="avx2", compiler="gcc 12.2.0")
FINGERPRINT |= dict(root="0" * 64, digest="0" * 64)
EMPTY = ExpertHolding(version(), Bitset.below(LAYERS), PER_LAYER, Bitset(), FINGERPRINT, CAPACITY)
EMPTY = replace(EMPTY, speed_bytes_s=25 * 10**9, most_slices=1)  # Stripes cost the tracker most.
OPTIONS = (
    ("grpc.ssl_target_name_override", tls.SERVER_NAME),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 7500),
    ("grpc.http2.max_pings_without_data", 0),
)


class Donor:
    def __init__(self, tracker, credentials, tasks):
        self._channel = aio.secure_channel(str(tracker.address), credentials, OPTIONS)
        self._stub, self._tracker_key = TrackerStub(self._channel), tracker.pin
        self._identity, self._nonce = SecretKey.generate(), b""
        self.joined = asyncio.Event()
        self._tasks = [tasks.create_task(job) for job in (self._beat(), self._follow())]

    async def leave(self, politely):
        # The connection lasts as long as its calls' objects, which a task kept here would hold.
        while self._tasks:
            self._tasks.pop().cancel()
        if politely:
            await self._register(b"")
        await self._channel.close()

    async def _beat(self):
        share, offer, knocks = b"", _offer(b""), None
        while True:
            reply = await self._register(offer)
            self.joined.set()
            if knocks is None or knocks.done():
                request = ListenRequest(peer_key=self._identity.public, ticket=reply.relay_ticket)
                knocks = RelayStub(self._channel).Listen(request)
            if reply.experts and share != (share := reply.experts[0].share):
                offer = _offer(share)
            else:
                await asyncio.sleep(reply.heartbeat_ms / 1e3)

    async def _register(self, offer):
        while True:
            request = registration.sign(self._identity, self._nonce, self._tracker_key, offer)
            reply = await self._stub.Register(request, timeout=CALL_TIMEOUT_S)
            self._nonce = reply.nonce
            if reply.accepted:
                return reply

    async def _follow(self):
        request = LocateRequest(model="tiny", accepts_partial=True)
        while True:
            reply = await self._stub.Locate(request, timeout=CALL_TIMEOUT_S)
            request.known_revision, pause_s = reply.revision, reply.refresh_ms / 1e3
            del reply  # 2,000 whole lists would fill the memory
            await asyncio.sleep(pause_s)


def _offer(share):
    experts = wire.set_from_wire(share)
    holding = replace(EMPTY, held=experts, claimed=experts)
    offer = Offer(ports={Service.EXECUTOR: 1}, experts=(holding,))
    return wire.offer_to_wire(offer).SerializeToString()


def run_donors(tracker, count):
    """Until it is killed, or any donor's call fails. Half of those who leave say no goodbye."""

    async def run():
        credentials, rng = ssl_channel_credentials(tls.authority_pem(tracker.pin)), random.Random(0)
        async with asyncio.TaskGroup() as tasks:
            donors = []
            while len(donors) < count:
                donors.append(Donor(tracker, credentials, tasks))
                await asyncio.gather(donors[-1].joined.wait(), asyncio.sleep(1 / JOINS_PER_S))
            while True:
                await asyncio.sleep(1 / CHURN_PER_S)
                tasks.create_task(donors.pop(rng.randrange(count)).leave(rng.random() < 0.5))
                donors.append(Donor(tracker, credentials, tasks))

    allow_many_connections()
    asyncio.run(run())


def measure(server, locate):
    """A request is timed from when it was due, so a stall counts against all that it delays."""

    def calls():
        methods = ("Register", "Locate")
        return [server.metric(f'lumabri_rpc_calls_total{{method="Tracker/{m}"}}') for m in methods]

    process, times_s, listed, before = psutil.Process(server.process.pid), [], [], calls()
    process.cpu_percent()
    psutil.cpu_percent()
    started_s = time.monotonic()
    for number in range(MEASURED_S * LOCATES_PER_S):
        due_s = started_s + number / LOCATES_PER_S
        time.sleep(max(0, due_s - time.monotonic()))
        reply = locate()
        times_s.append(time.monotonic() - due_s)
        listed.append(len(reply.peers))
    elapsed_s, cpu_percent = time.monotonic() - started_s, process.cpu_percent()
    machine_percent = psutil.cpu_percent() * psutil.cpu_count()
    rates = [(now - then) / elapsed_s for now, then in zip(calls(), before, strict=True)]
    joined = re.findall(r"peer (\w+) joined", server.log())
    covered = Bitset()
    for peer in reply.peers:
        covered |= wire.set_from_wire(peer.offer.experts[0].held)
    return {
        "peers listed": f"{min(listed)} to {max(listed)}",
        "leases lost": f"{len(joined) - len(set(joined))} by donors that were still there",
        "experts listed": f"{len(covered)} of {LAYERS * PER_LAYER}",
        "calls a second": "{:.0f} Register, {:.0f} Locate".format(*rates),
        "whole list": f"{reply.ByteSize() / 1e3:.0f} KB, asked for {len(times_s)} times",
        "Locate, median": f"{np.median(times_s) * 1e3:.1f} ms",
        "Locate, p99": f"{np.percentile(times_s, 99) * 1e3:.1f} ms",
        "Locate, slowest": f"{max(times_s) * 1e3:.1f} ms",
        "tracker's CPU": f"{cpu_percent:.0f}% of a core",
        "machine's CPU": f"{machine_percent:.0f}% of a core, with the donors and any other work",
        "tracker's memory": f"{process.memory_info().rss / 1e6:.0f} MB",
        "tracker's threads": process.num_threads(),
    }


def main(count=2000):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Swarm(folder)).serve("--tracker-only", "--metrics", 0)
        tracker = Invitation.parse(server.invitation)
        link = stack.enter_context(closing(Dialer(Settings(folder)).tracker(tracker)))
        spawn = multiprocessing.get_context("spawn")
        (donors := spawn.Process(target=run_donors, args=(tracker, count))).start()
        stack.callback(donors.join)
        stack.callback(donors.kill)

        def locate():
            assert donors.is_alive(), "a donor's call failed"
            return TrackerStub(link.channel).Locate(LocateRequest(model="tiny"))

        while len(locate().peers) < count:
            time.sleep(1)
        # Only after a whole lease do those who left in silence expire as fast as they go.
        time.sleep(BEATS_PER_LEASE * max(HEARTBEAT_S, locate().refresh_ms / 1e3))
        rows = measure(server, locate)
    print("\n".join(f"{name:<19}{value}" for name, value in rows.items()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
