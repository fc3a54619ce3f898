"""The role that runs experts and whole layers, for an origin and for a compute donor alike."""

import logging
import math
import mmap
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import grpc
from prometheus_client import Gauge

from lumabri import kernels
from lumabri.bitset import Bitset
from lumabri.engine.fingerprint import fingerprint_of
from lumabri.engine.pack import Pack
from lumabri.engine.run.device import open_workers
from lumabri.engine.run.products import LocalProducts
from lumabri.engine.run.read_speed import read_speed_bytes_s
from lumabri.kernels.awake import AWAKE
from lumabri.peer.compute import nearness
from lumabri.peer.compute.allotment import Allotment, extents_of
from lumabri.peer.compute.batcher import Batcher, rows_that_fit
from lumabri.peer.compute.budget import HoldOptions, spare_room
from lumabri.peer.compute.conversations import ConversationStore
from lumabri.peer.compute.expert_service import ExpertService
from lumabri.peer.compute.neighbours import Neighbours
from lumabri.peer.compute.ram_pool import CallRam
from lumabri.peer.compute.span_service import SpanService
from lumabri.peer.donor_disk import DonorDisk
from lumabri.routine import Routine
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent, Store
from lumabri.tracker.holdings import ExpertHolding, Service, beyond
from lumabri.trust.version import Version
from lumabri.v1.expert_pb2_grpc import add_ExpertServicer_to_server
from lumabri.v1.span_pb2_grpc import add_SpanServicer_to_server

log = logging.getLogger(__name__)

_HOLD_FEWER = "hold fewer experts, with --hold"

_HELD = Gauge("lumabri_executor_experts", "Experts that this executor runs.")
_RESIDENT = Gauge("lumabri_executor_experts_in_ram", "How many of those it has RAM for.")
_RAM = Gauge("lumabri_executor_ram_bytes", "The weights that it keeps in RAM.")


class _Share(NamedTuple):
    experts: Bitset = Bitset()
    run: Bitset = Bitset()  # the slices to hold of every dense matrix


class Executor:
    """A `Role`. It offers an expert or a slice only once it has loaded all of its share.

    `bring` is given the weights of each new share, and fetches them into the store.
    """

    service = Service.EXECUTOR

    def __init__(
        self,
        store: Store,
        version: Version,
        holding: HoldOptions,
        settings: Settings,
        earlier_keys: Collection[bytes] = (),
        bring: Callable[[Sequence[Extent]], None] | None = None,
    ) -> None:
        kernels.configure(settings.isa, settings.threads)
        AWAKE.is_allowed = settings.stay_awake
        self.version = version
        self._bring = bring or (lambda extents: store.fetch(*extents))
        self.pack = pack = Pack(store)
        layout = pack.experts
        self._disk = DonorDisk(store, settings, earlier_keys) if isinstance(store, Mirror) else None
        room = spare_room(settings, self._disk)
        is_near = settings.stripes and nearness.tracker_round_trip_s(settings) < nearness.NEAR_S
        speed_bytes_s = read_speed_bytes_s(pack, room.ram_bytes)
        allotment = Allotment(pack, version, holding, room, speed_bytes_s, is_near=is_near)
        self._allotment = allotment
        self._budget = limits = allotment.limits
        allowed, capacity, resident, *_ = limits
        self._expert_bytes = expert_bytes = layout.most_bytes(allowed)
        if self._disk:
            self._disk.reserve(expert_bytes[capacity] + limits.dense_bytes, _HOLD_FEWER)
        self._in_vram = room.vram_bytes // layout.shape.size_bytes
        self._streams_experts = streamed = capacity > resident + self._in_vram
        ram_bytes = expert_bytes[resident] if streamed else None
        self.workers = open_workers(pack, settings, ram_bytes, limits.dense_bytes)
        self.experts = self.workers.experts
        ram = CallRam(limits.call_bytes)
        pass_rows = partial(rows_that_fit, layout.shape, ram.expert_pass_bytes)
        self.batcher = Batcher(
            self.experts,
            pass_rows,
            self.workers.products or LocalProducts(pack),
            from_disk=streamed,
        )
        self.fingerprint = fingerprint_of(pack)
        self._service = ExpertService(pack, self.fingerprint, self.batcher, ram)
        conversations = ConversationStore(limits.conversation_bytes, settings.span_idle_s)
        neighbours, products = Neighbours(settings, version), self.workers.products
        self._spans = SpanService(
            pack, self.fingerprint, self.batcher, ram, conversations, neighbours, products
        )
        self.servicers: dict[Callable[[Any, grpc.Server], None], object] = {
            add_ExpertServicer_to_server: self._service,
            add_SpanServicer_to_server: self._spans,
        }
        # An origin that was asked for nothing serves at once, and reads nothing until it is called.
        self._preloads = bool(holding) and not streamed
        self._is_cold = not (holding or streamed)
        self._offer = replace(allotment.offer, fingerprint=self.fingerprint, streamed=streamed)
        self._share, self._reached = _Share(allotment.first_share, allotment.first_run), _Share()
        self._routine = Routine("executor")

    def attach(self, server: grpc.Server) -> None:
        for add_to_server, servicer in self.servicers.items():
            add_to_server(servicer, server)

    def start(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._routine.start(self._step)

    def holdings(self) -> list[ExpertHolding]:
        offer, share = self._offer, self._share
        claimed = share.experts if offer.capacity or share.experts != offer.held else Bitset()
        run = share.run if offer.capacity else Bitset()
        return [replace(offer, version=self.version, claimed=claimed, claimed_slices=run)]

    def relabel(self, version: Version) -> None:
        """Offer the same files under another signature. Nothing is loaded again."""
        self.version = version

    def assign(self, root: bytes, share: Bitset, slices: Bitset) -> None:
        # The tracker is not trusted with the budget.
        fits = share <= self._budget.allowed and len(share) <= self._offer.capacity
        assigned = _Share(share, slices.lowest(self._offer.most_slices))
        if root == self.version.root and fits and share and assigned != self._share:
            self._share = assigned
            self._routine.wake()

    def ready(self) -> bool:
        self._routine.check()
        return bool(self._share.experts) and self._reached == self._share

    def close(self) -> None:
        self._routine.stop()
        self._service.held, self._service.slices = {}, Bitset()
        self._spans.close()
        self.batcher.close()
        self.workers.close()
        if self._disk:
            self._disk.close()

    def _step(self) -> None:
        if isinstance(store := self.pack.store, Folder):
            store.check_unchanged(*store.sizes)  # they are mapped, so a change would go unnoticed
        if self._share != self._reached:
            self._move_to(self._share)
        if self._is_cold and self.batcher.called_at > -math.inf:
            self._is_cold = False
            self._warm_up()

    def _warm_up(self) -> None:
        """A first use is ten times slower, so a chatter that times one makes no second."""
        for layer, experts in self._by_layer(self._offer.held).items():
            if not self._routine.stopped:
                self.experts.load(layer, list(experts))
        for extent in extents_of(self.pack, self._offer.slices):
            if not self._routine.stopped:
                self._load([extent])
        if self.workers.products and not self._routine.stopped:
            self.workers.products.load(self._offer.slices)

    def _move_to(self, share: _Share) -> None:
        """Let go before loading, so that the budget holds throughout."""
        pack, old = self.pack, self._offer
        whole = self._allotment.whole_layers(share.experts)
        slices = self._allotment.slices(whole, share.run)
        self._publish(old.held & share.experts, old.slices & slices)
        for layer, experts in self._by_layer(old.held - share.experts).items():
            self.experts.unload(layer, list(experts))
        for extent in extents_of(pack, old.slices - slices):
            pack.store.release(extent)
        if self.workers.products and old.slices - slices:
            self.workers.products.unload()

        # A whole layer is fetched as one file, and read when it is first used.
        sliced = beyond(slices, whole.offered)
        if self._disk:
            layout = pack.experts
            extents = [layout.extent(*divmod(number, layout.count)) for number in share.experts]
            extents += (*map(pack.dense_extent, whole.offered), *extents_of(pack, sliced))
            self._disk.make_room(extents, _HOLD_FEWER)
            self._bring(extents)
            self._disk.drop_old_versions()
        if self._preloads:
            for layer, experts in self._by_layer(share.experts - old.held).items():
                self.experts.load(layer, list(experts))
            self._load(list(extents_of(pack, sliced - old.slices)))
            if self.workers.products:
                self.workers.products.load(slices)
        self._publish(share.experts, slices)
        if share.experts != old.held:
            self._log_experts(share.experts)
        if slices != old.slices:
            self._log_slices(slices, whole.resident)
        self._reached = share

    def _load(self, extents: Sequence[Extent]) -> None:
        store = self.pack.store
        store.check(*extents)
        for extent in extents:
            bytes(store.map(extent)[:: mmap.PAGESIZE])  # This touches each page.

    def _log_slices(self, slices: Bitset, whole: Bitset) -> None:
        log.info(
            "holding %.0f%% of the dense weights (%.2f GB): %d layers whole, and %d slices of "
            "others and of the head; this machine reads %.1f GB/s, and %s",
            100 * len(slices) / self.pack.slice_bytes.size,
            self.pack.bytes_of_slices(slices) / 1e9,
            len(whole),
            len(beyond(slices, whole)),
            self._offer.speed_bytes_s / 1e9,
            "asks for whole layers" if self._offer.wants_spans else "takes stripes",
        )

    def _log_experts(self, share: Bitset) -> None:
        layout = self.pack.experts
        resident = min(max(len(share) - self._in_vram, 0), self._budget.resident)
        log.info(
            "running %d of %d experts, in %d layers, with up to %d (%.2f GB) in RAM; "
            "dense weights get %.2f GB, conversations %.2f GB and calls %.2f GB",
            len(share),
            len(layout.layers) * layout.count,
            len(self._service.held),
            resident,
            self._expert_bytes[resident] / 1e9,
            self._budget.dense_bytes / 1e9,
            self._budget.conversation_bytes / 1e9,
            self._budget.call_bytes / 1e9,
        )

    def _publish(self, held: Bitset, slices: Bitset) -> None:
        whole = self._allotment.whole_layers(held)
        self._spans.offer(*whole)
        self._service.held = self._by_layer(held)
        streamed = self._streams_experts or whole.offered != whole.resident
        resident = min(len(held), self._budget.resident + self._in_vram)
        ram_bytes = self.pack.experts.most_bytes(held)[resident]
        ram_bytes += sum(self.pack.dense_extent(layer).size for layer in whole.resident)
        ram_bytes += self.pack.bytes_of_slices(beyond(slices, whole.resident))
        self._service.slices = slices
        self._offer = replace(
            self._offer,
            slices=slices,
            held=held,
            whole_layers=whole.offered,
            streamed=streamed,
            resident=resident,
            ram_bytes=ram_bytes,
        )
        _HELD.set(len(held))
        _RESIDENT.set(resident)
        _RAM.set(ram_bytes)
        self._changed()

    def _by_layer(self, experts: Bitset) -> dict[int, Bitset]:
        return replace(self._offer, held=experts).by_layer(self.pack.experts.layers)
