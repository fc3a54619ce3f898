"""One `grpc.Channel` to all of a model's executors, so that interceptors can choose among them.

    stub = ExpertStub(grpc.intercept_channel(ExecChannel(executors), verification, hedging))
    answers = stub.Exec.future(share).result(timeout_s)

A request is a `Share`, which names its peer. It becomes a message only here, at the end of the
chain, so no interceptor has anything to parse.
"""

from typing import Any, NoReturn, Protocol

import grpc

from lumabri.rpc.product_wire import encode_product
from lumabri.swarm.calls.demands import ProductDemand, Rows
from lumabri.swarm.calls.shares import Share, ShareAnswer
from lumabri.swarm.peers.executors import Executors


class PendingAnswers(Protocol):
    """The future of `Exec`. It has several answers if a hedge was shared among several peers."""

    def result(self, timeout: float) -> list[ShareAnswer[Any]]: ...

    def cancel(self, *, late: bool) -> None:
        """Unless it was `late`, the call is merely not needed, and no peer is blamed."""


class PendingShare:
    """A share on its way to its own peer."""

    def __init__(self, share: Share[Any], executors: Executors) -> None:
        self._share = share
        self._rows: Rows = slice(None)
        if isinstance(share.demand, ProductDemand):
            request = encode_product(share.demand.as_call())
        else:
            self._rows, call = share.demand.as_call()
            request = executors.codec.encode_call(call)
        self.call = executors.send(share.contact, request)

    def result(self, timeout: float) -> list[ShareAnswer[Any]]:
        result, timing = self.call.result(timeout)
        self._share.contact.calls += 1
        return [ShareAnswer(self._share, self._rows, result, timing)]

    def cancel(self, *, late: bool) -> None:
        self.call.cancel(late=late)


class ExecChannel(grpc.Channel):
    """It offers `Exec.future` alone, since a blocking call could not be hedged."""

    def __init__(self, executors: Executors) -> None:
        self._executors = executors

    def future(self, share: Share[Any], **_: object) -> PendingShare:
        return PendingShare(share, self._executors)

    def unary_unary(self, *_: Any, **__: Any) -> Any:
        return self

    def stream_stream(self, *_: Any, **__: Any) -> Any:
        """A stub asks for all its methods when it is made."""
        return self._unsupported

    def close(self) -> None:
        """The connections belong to the table of peers."""

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("this channel carries only Expert.Exec")

    unary_stream = stream_unary = subscribe = unsubscribe = _unsupported
