"""Unary calls over kept-open streams, which cost far less than calls of their own.

A stream's calls are answered in order, so they need no ids. Cancelling one closes its stream. A
pool gives each call a stream to itself, so that its calls cannot block or cancel one another.

A request is written by the thread that sends it. In a pool, the reply is read by the thread that
waits for it, so no other Python thread has to run in between.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from lumabri.errors import LumabriError, Unavailable
from lumabri.kernels.awake import AWAKE
from lumabri.rpc.direct_call import DIRECT, CallEnded, DirectCall, Event
from lumabri.rpc.status import error_of

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_IDLE_STREAMS = 8
# A pooled stream's own thread reads once callers have left the stream alone for this long.
_UNATTENDED_S = 0.02


class PendingCall(Generic[Request, Reply]):
    """One call on a stream. It has no deadline: whoever tires of waiting cancels it.

    It is used like a `Future`, whose locking would cost a twentieth of a call.
    """

    reply: Reply
    error: Exception | None = None
    has_ended = False
    written_at = 0.0  # This is on the clock of `time.perf_counter`.
    elapsed_s = 0.0  # It runs from writing to the reply, without opening the stream.
    was_awaited = True  # If not, the reply lay unread, and `elapsed_s` is an upper bound.

    def __init__(self, request: Request, stream: "CallStream[Request, Reply]") -> None:
        self.request, self.stream = request, stream
        self.listeners: list[Callable[[PendingCall[Request, Reply]], object]] = []

    def result(self, timeout: float | None = None) -> Reply:
        if error := self.exception(timeout):
            raise error
        return self.reply

    def exception(self, timeout: float | None = None) -> Exception | None:
        if not self.has_ended:
            left_s = self.stream.read_for(self, timeout)
            if not (self.has_ended or _wait([self], left_s)):
                raise TimeoutError
        return self.error

    def done(self) -> bool:
        self.stream.read_for(self, 0)
        return self.has_ended

    def cancel(self, *, late: bool = True) -> bool:
        """Unless it was `late`, the call is merely not needed, and the peer is not blamed."""
        if not self.done():
            self.stream.abandon(self, late=late)
        return isinstance(self.error, CancelledError)

    def add_done_callback(self, listener: "Callable[[PendingCall[Request, Reply]], Any]") -> None:
        with self.stream.lock:
            if not self.has_ended:
                self.listeners.append(listener)
                return
        listener(self)

    def end(self) -> None:
        """Whoever took it from its stream's queue calls this, having set its reply or error."""
        with self.stream.lock:
            self.has_ended, listeners, self.listeners = True, self.listeners, []
        for listener in listeners:
            listener(self)


def wait_for_any(calls: Collection[PendingCall[Any, Any]], timeout_s: float) -> bool:
    """Whether one of the calls ended in time."""
    for call in calls:
        call.stream.read_in_background()
    return _wait(calls, timeout_s)


def _wait(calls: Collection[PendingCall[Any, Any]], timeout_s: float | None) -> bool:
    ended = threading.Event()

    def listener(_: object) -> None:
        ended.set()

    for call in calls:
        call.add_done_callback(listener)
    try:
        return ended.wait(timeout_s)
    finally:
        for call in calls:
            with call.stream.lock, suppress(ValueError):
                call.listeners.remove(listener)


class FarEnd(Protocol[Request, Reply]):
    """The peer that streams lead to. It hears how a call ended before the caller does."""

    @property
    def name(self) -> str: ...

    def open_stream(self, requests: Iterator[Request]) -> Any:
        """Pass `requests` to the streaming method of a stub on a `ClosableChannel`."""

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        """See a new stream's initial metadata. If this raises, no request is sent."""

    def answered(self, call: PendingCall[Request, Reply], message: Any) -> Reply:
        """Returns the call's result. Raising `LumabriError` makes the call fail instead."""

    def failed(self, call: PendingCall[Request, Reply], error: LumabriError) -> None:
        """Of calls that fail together it hears only of the oldest, and of none after a cancel."""

    def abandoned(self, call: PendingCall[Request, Reply]) -> None: ...


class CallStream(Generic[Request, Reply]):
    """One stream, with any number of calls in flight. A failure or a cancel fails the rest.

    A thread of its own reads the replies.
    """

    def __init__(self, far_end: FarEnd[Request, Reply]) -> None:
        self.far_end = far_end
        self.error: LumabriError | None = None  # This says why the stream ended.
        self.lock = threading.Lock()  # It also guards the calls' listeners.
        self._unwritten: deque[PendingCall[Request, Reply]] = deque()
        self._unanswered: deque[PendingCall[Request, Reply]] = deque()  # These have been written.
        self._may_write = False
        self._nudges = 0  # While any is outstanding, the reader is catching up with old events.
        # gRPC refuses a call on a closed channel with this, which an interceptor returns instead.
        with suppress(ValueError):
            if isinstance(rpc := far_end.open_stream(DIRECT), DirectCall):
                self._rpc = rpc
                threading.Thread(target=self._attend, name="replies", daemon=True).start()
                return
        self.error = self._closed()

    def send(self, request: Request) -> PendingCall[Request, Reply]:
        """Never waits or raises. The request is written without waiting for earlier replies."""
        call = PendingCall(request, self)
        with self.lock:
            if not (error := self.error):
                self._unwritten.append(call)
                self._write_next()
        if error:
            self._fail_calls([call], error)
        return call

    def close(self) -> None:
        self._fail(self._closed())

    def abandon(self, call: PendingCall[Request, Reply], *, late: bool) -> None:
        """Close the stream for the sake of a call, unless that is ending anyway."""
        with self.lock:
            if call not in self._unanswered and call not in self._unwritten:
                return
            self.error = error = self._closed()
            others = [each for each in self._take_calls() if each is not call]
        self._rpc.cancel()
        call.error = CancelledError()
        if late:
            self.far_end.abandoned(call)
        for each in call, *others:
            each.error = each.error or error
            each.end()

    def read_for(self, call: PendingCall[Request, Reply], timeout_s: float | None) -> float | None:
        """See that a call's reply gets read, and return what is left of the timeout."""
        return timeout_s

    def read_in_background(self) -> None:
        """See that the next reply gets read at once, with no caller waiting for it."""

    def _attend(self) -> None:
        try:
            while not self._rpc.is_over:
                self._take_turn()
        finally:  # After a bug in a hook, there are still events to take.
            while not self._rpc.is_over:
                self._take_turn()

    def _take_turn(self) -> None:
        self._handle_event()

    def _handle_event(self) -> None:
        try:
            event, content = self._rpc.next_event()
            if event is Event.RECEIVED and content is not None:
                self._answer(content)
            elif event is Event.NUDGED:
                with self.lock:
                    self._nudges -= 1
            elif event is Event.WRITTEN:
                self._resume_writing()
            elif event is Event.GREETED and content:
                self.far_end.greet(content)
                self._resume_writing()
            if self._rpc.is_over:
                raise self._rpc.status
        except CallEnded as status:
            self._fail(error_of(status, self.far_end.name))
        except LumabriError as error:
            self._fail(error)
        except BaseException:
            self.close()
            raise

    def _resume_writing(self) -> None:
        with self.lock:
            self._may_write = True
            self._write_next()

    def _write_next(self) -> None:
        if self._may_write and self._unwritten:
            self._may_write, call = False, self._unwritten.popleft()
            self._unanswered.append(call)
            call.written_at = time.perf_counter()
            self._write(call.request)

    def _write(self, request: Request) -> None:
        self._rpc.write(request)
        if len(self._unanswered) == 1:
            self._rpc.receive()

    def _answer(self, message: Any) -> None:
        try:
            call = self._unanswered[0]
        except IndexError:  # The stream has just been closed.
            return
        call.elapsed_s, call.was_awaited = time.perf_counter() - call.written_at, not self._nudges
        reply = self.far_end.answered(call, message)
        with self.lock:
            if self.error:
                return
            self._unanswered.popleft()
            if self._unanswered:
                self._rpc.receive()
        call.reply = reply
        self._deliver(call)

    def _deliver(self, call: PendingCall[Request, Reply]) -> None:
        call.end()

    def _closed(self) -> Unavailable:
        return Unavailable(f"the stream to {self.far_end.name} was closed; try again")

    def _fail(self, error: LumabriError) -> None:
        with self.lock:
            if self.error:
                return
            self.error, calls = error, self._take_calls()
        self._rpc.cancel()
        self._fail_calls(calls, error)

    def _take_calls(self) -> list[PendingCall[Request, Reply]]:
        calls = [*self._unanswered, *self._unwritten]
        self._unanswered.clear()
        self._unwritten.clear()
        return calls

    def _fail_calls(self, calls: list[PendingCall[Request, Reply]], error: LumabriError) -> None:
        if calls:
            self.far_end.failed(calls[0], error)
        for call in calls:
            call.error = error
            call.end()


class _PooledStream(CallStream[Request, Reply]):
    """It has one call at a time, whose reply is read by the thread that waits for it.

    The stream's own thread wakes such a caller when its time is up. It also reads while nobody else
    does, so every call ends by itself, and an idle stream notices that it has been closed.
    """

    def __init__(
        self,
        far_end: FarEnd[Request, Reply],
        on_idle: Callable[["_PooledStream[Request, Reply]"], None],
    ) -> None:
        self._on_idle = on_idle
        self._reading = threading.Lock()
        self._alarm = threading.Event()  # It wakes the stream's thread.
        self._deadline = math.inf  # This is for the caller that is reading.
        self._unattended_at = 0.0
        self._is_urgent = False  # Somebody waits for the next reply, and cannot read it.
        self._replies = 0
        super().__init__(far_end)

    @property
    def is_open(self) -> bool:
        return not (self.error or self._rpc.channel_closed.is_set())

    def read_for(self, call: PendingCall[Request, Reply], timeout_s: float | None) -> float | None:
        if call.has_ended or self.error:
            return timeout_s
        is_main_thread = threading.get_ident() == threading.main_thread().ident
        if is_main_thread or not self._reading.acquire(blocking=False):
            self.read_in_background()
            return timeout_s
        limit_s = math.inf if timeout_s is None else timeout_s
        self._deadline = deadline = time.monotonic() + limit_s
        try:
            if 0 < limit_s < _UNATTENDED_S:
                self._alarm.set()
            # Until now, another reader could have answered the call and begun the next.
            if not call.has_ended:
                with AWAKE:
                    self._read_reply(deadline)
        finally:
            self._deadline, self._unattended_at = math.inf, time.monotonic() + _UNATTENDED_S
            self._reading.release()
        if self._is_urgent:
            self._alarm.set()
        return None if timeout_s is None else deadline - time.monotonic()

    def read_in_background(self) -> None:
        self._is_urgent = True
        self._alarm.set()

    def _take_turn(self) -> None:
        self._alarm.clear()
        now = time.monotonic()
        if (self._is_urgent or now >= self._unattended_at) and self._reading.acquire(
            blocking=False
        ):
            try:
                self._read_reply(math.inf)
            finally:
                self._reading.release()
        elif (left_s := self._deadline - now) > 0:
            self._alarm.wait(min(left_s, _UNATTENDED_S))
        else:
            self._nudge()
            self._alarm.wait(_UNATTENDED_S)

    def _read_reply(self, deadline: float) -> None:
        """Take every event that is there already, and wait for more until the deadline."""
        replies = self._replies
        self._nudge()
        while replies == self._replies and not self._rpc.is_over:
            self._handle_event()
            if not self._nudges and time.monotonic() >= deadline:
                return

    def _nudge(self) -> None:
        with self.lock:
            self._nudges += 1
        self._rpc.nudge()

    def _write(self, request: Request) -> None:
        self._rpc.exchange(request)

    def _deliver(self, call: PendingCall[Request, Reply]) -> None:
        self._replies += 1
        self._may_write, self._is_urgent = True, False
        self._unattended_at = time.monotonic() + _UNATTENDED_S
        self._on_idle(self)  # This comes first, so that the caller's next call finds the stream.
        call.end()


class StreamPool(Generic[Request, Reply]):
    """As many streams to one peer as there are calls at once. Any thread may send."""

    def __init__(self, far_end: FarEnd[Request, Reply]) -> None:
        self._far_end = far_end
        self._idle: list[_PooledStream[Request, Reply]] = []

    def send(self, request: Request) -> PendingCall[Request, Reply]:
        """The streams end when their channel is closed."""
        while True:
            try:
                stream = self._idle.pop()
            except IndexError:
                return _PooledStream(self._far_end, self._keep).send(request)
            if stream.is_open:
                return stream.send(request)

    def _keep(self, stream: _PooledStream[Request, Reply]) -> None:
        if len(self._idle) < _IDLE_STREAMS:
            self._idle.append(stream)
        else:
            stream.close()
