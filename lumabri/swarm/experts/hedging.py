"""The interceptor that duplicates a late call, and takes the first valid answer.

Every replica gives the same bits, so it does not matter which one wins.
"""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from typing import Any

import grpc

from lumabri.rpc.expert_wire import Codec
from lumabri.swarm.experts.exec_channel import Duplicate, PendingExec, Replicas, addressee
from lumabri.telemetry import Tally
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest


class Hedging(grpc.UnaryUnaryClientInterceptor):
    def __init__(self, delay_s: float, replicas: Replicas, codec: Codec, tally: Tally) -> None:
        self._delay_s = delay_s
        self._replicas = replicas
        self._codec = codec
        self._tally = tally

    def intercept_unary_unary(
        self, continuation: Callable[..., Any], client_call_details: Any, request: Any
    ) -> Any:
        return _Race(
            continuation(client_call_details, request),
            time.monotonic() + self._delay_s,
            partial(self._duplicate, continuation, client_call_details, request),
            self._codec,
        )

    def _duplicate(
        self, continuation: Callable[..., Any], details: Any, request: ExecRequest
    ) -> Duplicate | None:
        call = self._codec.decode_call(request)
        if not (shares := self._replicas.elsewhere(call, {addressee(details.metadata)})):
            return None
        self._tally.add(hedges=1)
        return Duplicate(continuation, details.method, shares, self._codec)


class _Race:
    """The future of a hedged call. Whoever waits for it starts the duplicate: no timer runs."""

    def __init__(
        self,
        first: PendingExec,
        late_at: float,
        duplicate: Callable[[], Duplicate | None],
        codec: Codec,
    ) -> None:
        self._first = first
        self._late_at = late_at
        self._duplicate = duplicate
        self._codec = codec
        self._second: Duplicate | None = None

    def result(self, timeout: float) -> ExecReply:
        """Raises the first ride's error, unless the duplicate answers."""
        deadline = time.monotonic() + timeout
        if self._second is None:
            try:
                return self._first.result(min(self._late_at, deadline) - time.monotonic())
            except TimeoutError:
                if deadline < self._late_at:
                    raise
            self._second = self._duplicate()
        if self._second is None:
            return self._first.result(deadline - time.monotonic())
        return self._finish(self._second, deadline)

    def cancel(self) -> None:
        self._first.cancel()
        if self._second:
            self._second.cancel(late=True)

    def _finish(self, second: Duplicate, deadline: float) -> ExecReply:
        while True:
            running = {ride for ride in (self._first, *second.rides) if not ride.done()}
            first_won = self._first not in running and not self._first.exception()
            if first_won or any(ride.exception() for ride in second.rides if ride not in running):
                # It started later. Were it blamed, a peer could set its own auditors aside
                # by answering just after the delay.
                second.cancel(late=False)
                self._second, self._duplicate = None, lambda: None
                return self._first.result(deadline - time.monotonic())
            if running.isdisjoint(second.rides):
                self._first.cancel()
                return self._combined(second)
            if not wait(running, deadline - time.monotonic(), FIRST_COMPLETED).done:
                raise TimeoutError

    def _combined(self, second: Duplicate) -> ExecReply:
        reply = self._codec.encode_sums(
            second.sums(len(self._first.request.rows) // self._codec.row_bytes)
        )
        slowest = max(second.rides, key=lambda ride: ride.elapsed_s).result()
        reply.queue_us, reply.compute_us = slowest.queue_us, slowest.compute_us
        return reply
