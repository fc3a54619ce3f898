"""One span stream's requests, read ahead of their turn.

That lets a later request withdraw an earlier one, and another executor supply a carry.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import suppress

import grpc

from lumabri.errors import BadInput
from lumabri.limits import KIB, MAX_SPAN_QUEUE
from lumabri.rpc.handovers import SECRET_BYTES, digest_of, is_genuine
from lumabri.v1.span_pb2 import Handover, SpanRequest

_AHEAD_BYTES = 256 * KIB  # With this much here, nothing more is read. So one large request fits.
_PATIENCE_S = 60.0  # A request and its handover wait this long for each other.
_FULL_PATIENCE_S = 1.0  # In a full inbox, a withdrawal could be stuck behind the unread requests.


class Inbox:
    """An iterator of requests that have their carries. One that is skipped has lost its feeds."""

    def __init__(self, requests: Iterator[SpanRequest]) -> None:
        self.name = secrets.token_bytes(SECRET_BYTES)
        self._changed = threading.Condition()
        self._waiting: dict[int, SpanRequest] = {}  # These are by number.
        self._withdrawn: set[int] = set()
        self._handovers: dict[int, Handover] = {}
        self._next = 0
        self._layer: int | None = None
        self._held_bytes = self._current_bytes = 0  # The first includes the second.
        self._has_ended = False  # No more requests will come.
        self._is_closed = False
        threading.Thread(target=self._read, args=[requests], name="inbox", daemon=True).start()

    def __iter__(self) -> "Inbox":
        return self

    def __next__(self) -> SpanRequest:
        with self._changed:
            self._held_bytes, self._current_bytes = self._held_bytes - self._current_bytes, 0
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self._has_ended)
            if not self._waiting:
                raise StopIteration
            number, request = self._next, self._waiting[self._next]
            if request.HasField("source"):
                self._await_handover(number)
            handover, is_withdrawn = self._handovers.pop(number, None), number in self._withdrawn
            del self._waiting[number]
            self._withdrawn.discard(number)
            self._next, self._current_bytes = number + 1, request.ByteSize()
            self._changed.notify_all()
        if is_withdrawn or (request.HasField("source") and not _fill_in(request, handover)):
            request.ClearField("feeds")
            request.ClearField("carry")
        return request

    def hand_over(self, handover: Handover) -> None:
        """Returns once its request has taken it, or no longer needs it."""
        number = handover.number
        with self._changed:
            if handover.layer != self._layer:
                raise BadInput(f"this stream does not begin at layer {handover.layer}")
            if number >= self._next and number not in self._handovers:
                self._handovers[number] = handover
                self._changed.notify_all()
                self._changed.wait_for(lambda: number < self._next or self._is_closed, _PATIENCE_S)
                self._handovers.pop(number, None)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    @property
    def _is_full(self) -> bool:
        return self._held_bytes > _AHEAD_BYTES or len(self._waiting) >= MAX_SPAN_QUEUE

    def _await_handover(self, number: int) -> None:
        def is_decided() -> bool:
            return number in self._handovers or number in self._withdrawn or self._has_ended

        if self._changed.wait_for(lambda: is_decided() or self._is_full, _PATIENCE_S):
            self._changed.wait_for(is_decided, _FULL_PATIENCE_S)

    def _read(self, requests: Iterator[SpanRequest]) -> None:
        """gRPC raises an error only for a stream that it has already ended."""
        try:
            with suppress(StopIteration, grpc.RpcError):
                while not self._is_closed:
                    self._add(next(requests))
                    with self._changed:
                        self._changed.wait_for(lambda: self._is_closed or not self._is_full)
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _add(self, request: SpanRequest) -> None:
        with self._changed:
            self._withdrawn |= self._waiting.keys() & request.withdrawn[:MAX_SPAN_QUEUE]
            self._waiting[self._next + len(self._waiting)] = request
            self._held_bytes += request.ByteSize()
            self._layer = request.first_layer
            self._changed.notify_all()


def _fill_in(request: SpanRequest, handover: Handover | None) -> bool:
    """Returns whether there is a carry, for which the executor named as the source has signed."""
    if not handover:
        return False
    request.source.digest, request.source.signature = digest_of(handover.carry), handover.signature
    request.ClearField("carry")
    request.carry.update(handover.carry)
    return is_genuine(request.source)
