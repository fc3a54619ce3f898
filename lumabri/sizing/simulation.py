"""The clock of a simulated swarm, which is the only part that is a model.

A machine takes a time for each byte of weights that it reads, and a call takes its trips, an
overhead, and its bytes on the links. Tokens choose their experts uniformly.
"""

import math
import random
import statistics
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from lumabri.bitset import Bitset
from lumabri.engine.generate.drafts.drafter import LEAST_MODEL_CHANCE
from lumabri.engine.generate.job import CHUNK_ROWS
from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import ENDS_FILE
from lumabri.engine.seams import EXACT_REWIND
from lumabri.limits import MAX_HANDOVER_BYTES
from lumabri.rpc.span_wire import Boundary
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import Link, Machine
from lumabri.sizing.view import SimulatedTable, divider_of, route_of
from lumabri.swarm.peers.divider import ExpertLoad
from lumabri.swarm.peers.division import PEER_COST_S
from lumabri.swarm.spans.pipeline import PIPELINE_ROWS
from lumabri.swarm.spans.plan import Leg

PROMPT_TOKENS = 2048

_DRAWS = 8  # A call to a layer's experts is averaged over this many.


def head_bytes(pack: Pack) -> int:
    """Of the embedding, a token reads only one row."""
    return pack.store.sizes[ENDS_FILE] // (2 - pack.family.tie_word_embeddings)


def token_bytes(pack: Pack) -> int:
    layers = range(pack.layer_count)
    return head_bytes(pack) + pack.dense_bytes(layers) + pack.active_bytes(layers)


def alone_tok_s(pack: Pack, machine: Machine) -> float:
    """With no swarm. Dense weights have the RAM first, and what is left over caches experts."""
    layers, layout = range(pack.layer_count), pack.experts
    dense = head_bytes(pack) + pack.dense_bytes(layers)
    cached = max(machine.ram_bytes - dense, 0) / sum(map(layout.file_bytes, layout.layers))
    dense_s = machine.read_s(dense, min(machine.ram_bytes / dense, 1))
    return 1 / (dense_s + machine.read_s(pack.active_bytes(layers), min(cached, 1)))


class _PassTime(NamedTuple):
    whole_s: float
    slowest_s: float  # This is of any one machine or link, so passes can follow at this pace.


class Simulation:
    """One conversation on donors that hold every expert."""

    def __init__(self, donors: Donors, chatter: Machine, link: Link, spans: str = "auto") -> None:
        self._donors, self._pack, self._chatter, self._link = donors, donors.pack, chatter, link
        self._table = SimulatedTable(donors, link)
        self._divider = divider_of(donors, self._table, chatter)
        self.route, hops = route_of(donors, self._table, chatter, link, spans)
        contacts = self._table.contacts
        self._forwarded = {
            leg
            for before, leg in pairwise(self.route)
            if before.remote and leg.remote
            if hops.saving_s(contacts[before.place], contacts[leg.place])
        }
        self._holders = sum(leg.remote for leg in self.route)
        here = [leg.layers for leg in self.route if not leg.remote]
        self._calling = [i for layers in here for i in layers if i in self._pack.experts.layers]
        self._dense_here_bytes = sum(self._pack.dense_bytes(layers) for layers in here)
        self.chatter_bytes = head_bytes(self._pack) + self._dense_here_bytes
        self.round_trips = self._holders - len(self._forwarded) + len(self._calling)

    def decode_tok_s(self) -> float:
        return 1 / self._pass(1).whole_s

    def drafted_tok_s(self, chance: float) -> float:
        """With a drafter of one layer, whose guesses are right this often."""
        layer_bytes = (token_bytes(self._pack) - head_bytes(self._pack)) / self._pack.layer_count
        guess_s = self._chatter.read_s(head_bytes(self._pack) + layer_bytes)
        depth = sum(chance**n >= LEAST_MODEL_CHANCE for n in range(1, EXACT_REWIND))
        riding = (
            sum(chance**n for n in range(guesses + 1))
            / (self._pass(1 + guesses).whole_s + guesses * guess_s)
            for guesses in range(depth + 1)
        )
        if not self._holders:
            return max(riding)
        plain = self._pass(1)
        pace_s = max(plain.slowest_s, guess_s, plain.whole_s / (depth + 1))
        return max(*riding, 1 / ((1 - chance) * plain.whole_s + chance * pace_s))

    def prompt_tok_s(self, tokens: int = PROMPT_TOKENS) -> float:
        rows = min(tokens, PIPELINE_ROWS if self._holders > 1 else CHUNK_ROWS)
        chunk = self._pass(rows)
        pace_s = chunk.slowest_s if self._holders > 1 else chunk.whole_s
        return tokens / (chunk.whole_s + (math.ceil(tokens / rows) - 1) * pace_s)

    def _pass(self, rows: int) -> _PassTime:
        link, own_bytes = self._link, self.chatter_bytes
        resident = min(self._chatter.ram_bytes / own_bytes, 1)
        own_s = self._chatter.read_s(own_bytes, resident, rows * self._dense_here_bytes)
        own_s += sum(self._experts_s(layer, rows) for layer in self._calling)
        whole_s, busy_s, up_bytes, down_bytes = own_s, [own_s], 0, 0
        for leg in (leg for leg in self.route if leg.remote):
            family, span_s = self._pack.family, self._span_s(leg, rows)
            entry, exit = (
                rows * Boundary(family, layer).row_bytes
                for layer in (leg.layers.start, leg.layers.stop)
            )
            whole_s += link.path_s(entry, exit) + link.wake_s + span_s
            if leg in self._forwarded and entry <= MAX_HANDOVER_BYTES:
                # One single trip takes the place of that back to the chatter, and out again.
                whole_s += link.hop_rtt_s / 2 - link.rtt_s - link.transfer_s(0, entry)
                busy_s.append(link.transfer_s(entry, 0))
            else:
                up_bytes += entry
            down_bytes += exit
            busy_s.append(span_s)
        links_s = link.transfer_s(up_bytes, 0), link.transfer_s(0, down_bytes)
        return _PassTime(whole_s, max(*busy_s, *links_s))

    def _span_s(self, leg: Leg, rows: int) -> float:
        donor, layout = self._donors.by_key[bytes.fromhex(leg.place)], self._pack.experts
        dense, active = self._pack.dense_bytes(leg.layers), self._pack.active_bytes(leg.layers)
        touched = (1 - (1 - layout.top_k / layout.count) ** rows) * layout.count / layout.top_k
        dense_s = donor.machine.read_s(dense, work_bytes=rows * dense)
        return dense_s + donor.experts_s(touched * active, rows * active)

    def _experts_s(self, layer: int, rows: int) -> float:
        draw = random.Random(layer)
        draws = range(_DRAWS if rows == 1 else 1)
        return statistics.mean(self._call_s(layer, rows, draw) for _ in draws) + self._link.wake_s

    def _call_s(self, layer: int, rows: int, draw: random.Random) -> float:
        """The wait for a layer's experts, whose executors work at the same time."""
        layout, size_bytes = self._pack.experts, self._pack.experts.extent(layer, 0).size
        picks = [Bitset(draw.sample(range(layout.count), layout.top_k)) for _ in range(rows)]
        load = ExpertLoad(layer, rows, Counter(expert for pick in picks for expert in pick))
        parts = self._divider.cover_experts(load, self._table.offers(layer)).portions
        compute_s, rows_sent = 0.0, 0
        for machine, experts, _ in parts:
            assert machine.peer
            key = machine.peer.key
            slots = [len(experts & pick) for pick in picks]
            work = len(experts) * size_bytes, sum(slots) * size_bytes
            compute_s = max(compute_s, self._donors.by_key[key].experts_s(*work))
            rows_sent += sum(map(bool, slots))
        sizes = rows_sent * layout.shape.row_bytes, rows_sent * 4 * layout.shape.width
        return self._link.path_s(*sizes) + compute_s + PEER_COST_S * (len(parts) - 1)
