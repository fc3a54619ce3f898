"""The role that runs experts and whole layers, for an origin and for a compute donor alike."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from prometheus_client import Gauge

from lumabri import kernels
from lumabri.bitset import Bitset
from lumabri.engine.fingerprint import fingerprint_of
from lumabri.engine.pack import Pack
from lumabri.engine.run.device import open_workers, stays_on_processor
from lumabri.engine.run.products import LocalProducts
from lumabri.peer.compute.batcher import Batcher, rows_that_fit
from lumabri.peer.compute.budget import (
    HoldOptions,
    WholeLayers,
    budget,
    dense_costs,
    spare_room,
    whole_layers,
)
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
from lumabri.tracker.holdings import ExpertHolding, Service
from lumabri.trust.version import Version
from lumabri.v1.expert_pb2_grpc import add_ExpertServicer_to_server
from lumabri.v1.span_pb2_grpc import add_SpanServicer_to_server

log = logging.getLogger(__name__)

_HOLD_FEWER = "hold fewer experts, with --hold"

_HELD = Gauge("lumabri_executor_experts", "Experts that this executor runs.")
_RESIDENT = Gauge("lumabri_executor_experts_in_ram", "How many of those it has RAM for.")
_RAM = Gauge("lumabri_executor_ram_bytes", "The weights that it keeps in RAM.")


class Executor:
    """A `Role`. It offers an expert only once it has loaded all of its share.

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
        self.version = version
        self._bring = bring or (lambda extents: store.fetch(*extents))
        self.pack = pack = Pack(store)
        layout = pack.experts
        self._disk = DonorDisk(store, settings, earlier_keys) if isinstance(store, Mirror) else None
        room = spare_room(settings, self._disk)
        self._room = room = room._replace(vram_bytes=0) if stays_on_processor(layout) else room
        self._budget = limits = budget(holding, layout, room, dense_costs(pack))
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
            self.experts, pass_rows, self.workers.products or LocalProducts(pack)
        )
        self.fingerprint = fingerprint_of(pack)
        self._service = ExpertService(pack, self.fingerprint, self.batcher, ram)
        conversations = ConversationStore(limits.conversation_bytes, settings.span_idle_s)
        self._spans = SpanService(
            pack, self.fingerprint, self.batcher, ram, conversations, Neighbours(settings, version)
        )
        self.servicers: dict[Callable[[Any, grpc.Server], None], object] = {
            add_ExpertServicer_to_server: self._service,
            add_SpanServicer_to_server: self._spans,
        }
        # An origin that was asked for nothing serves at once, and reads experts on first use.
        self._preloads = bool(holding) and not streamed
        placed = capacity < len(allowed)
        self._offer = ExpertHolding(
            version,
            layers=Bitset(layout.layers),
            per_layer=layout.count,
            held=Bitset(),
            fingerprint=self.fingerprint,
            capacity=capacity if placed else 0,
            allowed=allowed if placed and (holding.layers or holding.stride) else Bitset(),
            streamed=streamed,
        )
        self._share = Bitset() if placed else allowed
        self._loaded = Bitset()
        self._routine = Routine("executor")

    def attach(self, server: grpc.Server) -> None:
        for add_to_server, servicer in self.servicers.items():
            add_to_server(servicer, server)

    def start(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._routine.start(self._step)

    def holdings(self) -> list[ExpertHolding]:
        offer = self._offer
        loading = self._share != offer.held
        claimed = self._share if offer.capacity or loading else Bitset()
        return [replace(offer, version=self.version, claimed=claimed)]

    def relabel(self, version: Version) -> None:
        """Offer the same files under another signature. Nothing is loaded again."""
        self.version = version

    def assign(self, root: bytes, share: Bitset) -> None:
        # The tracker is not trusted with the budget.
        fits = share <= self._budget.allowed and len(share) <= self._offer.capacity
        if root == self.version.root and fits and share and share != self._share:
            self._share = share
            self._routine.wake()

    def ready(self) -> bool:
        self._routine.check()
        return bool(self._share) and self._offer.held == self._share

    def close(self) -> None:
        self._routine.stop()
        self._service.held = {}
        self._spans.close()
        self.batcher.close()
        self.workers.close()
        if self._disk:
            self._disk.close()

    def _step(self) -> None:
        if isinstance(store := self.pack.store, Folder):
            store.check_unchanged(*store.sizes)  # they are mapped, so a change would go unnoticed
        if self._share != self._offer.held:
            self._move_to(self._share)

    def _move_to(self, share: Bitset) -> None:
        """Let go before loading, so that the budget holds throughout."""
        self._publish(self._offer.held & share)
        for layer, experts in self._by_layer(self._loaded - share).items():
            self.experts.unload(layer, list(experts))
        self._loaded = share

        layout, wanted = self.pack.experts, self._by_layer(share - self._offer.held)
        if self._disk:
            extents = [layout.extent(*divmod(number, layout.count)) for number in share]
            extents += map(self.pack.dense_extent, self._whole_layers(share).offered)
            self._disk.make_room(extents, _HOLD_FEWER)
            self._bring(extents)
            self._disk.drop_old_versions()
        for layer, experts in wanted.items() if self._preloads else ():
            self.experts.load(layer, list(experts))
        self._publish(share)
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

    def _publish(self, held: Bitset) -> None:
        whole = self._whole_layers(held)
        self._spans.offer(*whole)
        self._service.held = self._by_layer(held)
        streamed = self._streams_experts or whole.offered != whole.resident
        resident = min(len(held), self._budget.resident + self._in_vram)
        ram_bytes = self.pack.experts.most_bytes(held)[resident]
        ram_bytes += sum(self.pack.dense_extent(layer).size for layer in whole.resident)
        sliced = [*whole.resident]
        sliced += [len(sliced)] if len(sliced) == self.pack.layer_count else []
        slices = Bitset(layer * kernels.SLICES + n for layer in sliced for n in kernels.EVERY_SLICE)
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

    def _whole_layers(self, held: Bitset) -> WholeLayers:
        return whole_layers(self.pack, self._by_layer(held), self._room, self._budget)

    def _by_layer(self, experts: Bitset) -> dict[int, Bitset]:
        return replace(self._offer, held=experts).by_layer(self.pack.experts.layers)
