"""Serves a bidirectional method with no hand-off: each call's thread waits for its own events.

grpcio has one thread take every call's events and wake that call's worker, twice for each request.
This is the server's half of direct_call.py, and likewise rests on grpcio's insides: `cygrpc`, and
`_ServerState` in its `_server.py`. Calls pass the server's interceptors, and count in its limit.
"""

import enum
import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import grpc

from lumabri.kernels.awake import AWAKE
from lumabri.rpc.direct_call import CallEnded, cygrpc

_log = logging.getLogger(__name__)

Metadata = Sequence[tuple[str, str | bytes]]

_ENDING_S = 0.05  # A thread waits this long for a status to leave.
_SWEPT_PER_CALL = 4


class _Batch(enum.Enum):
    GREET = enum.auto()
    RECEIVE = enum.auto()
    SEND = enum.auto()
    END = enum.auto()
    CLOSE = enum.auto()


class _Details(NamedTuple):
    method: str
    invocation_metadata: Metadata


class _ServedCall:
    """One call, for one thread. It is also the handler's context, with a few of gRPC's methods."""

    def __init__(self, arrival: Any, events: Any) -> None:
        self._call, self._metadata, self._events = arrival.call, arrival.invocation_metadata, events
        self._due: list[_Batch] = []
        self._has_greeted = False
        self._start(_Batch.CLOSE, cygrpc.ReceiveCloseOnServerOperation(0))

    def peer(self) -> str:
        return str(self._call.peer(), "utf-8")

    def invocation_metadata(self) -> Metadata:
        return tuple(self._metadata)

    def send_initial_metadata(self, metadata: Metadata) -> None:
        if not self._has_greeted:
            self._has_greeted = True
            self._start(_Batch.GREET, cygrpc.SendInitialMetadataOperation(metadata, 0))

    def is_active(self) -> bool:
        self.take_events(0)
        return _Batch.CLOSE in self._due

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise CallEnded(code, details)

    def receive(self) -> bytes | None:
        """Returns None once the client has finished, or gone."""
        receiving = cygrpc.ReceiveMessageOperation(0)
        with AWAKE:
            self._complete(_Batch.RECEIVE, receiving)
        message: bytes | None = receiving.message()
        return message

    def send(self, message: bytes) -> None:
        self.send_initial_metadata(())
        if not self._complete(_Batch.SEND, cygrpc.SendMessageOperation(message, 0)):
            self.abort(grpc.StatusCode.CANCELLED, "the client has gone")

    def end(self, code: grpc.StatusCode, details: str = "") -> None:
        operations = [cygrpc.SendStatusFromServerOperation(None, code.value[0], details, 0)]
        if not self._has_greeted:  # Sent with the status, it tells a client that none is coming.
            operations.append(cygrpc.SendInitialMetadataOperation(None, 0))
        self._start(_Batch.END, *operations)

    def take_events(self, patience_s: float) -> bool:
        """Returns whether none is due any more. Only then may this call be dropped."""
        deadline = time.time() + patience_s if patience_s else 0
        while self._due and (batch := self._events.poll(deadline).tag):
            self._due.remove(batch)
        return not self._due

    def _complete(self, batch: _Batch, operation: Any) -> bool:
        self._start(batch, operation)
        while batch in self._due:
            event = self._events.poll()
            self._due.remove(event.tag)
            if event.tag is batch:
                return bool(event.success)
        return False

    def _start(self, batch: _Batch, *operations: Any) -> None:
        if self._call.start_server_batch(operations, batch) == cygrpc.CallError.ok:
            self._due.append(batch)


class DirectMethod:
    """Takes a method over from a server that has yet to start. Call `accept` once it has.

    Keep it until the server has stopped: dropping a call waits for its events, and holds the GIL.
    """

    def __init__(self, server: Any, method: str) -> None:
        self._state, self._method = server._state, method
        self._handler = self._state.registered_method_handlers.pop(method)
        # A client that reads nothing can hold a status back, which must not cost a thread.
        self._ending: deque[_ServedCall] = deque()

    @staticmethod
    def is_offered(server: Any, method: str) -> bool:
        return method in server._state.registered_method_handlers

    def accept(self) -> None:
        """Ask for the next call. grpcio's thread hears of it, but not of its later events."""
        state, events = self._state, cygrpc.CompletionQueue()
        arrived = partial(self._arrived, events)
        with state.lock, suppress(ValueError):  # That is raised once the server is stopping.
            state.server.request_registered_call(
                events, state.completion_queue, self._method, arrived
            )

    def _arrived(self, events: Any, arrival: Any) -> tuple[None, tuple[()]]:
        """The result tells grpcio that it has nothing to do about the event."""
        if arrival.success:
            self._sweep()
            self._admit(_ServedCall(arrival, events))
            self.accept()
        return None, ()

    def _admit(self, call: _ServedCall) -> None:
        state = self._state
        with state.lock:
            if state.active_rpc_count < state.maximum_concurrent_rpcs:
                state.active_rpc_count += 1
                state.thread_pool.submit(self._serve, call)
                return
        call.end(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls are open; try again shortly")
        self._ending.append(call)

    def _serve(self, call: _ServedCall) -> None:
        try:
            self._answer_requests(call)
        except CallEnded as status:
            call.end(status.code(), status.details())
        except Exception:
            _log.exception("%s failed", self._method)
            call.end(grpc.StatusCode.UNKNOWN, "the server failed; see its log")
        else:
            call.end(grpc.StatusCode.OK)
        finally:
            if not call.take_events(_ENDING_S):
                self._ending.append(call)
            with self._state.lock:
                self._state.active_rpc_count -= 1

    def _answer_requests(self, call: _ServedCall) -> None:
        """The guard's handler parses the requests itself."""
        details = _Details(self._method, call.invocation_metadata())
        handler = self._state.interceptor_pipeline.execute(lambda _: self._handler, details)
        with closing(handler.stream_stream(iter(call.receive, None), call)) as replies:
            for reply in replies:
                call.send(handler.response_serializer(reply))

    def _sweep(self) -> None:
        for _ in range(min(len(self._ending), _SWEPT_PER_CALL)):
            if not (call := self._ending.popleft()).take_events(0):
                self._ending.append(call)
