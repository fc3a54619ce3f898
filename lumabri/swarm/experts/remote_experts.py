"""The Experts seam, over a swarm: one call per peer per layer, all peers at once."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import grpc
import numpy as np

from lumabri.bitset import Bitset
from lumabri.engine.seams import ExpertCall, Experts, Sums
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.rpc.expert_wire import cut
from lumabri.rpc.status import Overloaded
from lumabri.settings import Settings
from lumabri.store.blocks import runs
from lumabri.swarm.experts.exec_channel import ExecChannel, Share, addressed_to
from lumabri.swarm.experts.hedging import Hedging
from lumabri.swarm.experts.router import ALL_ROWS, Router, demand, part_of
from lumabri.swarm.experts.verification import Verification
from lumabri.swarm.peers.audits import Audits
from lumabri.swarm.peers.costs import Timing, await_audits, charge
from lumabri.swarm.peers.replica import Replica, Status
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.telemetry import Tally
from lumabri.v1.expert_pb2 import ExecReply
from lumabri.v1.expert_pb2_grpc import ExpertStub

_log = logging.getLogger(__name__)

SILENCE_S = 2.5  # after this long without a reply, ask whether the peer is alive
LIVENESS_S = 1.5  # and wait this long for it to say so
REPAIR_S = 8.0  # the wait for a holder to appear, when the expert may not be fetched
PATIENCE_S = 60.0  # the wait for a peer that is alive, but busy, and the only holder

_THIN_LINK_BYTES_S = 250_000
_PROMISING = (Status.NEW, Status.SPARE, Status.LATE)


@dataclass(frozen=True)
class _Trail:
    """What has gone wrong with a call so far."""

    failed: frozenset[str] = frozenset()
    rejected: dict[str, BadInput] = field(default_factory=dict)  # by peers that called it malformed
    since: float | None = None


_FIRST_TRY = _Trail()


class RemoteExperts:
    """`local` settles failed audits. With `fall_back`, it also runs what no peer can."""

    def __init__(
        self,
        table: ReplicaTable,
        local: Experts,
        settings: Settings,
        tally: Tally,
        *,
        fall_back: bool,
    ) -> None:
        self.audits = Audits()
        self._table, self._local, self._tally = table, local, tally
        self._fall_back, self._fell_back = fall_back, False
        self._checks_all = settings.verify == 100  # then no unchecked result is ever used
        self._codec = codec = table.terms.codec
        self._router = router = Router(table, spread=settings.spread, fall_back=fall_back)

        interceptors: list[grpc.UnaryUnaryClientInterceptor] = []
        patience_s = SILENCE_S + LIVENESS_S
        if settings.hedge_ms:
            interceptors.append(Hedging(settings.hedge_ms / 1000, router, codec, tally))
            patience_s = min(patience_s, settings.hedge_ms / 1000 + 0.25)
        if settings.verify or settings.allow_codegen_skew:
            interceptors.append(
                Verification(settings.verify, patience_s, router, local, self.audits, codec, tally)
            )
        self._exec = ExpertStub(grpc.intercept_channel(ExecChannel(router), *interceptors)).Exec

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        self.audits.halt_if_disputed()
        self._table.terms.layout.check(call)
        pieces = cut(call, self._codec.max_rows)
        first = self._dispatch(next(pieces), _FIRST_TRY)

        def wait() -> Sums:
            sums = [first(), *(self._dispatch(piece, _FIRST_TRY)() for piece in pieces)]
            if self._checks_all:
                await_audits(self._tally, self.audits)
            return sums[0] if len(sums) == 1 else np.concatenate(sums)

        return wait

    def confirm(self) -> None:
        self.audits.confirm()

    def close(self) -> None:
        """Close the table first, which ends the audits in flight."""
        self.audits.close()

    def _dispatch(self, call: ExpertCall, trail: _Trail) -> Callable[[], Sums]:
        shares, missing = self._router.plan(call, trail.failed)
        sent_at = time.monotonic()
        futures: list[Any] = [
            self._exec.future(self._codec.encode_call(s.call), metadata=addressed_to(s.peer))
            for s in shares
        ]
        return partial(self._collect, call, shares, futures, missing, sent_at, trail)

    def _collect(
        self,
        call: ExpertCall,
        shares: list[Share],
        futures: list[Future[ExecReply]],
        missing: int,
        sent_at: float,
        trail: _Trail,
    ) -> Sums:
        parts, retries, timings = [], [], []
        blocked_at = time.monotonic()
        for share, future in zip(shares, futures, strict=True):
            try:
                reply = self._reply(share, future, sent_at, trail)
            except LumabriError as error:
                future.cancel()
                retries.append((share.rows, self._fail_over(share, error, trail)))
            else:
                parts.append((share.rows, self._codec.decode_sums(reply)))
                path_s = self._table.replicas[share.peer].pace.latency_s
                timings.append(Timing(reply.compute_us / 1e6, reply.queue_us / 1e6, path_s))
        if shares:
            rows_sent = sum(len(share.call.rows) for share in shares)
            charge(self._tally, rows_sent, timings, sent_at, blocked_at)
        if missing:
            orphan_rows, orphans = part_of(call, missing)
            parts.append((orphan_rows, self._rescue(orphans, trail)))
        parts += [(rows, wait()) for rows, wait in retries]

        if len(parts) == 1 and parts[0][0] is ALL_ROWS:
            return parts[0][1]
        total = np.zeros((len(call.rows), self._codec.width), np.int64)
        for rows, sums in parts:
            total[rows] += sums
        return total

    def _reply(
        self, share: Share, future: Future[ExecReply], sent_at: float, trail: _Trail
    ) -> ExecReply:
        """Wait for a peer for as long as that is the best course."""
        # A health check would queue behind a large call. Until that must have crossed the link,
        # a frozen peer is left to the connection's keepalive.
        size_bytes = len(share.call.rows) * (self._codec.row_bytes + 4 * self._codec.width)
        carried_at = sent_at + size_bytes / _THIN_LINK_BYTES_S
        timeout_s = carried_at + SILENCE_S - time.monotonic()
        while True:
            with suppress(TimeoutError):
                return future.result(timeout_s)
            replica = self._table.replicas[share.peer]
            frozen = not replica.is_alive(LIVENESS_S)
            with suppress(TimeoutError):
                return future.result(0)
            late_s = time.monotonic() - carried_at - 4 * share.expected_s
            if self._router.elsewhere(share.call, trail.failed | {share.peer}):
                hopeless = frozen or late_s > SILENCE_S + LIVENESS_S / 2
            else:
                hopeless = (frozen and self._fall_back) or late_s > PATIENCE_S
            if hopeless:
                error = Unavailable(f"{replica.name} did not answer in time")
                if frozen:
                    replica.strike(error)
                else:
                    replica.stalled()
                raise error
            timeout_s = LIVENESS_S / 2

    def _fail_over(self, share: Share, error: LumabriError, trail: _Trail) -> Callable[[], Sums]:
        self.audits.halt_if_disputed()  # the peer may have been cut off for lying
        rejected = trail.rejected
        if isinstance(error, BadInput):
            rejected = rejected | {share.peer: error}
        else:
            self._tally.add(failovers=1)
            if not isinstance(error, Overloaded):
                name = self._table.replicas[share.peer].name
                _log.warning("%s stopped answering; carrying on without it", name)
        since = trail.since or time.monotonic()
        return self._dispatch(share.call, _Trail(trail.failed | {share.peer}, rejected, since))

    def _rescue(self, call: ExpertCall, trail: _Trail) -> Sums:
        """Run experts that have no usable holder: wait for one, or fetch them, or give up."""
        needed, since = demand(call)[0], trail.since or time.monotonic()

        def held(*statuses: Status) -> int:
            return needed & self._table.covered(call.layer, statuses, trail.rejected)

        def left_s() -> float:
            at_once = self._fall_back or trail.rejected
            limit_s = PATIENCE_S if held(Status.READY, *_PROMISING) else 0 if at_once else REPAIR_S
            return since + limit_s - time.monotonic()

        while left_s() > 0 and not self._table.closed:
            if self._table.wait(lambda: held(Status.READY), min(left_s(), 0.1)):
                retry = replace(trail, failed=frozenset(trail.rejected), since=since)
                return self._dispatch(call, retry)()
        holders = [replica for replica, has in self._table.holders(call.layer) if has & needed]
        if not self._fall_back:
            raise next(iter(trail.rejected.values()), None) or _shortage(call, holders)
        if time.monotonic() >= since + PATIENCE_S:  # or every later call would wait as long
            for replica in holders:
                if replica.status in (Status.READY, Status.LATE):
                    replica.stalled()
        if not self._fell_back:
            self._fell_back = True
            _log.warning("no peer can run some of the experts; fetching those to run them here")
        return self._local.start(call)()


def _shortage(call: ExpertCall, holders: list[Replica]) -> Unavailable:
    needed = demand(call)[0]
    spans = runs(Bitset.from_bits(needed), longest=needed.bit_length())
    names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in spans]
    return Unavailable(
        f"no peer can run expert{'s' * (needed.bit_count() > 1)} {', '.join(names)} of layer "
        f"{call.layer}{''.join(map(_excuse, holders[:3]))}; start a donor with `lumabri-server "
        "--join ADDRESS --hold auto`, or use --experts auto to run them here"
    )


def _excuse(replica: Replica) -> str:
    why = replica.trouble if replica.status is Status.REFUSED else replica.status.value
    return f" ({replica.name}: {why})"
