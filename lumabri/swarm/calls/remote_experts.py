"""The Experts seam, over a swarm: one call per peer per layer, all peers at once."""

import logging
import time
from collections.abc import Callable
from functools import partial

from lumabri.engine.seams import ExpertCall, Experts, Sums
from lumabri.errors import Unavailable
from lumabri.swarm.calls.demands import ExpertDemand, Rows
from lumabri.swarm.calls.dispatch import Caller, Dispatch
from lumabri.swarm.calls.shares import add_up, shares_of, start_in_pieces
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.divider import ExpertLoad
from lumabri.swarm.peers.executors import set_aside
from lumabri.swarm.peers.waiting import LAST_PATIENCE_S, REPAIR_S, Stalled
from lumabri.telemetry import Notice

_log = logging.getLogger(__name__)

_Dispatch = Dispatch[ExpertDemand]


class RemoteExperts:
    """Its sums are unchecked.

    `own` takes a share of the experts that are on this disk, and fetches those that no peer can
    run. Without it, they are an error. With `fewest`, a call goes to as few machines as can be.
    """

    def __init__(self, caller: Caller, own: Experts | None, *, fewest: bool) -> None:
        self._caller, self._divider, self._own, self._fewest = caller, caller.divider, own, fewest
        self._executors, self._table = caller.executors, caller.executors.table
        self._falling_back = Notice(_log)

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        self._executors.layout.check(call)
        return start_in_pieces(call, self._executors.codec.max_rows, self._start)

    def close(self) -> None:
        """The connections belong to the table of peers."""

    def _start(self, demand: ExpertDemand) -> Callable[[], Sums]:
        divider, load = self._divider, demand.load()
        portions, here = divider.experts(load, fewest=self._fewest), divider.own.experts(load.layer)
        dispatch = Dispatch(demand, self._caller, here)
        dispatch.send(shares_of(portions, demand, here))
        own, mine, rest = None, None, demand.parts
        for machine, experts, _ in portions:
            rest -= experts
            if machine.peer is None:
                mine = experts
        dispatch.deal(rest)
        if mine:
            with dispatch:
                own = self._start_here(demand.only(mine), load._replace(experts=mine))
        return partial(self._finish, dispatch, own, time.perf_counter())

    def _start_here(
        self, demand: ExpertDemand, load: ExpertLoad
    ) -> Callable[[], tuple[Rows, Sums]]:
        assert self._own
        (rows, call), own = demand.as_call(), self._divider.own
        finish = self._own.start(call)

        def timed() -> tuple[Rows, Sums]:
            began, sums = time.perf_counter(), finish()
            compute_s = time.perf_counter() - began
            if own.expert_rate.is_due:
                own.record(own.expert_rate, load.work(self._executors.layout), compute_s)
            return rows, sums

        return timed

    def _finish(
        self, dispatch: _Dispatch, own: Callable[[], tuple[Rows, Sums]] | None, started_at: float
    ) -> Sums:
        rows = len(dispatch.demand.whole.rows)
        if (meanwhile := self._divider.own.meanwhile(rows)).is_due:
            meanwhile.add(time.perf_counter() - started_at)
        with dispatch:
            parts = [own()] if own else []
        dispatch.gather()
        if dispatch.missing:
            parts += self._make_up(dispatch)
        for answer in dispatch.answers:
            parts.append((answer.rows, answer.result))
        return add_up(parts, rows, self._executors.codec.width)

    def _make_up(self, dispatch: _Dispatch) -> list[tuple[Rows, Sums]]:
        """Wait for a peer that has the missing experts, and run here any that are still left."""
        since = time.monotonic()
        while self._lacks(dispatch) and self._await_executor(dispatch, since):
            dispatch.retry()
            dispatch.gather()
        if not dispatch.missing:
            return []
        rows, call = dispatch.demand.only(dispatch.missing).as_call()
        return [(rows, self._fall_back(dispatch, since).start(call)())]

    def _lacks(self, dispatch: _Dispatch) -> bool:
        """Whether some experts are neither answered nor on this disk."""
        layer = dispatch.demand.whole.layer
        return bool(dispatch.missing - self._divider.own.experts(layer))

    def _await_executor(self, dispatch: _Dispatch, since: float) -> bool:
        """Whether a peer became ready for some missing experts, while that was worth a wait."""

        def statuses() -> list[Status]:
            return [c.status for c in self._offering(dispatch) if c not in dispatch.rejections]

        def patience_s() -> float:
            limit_s = 0 if self._own or dispatch.rejections else REPAIR_S
            if any(status.is_promising for status in statuses()):
                limit_s = LAST_PATIENCE_S
            return limit_s - used_s

        used_s = time.monotonic() - since
        return patience_s() > 0 and self._table.wait(lambda: Status.READY in statuses(), patience_s)

    def _offering(self, dispatch: _Dispatch) -> list[Contact]:
        offers = self._table.offers(dispatch.demand.whole.layer)
        return [contact for contact, held in offers if held & dispatch.missing]

    def _fall_back(self, dispatch: _Dispatch, since: float) -> Experts:
        if not self._own:
            raise next(iter(dispatch.rejections.values()), None) or self._shortage(dispatch)
        if not self._lacks(dispatch):
            return self._own
        if time.monotonic() >= since + LAST_PATIENCE_S:  # Every later call would wait as long.
            for contact in self._offering(dispatch):
                if contact.status.takes_calls:
                    set_aside(contact, Stalled(f"{contact.name} has been too busy for too long"))
        self._falling_back.say(
            "no peer can run some of the experts; fetching those to run them here"
        )
        return self._own

    def _shortage(self, dispatch: _Dispatch) -> Unavailable:
        missing = dispatch.missing
        names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in missing.runs()]
        excuses = "".join(f" ({contact.excuse})" for contact in self._offering(dispatch)[:3])
        return Unavailable(
            f"no peer can run expert{'s' * (len(missing) > 1)} {', '.join(names)} of layer "
            f"{dispatch.demand.whole.layer}{excuses}; start a donor with `lumabri-server "
            "--join INVITATION --hold auto`, or use --experts auto to run them here"
        )
