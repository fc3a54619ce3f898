"""The clock of a simulated swarm, which is the only part that is a model.

A machine takes a time for each byte of weights that it reads, and a call takes its trips, its
software's time, and its bytes on the links. Tokens choose their experts uniformly.
"""

import math
from functools import cache
from typing import NamedTuple

from lumabri.engine.generate.drafts.drafter import LEAST_MODEL_CHANCE
from lumabri.engine.generate.job import CHUNK_ROWS
from lumabri.engine.pack import Pack
from lumabri.engine.seams import EXACT_REWIND
from lumabri.limits import MAX_HANDOVER_BYTES
from lumabri.rpc.span_wire import Boundary
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import Link, Machine
from lumabri.sizing.local_layers import LocalLayers, total
from lumabri.sizing.view import Chatter, View
from lumabri.swarm.peers.work import Work
from lumabri.swarm.spans.pipeline import PIPELINE_ROWS
from lumabri.swarm.spans.plan import Leg

PROMPT_TOKENS = 2048


def head_bytes(pack: Pack) -> int:
    return int(pack.slice_bytes[-1].sum())


def token_bytes(pack: Pack) -> int:
    layers = range(pack.layer_count)
    return head_bytes(pack) + pack.dense_bytes(layers) + pack.active_bytes(layers)


def alone(pack: Pack, machine: Machine) -> "Simulation":
    """With no swarm, and the model on its disk."""
    return Simulation(Donors(pack, are_near=True), Chatter(machine, has_model=True), Link(0))


def alone_tok_s(pack: Pack, machine: Machine) -> float:
    return alone(pack, machine).decode_tok_s()


class _PassTime(NamedTuple):
    whole_s: float
    slowest_s: float  # This is of any one machine or link, so passes can follow at this pace.
    round_trips: float


class Simulation:
    """One conversation. The donors hold every expert, unless the chatter has the model."""

    def __init__(self, donors: Donors, chatter: Chatter, link: Link) -> None:
        self._donors, self._pack, self._chatter, self._link = donors, donors.pack, chatter, link
        view = View(donors, chatter, link)
        self.route, self._forwarded = view.route, view.forwarded
        self._holders = sum(leg.remote for leg in self.route)
        self._here = [leg.layers for leg in self.route if not leg.remote]
        self.chatter_bytes = head_bytes(self._pack) + sum(map(self._pack.dense_bytes, self._here))
        self._local = LocalLayers(donors, chatter, link, view, self.chatter_bytes)
        self._pass = cache(self._time_pass)

    @property
    def round_trips(self) -> int:
        """For each token. Calls to several peers at once count as one, and so does a chain."""
        return round(self._pass(1).round_trips)

    def decode_tok_s(self) -> float:
        return 1 / self._pass(1).whole_s

    def drafted_tok_s(self, chance: float) -> float:
        """With a drafter of one layer, whose guesses are right this often."""
        layer_bytes = (token_bytes(self._pack) - head_bytes(self._pack)) / self._pack.layer_count
        guess_s = self._chatter.machine.dense_s(Work(head_bytes(self._pack) + layer_bytes, 1))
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

    def _time_pass(self, rows: int) -> _PassTime:
        """Guesses need the head for every row, and a prompt for one."""
        link, end = self._link, self._pack.layer_count
        head = self._local.run(range(end, end + 1), rows if rows <= EXACT_REWIND else 1)
        own_s, trips = total([head, *(self._local.run(layers, rows) for layers in self._here)])
        whole_s, busy_s, up_bytes, down_bytes = own_s, [own_s], 0, 0
        for leg in (leg for leg in self.route if leg.remote):
            family, span_s = self._pack.family, self._span_s(leg, rows)
            entry, exit = (
                rows * Boundary(family, layer).row_bytes
                for layer in (leg.layers.start, leg.layers.stop)
            )
            whole_s += link.path_s(entry, exit) + span_s
            if leg in self._forwarded and entry <= MAX_HANDOVER_BYTES:
                # One single trip takes the place of that back to the chatter, and out again.
                whole_s += link.hop_rtt_s / 2 - link.rtt_s - link.transfer_s(0, entry)
                busy_s.append(link.transfer_s(entry, 0))
            else:
                up_bytes, trips = up_bytes + entry, trips + 1
            down_bytes += exit
            busy_s.append(span_s)
        links_s = link.transfer_s(up_bytes, 0), link.transfer_s(0, down_bytes)
        return _PassTime(whole_s, max(*busy_s, *links_s), trips)

    def _span_s(self, leg: Leg, rows: int) -> float:
        donor, layout = self._donors.by_key[bytes.fromhex(leg.place)], self._pack.experts
        dense, active = self._pack.dense_bytes(leg.layers), self._pack.active_bytes(leg.layers)
        touched = (1 - (1 - layout.top_k / layout.count) ** rows) * layout.count / layout.top_k
        rest_s = len(leg.layers) * donor.machine.rest_s(rows)
        dense_s = donor.machine.dense_s(Work(dense, rows))
        return rest_s + dense_s + donor.experts_s(Work(touched * active, rows / touched))
