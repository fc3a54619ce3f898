"""The Experts seam, over a swarm: one call per peer per layer, all peers at once."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from lumabri.engine.seams import ExpertCall, Experts, Sums
from lumabri.errors import Unavailable
from lumabri.settings import Settings
from lumabri.store.blocks import runs
from lumabri.swarm.experts.dispatch import Dispatch
from lumabri.swarm.experts.exec_channel import ExecChannel
from lumabri.swarm.experts.hedging import Hedging
from lumabri.swarm.experts.shares import Demand, add_up, start_in_pieces
from lumabri.swarm.experts.verification import Verification
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.executors import Executors, set_aside
from lumabri.swarm.peers.waiting import LAST_PATIENCE_S, REPAIR_S, Stalled
from lumabri.telemetry import Notice, Tally
from lumabri.v1.expert_pb2_grpc import ExpertStub

_log = logging.getLogger(__name__)


class RemoteExperts:
    """Its sums are unchecked, and `verification` has the claims behind them.

    What no peer can run goes to `fallback`, or is an error without one.
    """

    def __init__(
        self, executors: Executors, fallback: Experts | None, settings: Settings, tally: Tally
    ) -> None:
        self.verification = Verification(settings.verify, tally)
        self._executors, self._table, self._fallback = executors, executors.table, fallback
        self._falling_back = Notice(_log)
        # A chatter that can run an expert itself does that before it calls a stalled peer.
        ranks = {Status.READY: 0, Status.LATE: 1, Status.STALLED: None if fallback else 2}

        def rank(contact: Contact) -> int | None:
            return ranks.get(contact.status)

        interceptors: list[grpc.UnaryUnaryClientInterceptor] = [self.verification]
        if settings.hedge_ms:
            interceptors.append(Hedging(settings.hedge_ms / 1000, self._table, rank, tally))
        stub: Any = ExpertStub(grpc.intercept_channel(ExecChannel(executors), *interceptors))
        self._dispatch = partial(
            Dispatch,
            rank=rank,
            send=stub.Exec.future,
            executors=executors,
            tally=tally,
            spread=settings.spread,
        )

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        self._executors.layout.check(call)
        return start_in_pieces(call, self._executors.codec.max_rows, self._start)

    def close(self) -> None:
        """The connections belong to the table of peers."""

    def _start(self, demand: Demand) -> Callable[[], Sums]:
        return partial(self._finish, self._dispatch(demand))

    def _finish(self, dispatch: Dispatch) -> Sums:
        dispatch.gather()
        since = time.monotonic()
        while dispatch.missing and self._await_executor(dispatch, since):
            dispatch.retry()
            dispatch.gather()
        parts = [(answer.rows, answer.sums) for answer in dispatch.answers]
        if dispatch.missing:
            rows, call = dispatch.demand.only(dispatch.missing).as_call()
            parts.append((rows, self._fall_back(dispatch, since).start(call)()))
        return add_up(parts, len(dispatch.demand.whole.rows), self._executors.codec.width)

    def _await_executor(self, dispatch: Dispatch, since: float) -> bool:
        """Whether a peer became ready for some missing experts, while that was worth a wait."""

        def statuses() -> list[Status]:
            return [c.status for c in self._offering(dispatch) if c not in dispatch.rejections]

        def patience_s() -> float:
            limit_s = 0 if self._fallback or dispatch.rejections else REPAIR_S
            if any(status.is_promising for status in statuses()):
                limit_s = LAST_PATIENCE_S
            return limit_s - used_s

        used_s = time.monotonic() - since
        return patience_s() > 0 and self._table.wait(lambda: Status.READY in statuses(), patience_s)

    def _offering(self, dispatch: Dispatch) -> list[Contact]:
        offers = self._table.offers(dispatch.demand.whole.layer)
        return [contact for contact, held in offers if held & dispatch.missing]

    def _fall_back(self, dispatch: Dispatch, since: float) -> Experts:
        if not self._fallback:
            raise next(iter(dispatch.rejections.values()), None) or self._shortage(dispatch)
        if time.monotonic() >= since + LAST_PATIENCE_S:  # Every later call would wait as long.
            for contact in self._offering(dispatch):
                if contact.status.takes_calls:
                    set_aside(contact, Stalled(f"{contact.name} has been too busy for too long"))
        self._falling_back.say(
            "no peer can run some of the experts; fetching those to run them here"
        )
        return self._fallback

    def _shortage(self, dispatch: Dispatch) -> Unavailable:
        missing = dispatch.missing
        spans = runs(missing, longest=missing.end)
        names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in spans]
        excuses = "".join(f" ({contact.excuse})" for contact in self._offering(dispatch)[:3])
        return Unavailable(
            f"no peer can run expert{'s' * (len(missing) > 1)} {', '.join(names)} of layer "
            f"{dispatch.demand.whole.layer}{excuses}; start a donor with `lumabri-server "
            "--join INVITATION --hold auto`, or use --experts auto to run them here"
        )
