"""A connection to one tracker, made on first use and made again after it breaks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import grpc

from lumabri.errors import Unavailable
from lumabri.rpc.dialer import Dialer, Link
from lumabri.rpc.invitation import Invitation
from lumabri.rpc.status import error_of, no_answer

# A call is given up once nothing has moved for this long. A long list may take longer to arrive.
CALL_TIMEOUT_S = 10.0


class TrackerClient:
    def __init__(self, dialer: Dialer, invitation: Invitation) -> None:
        self.address = invitation.address
        self.invitation = invitation  # once connected, it pins the key that was proved
        self._dialer, self._given = dialer, invitation
        self._dialling = threading.Lock()
        self._link: Link | None = None
        self._closed = False

    def link(self) -> Link:
        with self._dialling:
            if self._link is None and not self._closed:
                self._link = self._dialer.tracker(self._given)
                self.invitation = replace(self._given, pin=self._link.key)
            if (link := self._link) and not self._closed:
                return link
        self.close()
        raise Unavailable(f"the connection to {self.address} is closed")

    @contextmanager
    def calling(self) -> Iterator[Link]:
        """Failures within become `LumabriError`s.

        After a broken connection the next call starts afresh, from the name and the pin.
        """
        link = self.link()
        try:
            yield link
        except grpc.RpcError as failure:
            if failure.code() != grpc.StatusCode.UNAVAILABLE:
                raise error_of(failure, f"the tracker at {self.address}") from None
            with self._dialling:
                self._link = None if self._link is link else self._link
            link.close()
            raise self._lost() from None
        except TimeoutError:
            raise no_answer(f"the tracker at {self.address}") from None
        except ValueError:  # how gRPC refuses a call on a channel that another thread closed
            if link is self._link and not self._closed:
                raise
            raise self._lost() from None

    def close(self) -> None:
        """Does not wait for a dial in progress, whose link is closed when it arrives."""
        self._closed = True
        if link := self._link:
            link.close()

    def _lost(self) -> Unavailable:
        return Unavailable(f"lost the tracker at {self.address}; check that it is running")
