"""Deals a call's experts among the peers in the table."""

import time
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset
from lumabri.engine.seams import NO_EXPERT, ExpertCall
from lumabri.swarm.experts.choice import Holder, choose
from lumabri.swarm.experts.exec_channel import PendingExec, Share
from lumabri.swarm.peers.replica import Status
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.v1.expert_pb2 import ExecRequest

ALL_ROWS = slice(None)


class Router:
    """The only way from a call to a peer: first tries, failovers, hedges and audits alike."""

    def __init__(self, table: ReplicaTable, *, spread: bool, fall_back: bool) -> None:
        """A chatter that can `fall_back` on itself does that before it calls a stalled peer."""
        self._table = table
        self._spread = spread
        self._usable = [Status.READY, Status.LATE] + ([] if fall_back else [Status.STALLED])

    def plan(
        self, call: ExpertCall, avoid: Collection[str], statuses: Sequence[Status] = ()
    ) -> tuple[list[Share], int]:
        """The shares of `call`, and the set of its experts that no usable peer holds."""
        self._table.used_at = time.monotonic()
        needed, slots = demand(call)
        missing, shares = needed, []
        for status in statuses or self._usable:
            holders = (
                Holder(replica.id, experts, replica.pace.predict_s)
                for replica, experts in self._table.holders(call.layer)
                if replica.status is status and replica.id not in avoid
            )
            for peer, experts, predict_s in choose(missing, slots, holders, spread=self._spread):
                rows, part = (ALL_ROWS, call) if experts == needed else part_of(call, experts)
                shares.append(Share(peer, rows, part, predict_s(slots)))
                missing ^= experts
            if not missing:
                break
        return shares, missing

    def elsewhere(self, call: ExpertCall, avoid: Collection[str]) -> Sequence[Share]:
        shares, missing = self.plan(call, avoid)
        return () if missing else shares

    def auditors(self, call: ExpertCall, peer: str) -> Sequence[Share]:
        """A late peer is no auditor: were it frozen, the audits would pile up behind it."""
        shares, missing = self.plan(call, {peer}, [Status.READY])
        return () if missing else shares

    def send(self, peer: str, request: ExecRequest) -> PendingExec:
        return self._table.replicas[peer].send(request)

    def is_skewed(self, peer: str) -> bool:
        return self._table.replicas[peer].skewed

    def ban(self, peer: str) -> str:
        return self._table.ban(peer)


def demand(call: ExpertCall) -> tuple[int, int]:
    """The set of experts that a call needs, and how many of its slots are filled."""
    slots = call.experts.ravel().tolist()
    return Bitset({*slots} - {NO_EXPERT}).bits, len(slots) - slots.count(NO_EXPERT)


def part_of(call: ExpertCall, experts: int) -> tuple[NDArray[np.intp], ExpertCall]:
    """The call for a set of experts alone, and the rows that its sums belong to."""
    # One place past the last expert is false, and that is where NO_EXPERT, being -1, looks.
    is_member = Bitset.from_bits(experts).mask(int(call.experts.max()) + 2)
    return call.share(is_member[call.experts])
