"""What stands before every handler: the token, the limit on streams, and errors as statuses."""

import hmac
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import Counter, Gauge

from lumabri.errors import BadInput, LumabriError
from lumabri.rpc.access import PROOF_HEADER
from lumabri.rpc.sources import Quota, caller, source_of
from lumabri.rpc.status import Denied, code_of

_CALLS = Counter("lumabri_rpc_calls", "Calls begun.", ["method"])
_REFUSALS = Counter("lumabri_rpc_refusals", "Calls that ended in an error.", ["method", "code"])
_SECONDS = Counter("lumabri_rpc_seconds", "Time that finished calls were open.", ["method"])
_OPEN = Gauge("lumabri_rpc_open", "Calls in progress.", ["method"])


class Guard(grpc.ServerInterceptor):
    """Every method is served as if it took a stream of requests, which on the wire it does.

    gRPC would otherwise wait for a whole request, and parse it, before any check could run.
    """

    def __init__(self, proof: str | None, streams_per_source: int) -> None:
        self._proof = proof
        self._streams = Quota("calls", streams_per_source)
        # A peer answers knocks at others' bidding, which must leave room for its own calls.
        self._answers = Quota("calls", streams_per_source)

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if (handler := continuation(handler_call_details)) is None:
            return None
        method = handler_call_details.method.rpartition(".")[2]  # such as "Tracker/Locate"
        behaviour = (
            handler.unary_unary
            or handler.unary_stream
            or handler.stream_unary
            or handler.stream_stream
        )

        def call(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            requests = map(partial(_parse, handler.request_deserializer), messages)
            if handler.request_streaming:
                return behaviour(requests, context)
            if (request := next(requests, None)) is None:
                raise BadInput("the call has no request; send one")
            return behaviour(request, context)

        def reply(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            with self._admitted(method, context):
                return call(messages, context)

        def replies(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
            with self._admitted(method, context):
                yield from map(_boxed, call(messages, context))

        def serialise(box: list[Any]) -> Any:
            """gRPC keeps what was last yielded while a stream is idle, so it gets an empty box."""
            serialiser = handler.response_serializer
            return serialiser(box.pop()) if serialiser else box.pop()

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(replies, None, serialise)
        return grpc.stream_unary_rpc_method_handler(reply, None, handler.response_serializer)

    @contextmanager
    def _admitted(self, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        _CALLS.labels(method).inc()
        started = time.monotonic()
        try:
            self._check_token(context)
            quota = self._answers if method == "Relay/Accept" else self._streams
            with quota.take(source_of(caller(context))), _OPEN.labels(method).track_inprogress():
                yield
        except LumabriError as error:
            _REFUSALS.labels(method, code_of(error).name).inc()
            context.abort(code_of(error), str(error))
        finally:
            _SECONDS.labels(method).inc(time.monotonic() - started)

    def _check_token(self, context: grpc.ServicerContext) -> None:
        if self._proof is None:
            return
        proof = dict(context.invocation_metadata()).get(PROOF_HEADER)
        if not isinstance(proof, str):
            raise Denied(
                "this swarm is private and needs a token; ask its operator for the invitation, "
                "which `lumabri invite` prints there, and give it in place of the address"
            )
        if not hmac.compare_digest(proof.encode(errors="replace"), self._proof.encode()):
            raise Denied("wrong token; ask the swarm's operator for the current invitation")


def _boxed(reply: Any) -> list[Any]:
    return [reply]


def _parse(deserialise: Callable[[bytes], Any] | None, message: bytes) -> Any:
    try:
        return deserialise(message) if deserialise else message
    except DecodeError:
        raise BadInput("the request is not a valid message; see protos/lumabri/v1") from None
