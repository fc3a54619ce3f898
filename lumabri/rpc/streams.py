"""Unary calls over kept-open streams, which cost a third less than a call of their own.

A lane is a bidirectional stream that carries one call at a time. So calls need no ids, cannot
block one another, and can be cancelled, which closes their lane.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

import grpc

from lumabri.errors import LumabriError, Unavailable
from lumabri.rpc.status import error_of

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_IDLE_LANES = 8


class PendingCall(Future[Reply], Generic[Request, Reply]):
    """One call on a lane. It has no deadline: whoever tires of waiting cancels it."""

    def __init__(self, request: Request, lane: "CallStream[Request, Reply]") -> None:
        super().__init__()
        self.request = request
        self.lane = lane
        self.elapsed_s = 0.0  # from sending to the reply, without the wait for a new lane

    def cancel(self, *, late: bool = True) -> bool:
        """Unless it was `late`, the ride is merely not needed, and the peer is not blamed."""
        if not self.done() and super().cancel():
            if late:
                self.lane.far_end.abandoned(self)
            self.lane.close()
        return self.cancelled()


class FarEnd(Protocol[Request, Reply]):
    """The peer that lanes lead to. It hears how each ride ended before the caller does."""

    @property
    def name(self) -> str: ...

    def open_stream(self, requests: Iterator[Request]) -> Any:
        """Call the stub's streaming method, without blocking."""

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        """See a new stream's initial metadata. If this raises, no request is sent."""

    def answered(self, ride: PendingCall[Request, Reply], reply: Reply) -> None:
        """Raising `LumabriError` makes the ride fail instead."""

    def failed(self, ride: PendingCall[Request, Reply], error: LumabriError) -> None: ...

    def abandoned(self, ride: PendingCall[Request, Reply]) -> None: ...


class CallStream(Generic[Request, Reply]):
    """One stream. It calls `vacated` each time that it is free for another ride."""

    def __init__(
        self,
        far_end: FarEnd[Request, Reply],
        vacated: "Callable[[CallStream[Request, Reply]], None]" = lambda lane: None,
    ) -> None:
        self.far_end = far_end
        self.error: LumabriError | None = None  # why it ended
        self._vacated = vacated
        self._lock = threading.Lock()
        self._ride: PendingCall[Request, Reply] | None = None
        self._outbox: SimpleQueue[PendingCall[Request, Reply] | None] = SimpleQueue()
        self._stream: Any = None
        try:
            with self._lock:
                self._stream = far_end.open_stream(self._requests())
        except ValueError:  # gRPC's word for a channel that another thread has just closed
            self.close()
        else:
            self._stream.add_done_callback(self._ended)

    def send(self, request: Request) -> PendingCall[Request, Reply]:
        """Never blocks or raises. The lane's last ride must have ended."""
        ride = PendingCall(request, self)
        with self._lock:
            self._ride = ride
        self._outbox.put(ride)
        if self.error:
            self._fail(self.error)
        return ride

    def close(self) -> None:
        self._fail(Unavailable(f"the stream to {self.far_end.name} was closed; try again"))

    def _requests(self) -> Iterator[Request]:
        """gRPC drains this on a thread of its own, which therefore reads the replies too."""
        with self._lock:
            stream = self._stream
        try:
            if not (metadata := stream.initial_metadata()):
                next(stream)  # a call that failed at once has none, and this raises the reason
            self.far_end.greet(metadata)
            while ride := self._outbox.get():
                sent_at = time.perf_counter()
                yield ride.request
                reply = next(stream)
                ride.elapsed_s = time.perf_counter() - sent_at
                self._finish(ride, reply)
                del ride, reply  # or an idle lane would keep up to 32 MiB of sums
        except LumabriError as error:
            self._fail(error)
        except (grpc.RpcError, StopIteration):
            self._ended(stream)

    def _finish(self, ride: PendingCall[Request, Reply], reply: Reply) -> None:
        self.far_end.answered(ride, reply)
        with self._lock:
            ours, self._ride = self._ride is ride, None
        # A running future cannot be cancelled, so nobody closes the lane under its next ride.
        if ours and ride.set_running_or_notify_cancel():
            self._vacated(self)
            ride.set_result(reply)

    def _ended(self, stream: Any) -> None:
        self._fail(error_of(stream, self.far_end.name))

    def _fail(self, error: LumabriError) -> None:
        with self._lock:
            self.error = error = self.error or error
            ride, self._ride = self._ride, None
        self._outbox.put(None)
        if self._stream is not None:
            self._stream.cancel()
        if ride and not ride.cancelled():
            self.far_end.failed(ride, error)
            with suppress(InvalidStateError):
                ride.set_exception(error)


class StreamPool(Generic[Request, Reply]):
    """As many lanes to one peer as there are calls at once. Any thread may send."""

    def __init__(self, far_end: FarEnd[Request, Reply]) -> None:
        self._far_end = far_end
        self._idle: list[CallStream[Request, Reply]] = []

    def send(self, request: Request) -> PendingCall[Request, Reply]:
        """The lanes end when their channel is closed."""
        with suppress(IndexError):
            while (lane := self._idle.pop()).error:
                pass
            return lane.send(request)
        return CallStream(self._far_end, self._keep).send(request)

    def _keep(self, lane: CallStream[Request, Reply]) -> None:
        if len(self._idle) < _IDLE_LANES:
            self._idle.append(lane)
        else:
            lane.close()
