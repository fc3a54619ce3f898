"""The one mapping between Lumabri's errors and gRPC's status codes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import grpc

from lumabri.errors import BadInput, LumabriError, Unavailable

_QUOTED_CHARACTERS = 400


class Overloaded(Unavailable):
    """A limit was reached. Another peer, or a later try, may do."""


class Denied(LumabriError):
    """The caller did not prove its token or its key."""


_CODES: dict[type[LumabriError], grpc.StatusCode] = {
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Denied: grpc.StatusCode.UNAUTHENTICATED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
    BadInput: grpc.StatusCode.INVALID_ARGUMENT,
    LumabriError: grpc.StatusCode.FAILED_PRECONDITION,
}


def code_of(error: LumabriError) -> grpc.StatusCode:
    return next(code for kind, code in _CODES.items() if isinstance(error, kind))


def error_of(failure: grpc.RpcError, who: str) -> LumabriError:
    """What a failed call to `who` means. The far end's words are cut short and made inert."""
    code, details = failure.code(), (failure.details() or "")[:_QUOTED_CHARACTERS]
    details = "".join(c if c.isprintable() else "?" for c in details)
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return no_answer(who)
    kind = next((kind for kind in _CODES if _CODES[kind] == code), Unavailable)
    return kind(f"{who}: {details or code.name.lower()}")


def no_answer(who: str) -> Unavailable:
    return Unavailable(f"{who} did not answer in time; check that it is running")


def most_telling(errors: Iterable[LumabriError]) -> LumabriError:
    """Of several ways that all failed, a refusal explains more than an outage."""
    return min(errors, key=lambda error: isinstance(error, Unavailable))


@contextmanager
def calling(who: str) -> Iterator[None]:
    """Raise a failed call within as a `LumabriError` that names `who`."""
    try:
        yield
    except grpc.RpcError as failure:
        raise error_of(failure, who) from None
