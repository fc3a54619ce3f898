"""Unary calls over kept-open streams, which cost a third less than a call of their own.

A stream's calls are answered in order, so they need no ids. Cancelling one closes its stream. A
pool gives each call a stream to itself, so that its calls cannot block or cancel one another.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

import grpc

from lumabri.errors import LumabriError, Unavailable
from lumabri.rpc.status import error_of

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_IDLE_STREAMS = 8


class PendingCall(Future[Reply], Generic[Request, Reply]):
    """One call on a stream. It has no deadline: whoever tires of waiting cancels it."""

    def __init__(self, request: Request, stream: "CallStream[Request, Reply]") -> None:
        super().__init__()
        self.request = request
        self.stream = stream
        self.written_at = 0.0  # This is on the clock of `time.perf_counter`.
        self.elapsed_s = 0.0  # It runs from writing to the reply, without opening the stream.

    def cancel(self, *, late: bool = True) -> bool:
        """Unless it was `late`, the call is merely not needed, and the peer is not blamed."""
        if not self.done() and super().cancel():
            if late:
                self.stream.far_end.abandoned(self)
            self.stream.close()
        return self.cancelled()


class FarEnd(Protocol[Request, Reply]):
    """The peer that streams lead to. It hears how a call ended before the caller does."""

    @property
    def name(self) -> str: ...

    def open_stream(self, requests: Iterator[Request]) -> Any:
        """Call the stub's streaming method, without blocking."""

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        """See a new stream's initial metadata. If this raises, no request is sent."""

    def answered(self, call: PendingCall[Request, Reply], reply: Reply) -> None:
        """Raising `LumabriError` makes the call fail instead."""

    def failed(self, call: PendingCall[Request, Reply], error: LumabriError) -> None:
        """Of calls that fail together it hears only of the oldest, and of none after a cancel."""

    def abandoned(self, call: PendingCall[Request, Reply]) -> None: ...


class CallStream(Generic[Request, Reply]):
    """One stream, with any number of calls in flight. A failure or a cancel fails the rest."""

    def __init__(self, far_end: FarEnd[Request, Reply]) -> None:
        self.far_end = far_end
        self.error: LumabriError | None = None  # This says why the stream ended.
        self._lock = threading.Lock()
        self._unanswered: deque[PendingCall[Request, Reply]] = deque()
        # In both queues, None says that the stream has ended.
        self._unwritten: SimpleQueue[PendingCall[Request, Reply] | None] = SimpleQueue()
        self._unread: SimpleQueue[PendingCall[Request, Reply] | None] = SimpleQueue()
        self._reader: threading.Thread | None = None
        self._rpc: Any = None
        try:
            with self._lock:
                self._rpc = far_end.open_stream(self._requests())
        except ValueError:  # This is how gRPC refuses a call on a closed channel.
            self.close()
        else:
            self._rpc.add_done_callback(self._ended)

    def send(self, request: Request) -> PendingCall[Request, Reply]:
        """Never blocks or raises. The request is written without waiting for earlier replies."""
        call = PendingCall(request, self)
        with self._lock:
            self._unanswered.append(call)
            self._unwritten.put(call)
        if self.error:
            self._fail(self.error)
        return call

    def close(self) -> None:
        self._fail(Unavailable(f"the stream to {self.far_end.name} was closed; try again"))

    def _requests(self) -> Iterator[Request]:
        """gRPC drains this on a thread of its own, and resumes it once a request is written."""
        with self._lock:
            rpc = self._rpc
        with self._failing_on_error():
            if not (metadata := rpc.initial_metadata()):
                next(rpc)  # A stream that failed at once has none, and this raises the reason.
            self.far_end.greet(metadata)
            for call in iter(self._unwritten.get, None):
                call.written_at = time.perf_counter()
                yield call.request
                self._written(call)
                del call  # Otherwise an idle stream would keep up to 32 MiB of sums.

    def _written(self, call: PendingCall[Request, Reply]) -> None:
        """Leave the reply to a second thread, so that this one is free for the next request."""
        self._unread.put(call)
        if self._reader is None:
            self._reader = threading.Thread(target=self._read_replies, name="replies", daemon=True)
            self._reader.start()

    def _read_replies(self) -> None:
        with closing(self), self._failing_on_error():
            for call in iter(self._unread.get, None):
                self._read_reply(call)
                del call

    def _read_reply(self, call: PendingCall[Request, Reply]) -> None:
        reply = next(self._rpc)
        call.elapsed_s = time.perf_counter() - call.written_at
        self.far_end.answered(call, reply)
        with self._lock:
            # A running future cannot be cancelled, so nobody closes the stream for its sake.
            wanted = not self.error and call.set_running_or_notify_cancel()
            if wanted:
                self._unanswered.popleft()
        if wanted:
            self._deliver(call, reply)
        else:
            self.close()

    def _deliver(self, call: PendingCall[Request, Reply], reply: Reply) -> None:
        call.set_result(reply)

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except LumabriError as error:
            self._fail(error)
        except (grpc.RpcError, StopIteration):
            self._ended(self._rpc)

    def _ended(self, rpc: Any) -> None:
        self._fail(error_of(rpc, self.far_end.name))

    def _fail(self, error: LumabriError) -> None:
        with self._lock:
            self.error = error = self.error or error
            calls = list(self._unanswered)
            self._unanswered.clear()
        self._unwritten.put(None)
        self._unread.put(None)
        if self._rpc is not None:
            self._rpc.cancel()
        if calls and not any(call.cancelled() for call in calls):
            self.far_end.failed(calls[0], error)
        for call in calls:
            with suppress(InvalidStateError):
                call.set_exception(error)


class _PooledStream(CallStream[Request, Reply]):
    """It has one call at a time, so the thread that writes a request also reads the reply."""

    def __init__(
        self, far_end: FarEnd[Request, Reply], on_idle: Callable[[CallStream[Request, Reply]], None]
    ) -> None:
        self._on_idle = on_idle
        super().__init__(far_end)

    def _written(self, call: PendingCall[Request, Reply]) -> None:
        self._read_reply(call)

    def _deliver(self, call: PendingCall[Request, Reply], reply: Reply) -> None:
        self._on_idle(self)  # This comes first, so that the caller's next call finds the stream.
        call.set_result(reply)


class StreamPool(Generic[Request, Reply]):
    """As many streams to one peer as there are calls at once. Any thread may send."""

    def __init__(self, far_end: FarEnd[Request, Reply]) -> None:
        self._far_end = far_end
        self._idle: list[CallStream[Request, Reply]] = []

    def send(self, request: Request) -> PendingCall[Request, Reply]:
        """The streams end when their channel is closed."""
        with suppress(IndexError):
            while True:
                stream = self._idle.pop()
                if not stream.error:
                    return stream.send(request)
        return _PooledStream(self._far_end, self._keep).send(request)

    def _keep(self, stream: CallStream[Request, Reply]) -> None:
        if len(self._idle) < _IDLE_STREAMS:
            self._idle.append(stream)
        else:
            stream.close()
