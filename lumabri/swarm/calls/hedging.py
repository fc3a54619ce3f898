"""The interceptor that duplicates a late call, and takes the first valid answer.

Every executor gives the same bits, so it does not matter which one wins.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from lumabri.rpc.status import Overloaded
from lumabri.rpc.streams import wait_for_any
from lumabri.swarm.calls.exec_channel import PendingShare
from lumabri.swarm.calls.shares import Rank, Share, ShareAnswer, deal
from lumabri.swarm.peers.divider import Divider
from lumabri.telemetry import Tally


class Hedging(grpc.UnaryUnaryClientInterceptor):
    """It goes nearest the channel."""

    def __init__(self, delay_s: float, divider: Divider, rank: Rank, tally: Tally) -> None:
        self._delay_s, self._divider, self._rank, self._tally = delay_s, divider, rank, tally

    def intercept_unary_unary(
        self, continuation: Callable[..., Any], client_call_details: Any, request: Any
    ) -> Any:
        send = partial(continuation, client_call_details)
        late_at = time.monotonic() + self._delay_s
        return _Race(send(request), late_at, partial(self._duplicate, send, request))

    def _duplicate(
        self, send: Callable[[Share[Any]], PendingShare], late: Share[Any]
    ) -> list[PendingShare]:
        """Other peers may each hold only a part of it. It is all sent again, or none of it is.

        If only this machine could do it, this raises, and the share fails over to here.
        """
        shares, missing = deal(
            self._divider, late.demand, lambda c: None if c is late.contact else self._rank(c)
        )
        if missing and not late.is_held_here:
            return []
        self._tally.add(hedges=1)
        if missing:
            raise Overloaded(f"{late.contact.name} was late")
        return list(map(send, shares))


class _Race:
    """The future of a hedged call. Whoever waits for it starts the duplicate, so no timer runs."""

    def __init__(
        self, first: PendingShare, late_at: float, duplicate: Callable[[], list[PendingShare]]
    ) -> None:
        self._first, self._late_at, self._duplicate = first, late_at, duplicate
        self._rivals: list[PendingShare] = []

    def result(self, timeout: float) -> list[ShareAnswer[Any]]:
        """Raises the first call's error, unless the duplicate answers."""
        deadline = time.monotonic() + timeout
        if not self._rivals:
            try:
                return self._first.result(min(self._late_at, deadline) - time.monotonic())
            except TimeoutError:
                if deadline < self._late_at:
                    raise
            try:
                self._rivals = self._duplicate()
            except Overloaded:
                self._first.cancel(late=True)
                raise
        while self._rivals:
            first, rivals = self._first.call, [rival.call for rival in self._rivals]
            running = [call for call in (first, *rivals) if not call.done()]
            first_won = first not in running and not first.exception()
            if first_won or any(call.exception() for call in rivals if call not in running):
                self._withdraw_rivals()
            elif all(call is first for call in running):
                self._first.cancel(late=True)
                return [answer for rival in self._rivals for answer in rival.result(0)]
            elif not wait_for_any(running, deadline - time.monotonic()):
                raise TimeoutError
        return self._first.result(deadline - time.monotonic())

    def cancel(self, *, late: bool) -> None:
        for pending in (self._first, *self._rivals):
            pending.cancel(late=late)

    def _withdraw_rivals(self) -> None:
        # They started later. Were they blamed, a peer could set its own checkers aside by
        # answering just after the delay.
        for rival in self._rivals:
            rival.cancel(late=False)
        self._rivals, self._duplicate = [], list
