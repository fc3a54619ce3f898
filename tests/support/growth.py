"""A model on its way from a checkpoint to a swarm, with the time and memory of each step."""

import statistics
import time
from contextlib import ExitStack, closing
from dataclasses import replace

from lumabri.bitset import Bitset
from lumabri.engine.fixture import real, write_fixture
from lumabri.engine.pack import Pack
from lumabri.engine.packing.plan import Plan
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import Dialer
from lumabri.rpc.invitation import Invitation
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import read_peer
from lumabri.swarm.weights.files import open_model
from lumabri.telemetry import Tally
from lumabri.tracker import wire
from lumabri.tracker.holdings import ExpertHolding, Offer, Service
from lumabri.tracker.placement import assign_experts
from lumabri.trust.keys import SecretKey
from lumabri.v1.tracker_pb2 import LocateRequest
from lumabri.v1.tracker_pb2_grpc import TrackerStub
from tests.support import footprint
from tests.support.hollow import HollowFolder, write_hollow_pack
from tests.support.nodes import register
from tests.support.swarm import Swarm, wait_until

WIDTHS = dict(hidden_size=1024, moe_intermediate_size=256)
KIMI = real.CONFIGS["Kimi-K3"]
DONOR_EXPERTS = 900  # 16 GB of Kimi K3's
LOCATES = 15
THREADS = {"LUMABRI_THREADS": ""}


class Trial(ExitStack):
    """Fills `figures`, whose names end in their units."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.figures = folder, {}
        self.swarm = self.enter_context(Swarm(folder))
        self.home, self.pack, self._key = folder / "origin", folder / "pack", folder / "operator"

    def run(self, name, *arguments, home=None):
        started = time.perf_counter()
        result = self.swarm.run(
            *arguments, home=home or self.home, env=THREADS, prefix=footprint.MEASURED
        )
        assert result.returncode == 0, result.stderr
        self._note(name, started, footprint.reported_peak_bytes(result.stderr))

    def publish(self):
        assert self.swarm.run("key", "--out", self._key).returncode == 0
        model, signature = ("--model", self.pack), self.folder / "signature"
        self.run("Sign", "sign", *model, "--key", f"{self._key}.key", "--out", signature)
        started = time.perf_counter()
        self.origin = self.swarm.serve(
            *model, "--signature", signature, home=self.home, env=THREADS
        )
        self._note("Origin's start", started, footprint.peak_bytes(self.origin.process.pid))
        started = time.perf_counter()
        donor = self.swarm.serve("--join", self.origin.invitation, "--hold", 4, env=THREADS)
        self._note(
            "Donor's start, with 4 experts", started, footprint.peak_bytes(donor.process.pid)
        )
        assert donor.stop() == 0

    def read_one_expert(self):
        """With an empty home. Returns an offer of the model's experts, with none held."""
        settings, tally = Settings(self.swarm.new_home(), tracker=self.origin.invitation), Tally()
        started = time.perf_counter()
        with (
            Directory(settings) as directory,
            closing(open_model(directory, None, settings, tally)) as mirror,
        ):
            layout = Pack(mirror).experts
            mirror.read(layout.extent(layout.layers[-1], layout.count - 1))
            self._note("Open, and read an expert", started)
        self.figures |= {
            "Pack, GB": mirror.manifest.size_bytes / 1e9,
            "Experts": len(layout.layers) * layout.count,
            "Manifest, KB": len(mirror.manifest.encoded) / 1e3,
            "Fetched for that, MB": tally.read().bytes_fetched / 1e6,
        }
        return ExpertHolding(mirror.version, Bitset(layout.layers), layout.count, Bitset())

    def place_and_locate(self, nothing, capacity):
        """Just enough donors join to cover the model."""
        count = -(-len(nothing.every_expert) // capacity)
        donors = {SecretKey.generate(): replace(nothing, capacity=capacity) for _ in range(count)}
        address = Address.parse(self.origin.address)
        dialer = Dialer(Settings(self.swarm.new_home()))
        link = self.enter_context(closing(dialer.tracker(Invitation(address, self.origin.key))))

        def beat(key, port=1):
            offer = Offer(ports={Service.EXECUTOR: port}, experts=(donors[key],))
            for assignment in register(link, key, offer).experts:
                share = wire.set_from_wire(assignment.share)
                donors[key] = replace(donors[key], held=share, claimed=share)

        def locate():
            reply = TrackerStub(link.channel).Locate(LocateRequest(model=nothing.version.name))
            self.figures["Locate, KB"] = reply.ByteSize() / 1e3
            return [read_peer(peer, address, address.host) for peer in reply.peers]

        def covered():
            for key in donors:
                beat(key)
            held = Bitset()
            for peer in locate():
                held |= peer.experts[0].held if peer.key != self.origin.key else Bitset()
            return held == nothing.every_expert

        self.figures["Donors"], started = count, time.perf_counter()
        wait_until(covered, "the donors to cover the model")
        self._note("Join, until all are listed", started)
        times_s = []
        for port in range(2, 2 + LOCATES):
            beat(next(iter(donors)), port)  # news, so that the tracker has no reply ready
            started = time.perf_counter()
            locate()
            times_s.append(time.perf_counter() - started)
        self.figures["Locate and decode, ms"] = statistics.median(times_s) * 1e3
        self.figures["Origin's peak by then, MB"] = (
            footprint.peak_bytes(self.origin.process.pid) / 1e6
        )

        started = time.perf_counter()
        assign_experts({key.public: replace(nothing, capacity=capacity) for key in donors})
        self._note("Place them all at once", started)

    def _note(self, name, started, peak_bytes=None):
        self.figures[f"{name}, s"] = time.perf_counter() - started
        if peak_bytes:
            self.figures[f"{name}, MB"] = peak_bytes / 1e6


def with_weights(folder, changes):
    checkpoint = write_fixture(folder / "checkpoint", "qwen3_moe", **changes)
    with Trial(folder) as trial:
        trial.figures["Checkpoint, GB"] = sum(f.stat().st_size for f in checkpoint.iterdir()) / 1e9
        trial.run("Pack", "pack", checkpoint, "--out", trial.pack)
        trial.publish()
        chat = "chat", "--tracker", trial.origin.invitation, "--prompt", "Hi", "--max-new", 1
        for name in ("Chatter's first token, cold", "And warm"):
            trial.run(name, *chat, home=folder / "chatter")
        trial.place_and_locate(trial.read_one_expert(), capacity=32)
        return trial.figures


def hollow(folder, config):
    with Trial(folder) as trial:
        write_hollow_pack(Plan(config, "q4", mxfp4=True), trial.pack)
        HollowFolder(trial.pack, trial.home).remember_hashes()
        trial.publish()
        trial.place_and_locate(trial.read_one_expert(), DONOR_EXPERTS)
        return trial.figures
