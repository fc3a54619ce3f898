"""One `grpc.Channel` to all of a model's executors, so that interceptors can choose among them.

    stub = ExpertStub(grpc.intercept_channel(ExecChannel(replicas), hedging, verification))
    stub.Exec.future(request, metadata=addressed_to(peer))

The unary `Exec` rides a lane to the peer that its metadata names.
"""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import grpc
import numpy as np
from numpy.typing import NDArray

from lumabri.engine.seams import ExpertCall, Sums
from lumabri.rpc.expert_wire import Codec, Metadata
from lumabri.rpc.streams import PendingCall
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest

PendingExec = PendingCall[ExecRequest, ExecReply]

_PEER = "lumabri-peer"


class Share(NamedTuple):
    """One peer's part of a call. Its sums belong to `rows` of the whole."""

    peer: str
    rows: NDArray[np.intp] | slice
    call: ExpertCall
    expected_s: float


class Replicas(Protocol):
    """The executors that may compute for this chatter, each known by its key in hex."""

    def send(self, peer: str, request: ExecRequest) -> PendingExec: ...

    def elsewhere(self, call: ExpertCall, avoid: Collection[str]) -> Sequence[Share]:
        """Shares that add up to all of `call`, on peers not in `avoid`; or none at all."""


def addressed_to(peer: str) -> Metadata:
    return ((_PEER, peer),)


def addressee(metadata: Any) -> str:
    return str(dict(metadata)[_PEER])


class _Details(NamedTuple):
    """`grpc.ClientCallDetails`. gRPC takes the missing fields from the original call."""

    method: str
    metadata: Metadata


class Duplicate:
    """A call that an interceptor repeats on other peers, each of which may hold only a part."""

    def __init__(
        self, continuation: Callable[..., Any], method: str, shares: Sequence[Share], codec: Codec
    ) -> None:
        self.shares = shares
        self.rides: list[PendingExec] = [
            continuation(_Details(method, addressed_to(share.peer)), codec.encode_call(share.call))
            for share in shares
        ]
        self._codec = codec

    def sums(self, row_count: int, timeout_s: float = 0) -> Sums:
        """Raises `TimeoutError`, or the error of a part that failed."""
        deadline = time.monotonic() + timeout_s
        total = np.zeros((row_count, self._codec.width), np.int64)
        for share, ride in zip(self.shares, self.rides, strict=True):
            total[share.rows] += self._codec.decode_sums(ride.result(deadline - time.monotonic()))
        return total

    def cancel(self, *, late: bool) -> None:
        for ride in self.rides:
            ride.cancel(late=late)


class ExecChannel(grpc.Channel):
    """It offers `Exec.future` alone, since a blocking call could not be hedged."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def future(self, request: ExecRequest, metadata: Metadata, **_: object) -> PendingExec:
        return self._replicas.send(addressee(metadata), request)

    def unary_unary(self, *_: Any, **__: Any) -> Any:
        return self

    def stream_stream(self, *_: Any, **__: Any) -> Any:
        """A stub asks for all its methods when it is made."""
        return self._unsupported

    def close(self) -> None:
        """The connections belong to the replicas."""

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("this channel carries only Expert.Exec")

    unary_stream = stream_unary = subscribe = unsubscribe = _unsupported
