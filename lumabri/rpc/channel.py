"""A channel that one thread may close while another is about to call on it."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import grpc

from lumabri.rpc.direct_call import DIRECT, DirectCall


class ClosableChannel(grpc.Channel):
    """It never registers a method, since grpcio crashes if that is done on a closed channel.

    Generated stubs ask for it when they are made, and again at each call behind an interceptor.
    Without it, a call on a closed channel raises `ValueError`.
    """

    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel
        self._closed = threading.Event()

    def unary_unary(self, *arguments: Any, **options: Any) -> Any:
        return self._channel.unary_unary(*arguments[:3], **_unregistered(options))

    def unary_stream(self, *arguments: Any, **options: Any) -> Any:
        return self._channel.unary_stream(*arguments[:3], **_unregistered(options))

    def stream_unary(self, *arguments: Any, **options: Any) -> Any:
        return self._channel.stream_unary(*arguments[:3], **_unregistered(options))

    def stream_stream(
        self,
        method: str,
        request_serializer: Callable[[Any], bytes] | None = None,
        response_deserializer: Callable[[bytes], Any] | None = None,
        _registered_method: bool = False,
    ) -> Any:
        """Its calls are ordinary ones, unless their requests are `DIRECT`."""
        ordinary = self._channel.stream_stream(method, request_serializer, response_deserializer)
        codec = request_serializer or bytes, response_deserializer or bytes

        def call(requests: Iterator[Any], *arguments: Any, **options: Any) -> Any:
            if requests is not DIRECT:
                return ordinary(requests, *arguments, **options)
            metadata = options.get("metadata") or ()
            return DirectCall(self._channel, method, *codec, metadata, self._closed)

        return call

    def subscribe(self, *arguments: Any, **options: Any) -> None:
        self._channel.subscribe(*arguments, **options)

    def unsubscribe(self, *arguments: Any, **options: Any) -> None:
        self._channel.unsubscribe(*arguments, **options)

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unregistered(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "_registered_method"}
