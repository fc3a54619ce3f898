"""A bidirectional gRPC call that is written and read by whichever thread its owner chooses.

grpcio's own streams pass every message through two more Python threads, which doubles a call's
cost, and leaves a request unsent while its caller computes. So this module and direct_serving.py,
and no others, use `cygrpc`, the layer beneath. That has no stable interface, so pyproject.toml
bounds grpcio's version. What is assumed here can be read in its `_cygrpc/channel.pyx.pxi`.
"""

import enum
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

import grpc
from google.protobuf.message import DecodeError

cygrpc: Any = import_module("grpc._cython.cygrpc")  # It has no type stubs.
_CODES = {code.value[0]: code for code in grpc.StatusCode}

DIRECT: Iterator[Any] = iter(())
"""Given to a stub's streaming method in place of the requests, it asks for a `DirectCall`."""


class Event(enum.Enum):
    GREETED = "the initial metadata has come, or is empty since the call failed at once"
    WRITTEN = "another request may be written"
    RECEIVED = "a reply has come, or None if there are no more"
    NUDGED = "every event from before a nudge has been seen"
    ENDED = "the status has come"


class CallEnded(grpc.RpcError):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class DirectCall:
    """One write and one receive may be in progress at a time, and any thread may start them.

    One thread at a time takes events, and they must be taken until the call `is_over`, or it
    leaks. That is never the main thread, where a signal would make grpcio free the call in use.
    """

    def __init__(
        self,
        channel: Any,
        method: str,
        serialise: Callable[[Any], bytes],
        parse: Callable[[bytes], Any],
        metadata: Sequence[tuple[str, str | bytes]],
        closed: threading.Event,
    ) -> None:
        """`channel` is grpcio's own, without interceptors. Raises `ValueError` if it is closed."""
        self.channel_closed = closed
        self.is_over = False
        self.status = CallEnded(grpc.StatusCode.CANCELLED, "")
        self._serialise, self._parse = serialise, parse
        self._lock = threading.Lock()
        # Closing the last channel would shut gRPC's core down under a thread that waits here. An
        # empty `Call` keeps the core running. A channel that nothing refers to closes itself.
        self._kept_alive = [cygrpc.Call(), channel]
        greeting = (
            cygrpc.SendInitialMetadataOperation(metadata, 0),
            cygrpc.ReceiveInitialMetadataOperation(0),
        )
        ending = (cygrpc.ReceiveStatusOnClientOperation(0),)
        batches = (greeting, Event.GREETED), (ending, Event.ENDED)
        self._events_due = len(batches)
        flags = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        self._call = channel._channel.segregated_call(
            flags, method.encode(), None, None, metadata, None, batches
        )

    def write(self, request: Any) -> None:
        self._start(Event.WRITTEN, cygrpc.SendMessageOperation(self._serialise(request), 0))

    def receive(self) -> None:
        self._start(Event.RECEIVED, cygrpc.ReceiveMessageOperation(0))

    def exchange(self, request: Any) -> None:
        """Write and receive, with the one event `RECEIVED` for both."""
        sending = cygrpc.SendMessageOperation(self._serialise(request), 0)
        self._start(Event.RECEIVED, sending, cygrpc.ReceiveMessageOperation(0))

    def nudge(self) -> None:
        """Cause an event at once, since `next_event` takes no timeout."""
        self._start(Event.NUDGED)

    def cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "cancelled")

    def next_event(self) -> tuple[Event, Any]:
        """Wait for an event, and return it with its metadata or reply."""
        assert not self.is_over  # grpcio has freed the queue of events by then.
        try:
            event = self._call.next_event()
        except BaseException:
            self.is_over = True
            raise
        with self._lock:
            self._events_due -= 1
            if not self._events_due:
                self.is_over = True
                self._kept_alive.clear()
        kind, operations = event.tag, event.batch_operations
        if kind is Event.RECEIVED:
            return kind, self._reply(operations[-1].message())
        if kind is Event.GREETED:
            return kind, operations[-1].initial_metadata()
        if kind is Event.ENDED:
            code = _CODES.get(operations[0].code(), grpc.StatusCode.UNKNOWN)
            self.status = CallEnded(code, operations[0].details())
        return kind, None

    def _start(self, kind: Event, *operations: Any) -> None:
        with self._lock:
            if self._call.operate(operations, kind):  # It is false once the call is over.
                self._events_due += 1

    def _reply(self, message: bytes | None) -> Any:
        try:
            return None if message is None else self._parse(message)
        except DecodeError:
            raise CallEnded(grpc.StatusCode.INTERNAL, "its reply is not a valid message") from None
