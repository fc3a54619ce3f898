"""The clock for the layers that a simulated chatter runs, whose calls it divides with its peers.

The product's `Divider` says who gets what. How long that takes is worked out here, from the
hardware, and not taken from the divider's own prediction.
"""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from lumabri.bitset import Bitset
from lumabri.engine.seams import EXACT_REWIND
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import Link
from lumabri.sizing.view import Chatter, View, is_shared_expert
from lumabri.swarm.peers.divider import Divider, ExpertLoad
from lumabri.swarm.peers.work import Work, product_work

_DRAWN_ROWS = 64  # Calls to experts are drawn until all the layers together have had this many.


class Spent(NamedTuple):
    time_s: float = 0
    round_trips: float = 0


class Share(NamedTuple):
    """A peer's part of a call."""

    compute_s: float
    up_bytes: float
    down_bytes: float


def total(parts: Sequence[Spent]) -> Spent:
    return Spent(*map(sum, zip(*parts, strict=True)))


def call_s(link: Link, own_s: float, shares: Sequence[Share]) -> float:
    """The chatter sends to each peer in turn, does its own part, and then reads each reply."""
    cost, now_s, uplink_s, replies = link.call, 0.0, 0.0, []
    for compute_s, up_bytes, down_bytes in shares:
        now_s += cost.send_s + cost.byte_s * up_bytes
        uplink_s = max(uplink_s, now_s) + link.transfer_s(up_bytes, 0)
        serve_s = cost.serve_s + cost.byte_s * (up_bytes + down_bytes)
        replies.append((uplink_s + link.rtt_s + serve_s + compute_s, down_bytes))
    now_s, downlink_s = now_s + own_s, 0.0
    for ready_s, down_bytes in sorted(replies):
        downlink_s = max(downlink_s, ready_s) + link.transfer_s(0, down_bytes)
        now_s = max(now_s, downlink_s) + cost.receive_s + cost.byte_s * down_bytes
    return now_s


class LocalLayers:
    """The head counts as a layer after the last. `held_bytes` are the route's dense weights."""

    def __init__(
        self, donors: Donors, chatter: Chatter, link: Link, view: View, held_bytes: int
    ) -> None:
        self._donors, self._pack, self._chatter, self._link = donors, donors.pack, chatter, link
        self._view, self._held_bytes = view, held_bytes
        self._products: dict[Hashable, Spent] = {}  # These are for the pass being worked out.
        self._matrices = defaultdict[int, list[str]](list)
        for name, matrix in self._pack.matrices.items():
            self._matrices[matrix.layer].append(name)

    def run(self, layers: range, rows: int) -> Spent:
        """A chatter tries short passes both divided and not, and keeps to the quicker."""
        split = self._chatter.split
        ways = {split, "never"} if split == "auto" and rows <= EXACT_REWIND else {split}
        return min(self._run(self._view.divider(rows, way), layers, rows) for way in ways)

    def _run(self, divider: Divider, layers: range, rows: int) -> Spent:
        """Layers that are alike, and are held alike, are worked out once."""
        pack, table, kinds = self._pack, divider.table, defaultdict[Hashable, list[int]](list)
        for layer in layers:
            sizes = (pack.matrices[name].size_bytes for name in self._matrices[layer])
            held = ((contact, len(experts)) for contact, experts in table.offers(layer))
            key = pack.active_bytes([layer]), *sizes, *table.slice_offers(layer), *held
            kinds[key].append(layer)
        self._products, parts = {}, []
        for alike in kinds.values():
            draws = math.ceil(_DRAWN_ROWS / rows * len(alike) / len(layers))
            parts += [self._layer(divider, alike[0], rows, draws)] * len(alike)
        return total(parts)

    def _layer(self, divider: Divider, layer: int, rows: int, draws: int) -> Spent:
        pack, names = self._pack, self._matrices[layer]
        # The file has the true size of the matrices, whatever their formats.
        scale = int(pack.slice_bytes[layer].sum()) / sum(pack.matrices[n].size_bytes for n in names)
        shared = [name for name in names if is_shared_expert(name)]
        parts = [self._product(divider, name, rows, scale) for name in names if name not in shared]
        parts.append(Spent(self._chatter.machine.rest_s(rows) * (layer < pack.layer_count)))
        undisturbed = total([self._product(divider, name, rows, scale) for name in shared])
        if layer not in pack.experts.layers:
            return total([*parts, undisturbed])
        shared_bytes = scale * sum(pack.matrices[name].size_bytes for name in shared)
        shared_s = self._chatter.dense_s(Work(shared_bytes, rows), self._held_bytes)
        draw, layout = random.Random(layer), pack.experts
        slowdown = self._chatter.machine.experts.slowdown(rows * layout.top_k / layout.count)
        for _ in range(draws):
            own_s, shares = self._experts(divider, layer, rows, draw)
            busy = self._call(own_s + shared_s, shares, slowdown) if shares else None
            time_s, trips = busy or total([Spent(own_s), undisturbed])
            parts.append(Spent(time_s / draws, trips / draws))
        return total(parts)

    def _product(self, divider: Divider, name: str, rows: int, scale: float) -> Spent:
        matrix = self._pack.matrices[name]
        key = matrix.shape, scale * matrix.size_bytes, *divider.table.slice_offers(matrix.layer)
        if key not in self._products:
            self._products[key] = self._divided_product(divider, name, rows, scale)
        return self._products[key]

    def _divided_product(self, divider: Divider, name: str, rows: int, scale: float) -> Spent:
        matrix, own_s, shares = self._pack.matrices[name], 0.0, []
        division = divider.divide_product(name, rows, fewest=divider.split == "never")
        for machine, slices, _ in division.portions:
            for run in filter(matrix.shape.outputs, slices.runs()):
                work = product_work(self._pack.matrices.cut(name, run), rows)
                work = work._replace(read_bytes=scale * work.read_bytes)
                if machine.peer:
                    up_bytes = rows * len(matrix.shape.inputs(run)) * matrix.shape.row_bytes
                    compute_s = self._donors.by_key[machine.peer.key].machine.dense_s(work)
                    shares.append(Share(compute_s, up_bytes, work.wire_bytes - up_bytes))
                else:
                    own_s += self._chatter.dense_s(work, self._held_bytes)
        return self._call(own_s, shares, self._chatter.machine.dense.slowdown(rows))

    def _experts(
        self, divider: Divider, layer: int, rows: int, draw: random.Random
    ) -> tuple[float, list[Share]]:
        """The chatter's own time, and its peers' shares. Rows choose their experts uniformly."""
        layout, own_s, shares = self._pack.experts, 0.0, []
        picks = [draw.sample(range(layout.count), layout.top_k) for _ in range(rows)]
        load = ExpertLoad.of(layer, np.array(picks, np.int32), Bitset(chain(*picks)))
        offers, fewest = divider.table.offers(layer), divider.split == "never"
        for machine, experts, _ in divider.divide_experts(load, offers, fewest=fewest).portions:
            sent = rows - sum(map(set(experts).isdisjoint, picks))
            work = load._replace(rows=sent, experts=experts).work(layout)
            if machine.peer:
                up_bytes = sent * layout.shape.row_bytes
                compute_s = self._donors.by_key[machine.peer.key].experts_s(work)
                shares.append(Share(compute_s, up_bytes, work.wire_bytes - up_bytes))
            else:
                own_s += self._chatter.experts_s(work, self._pack)
        return own_s, shares

    def _call(self, own_s: float, shares: Sequence[Share], slowdown: float) -> Spent:
        """The `slowdown` lasts only while both the chatter and a peer work."""
        both_s = min(own_s, max((share.compute_s for share in shares), default=0))
        return Spent(call_s(self._link, own_s, shares) + (slowdown - 1) * both_s, bool(shares))
