"""`Pairing.Pair`: the invitation, for whoever proves that they know the code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import grpc

from lumabri import limits
from lumabri.errors import BadInput
from lumabri.pairing.code import Code
from lumabri.pairing.handshake import Handshake
from lumabri.rpc.address import Address
from lumabri.rpc.invitation import Invitation
from lumabri.rpc.server import Capacity, Server
from lumabri.rpc.sources import caller
from lumabri.rpc.status import Denied
from lumabri.settings import Settings
from lumabri.v1.pairing_pb2 import PairReply, PairRequest
from lumabri.v1.pairing_pb2_grpc import add_PairingServicer_to_server

_CAPACITY = Capacity(
    streams=limits.MAX_PAIRING_CALLS,
    streams_per_source=limits.MAX_PAIRING_CALLS_PER_SOURCE,
    message_bytes=limits.KIB,
)


class PairingServer:
    """It is apart from the swarm's own ports, which therefore never serve a stranger.

    `report` is told of each attempt, from any thread, in a sentence for whoever shows the code.
    """

    def __init__(
        self,
        settings: Settings,
        address: Address,
        code: Code,
        invitations: Sequence[Invitation],
        report: Callable[[str], None],
    ) -> None:
        if not settings.encrypt:
            raise BadInput("a code needs TLS; unset LUMABRI_ENCRYPT=0, or use the invitation")
        self._code, self._report = code, report
        self._line = ",".join(invitation.line() for invitation in invitations)
        self._server = Server(replace(settings, token=None), *address, _CAPACITY)
        self.address = Address(address.host, self._server.port)
        add_PairingServicer_to_server(self, self._server.grpc)  # type: ignore[arg-type]
        self._server.start_bare()

    def close(self, grace_s: float | None = None) -> None:
        self._server.stop(grace_s)

    def Pair(
        self, requests: Iterator[PairRequest], context: grpc.ServicerContext
    ) -> Iterator[PairReply]:
        host, first = caller(context).host, next(requests, PairRequest())
        with self._code.guess():
            try:
                handshake = Handshake.of_server(self._code.digits, self._server.key)
                secret = handshake.finish(first.spake2)
                yield PairReply(spake2=handshake.message)
                if not secret.is_confirmed_by(next(requests, PairRequest()).confirmation):
                    raise Denied("the code is wrong; type the one that the origin shows now")
            except BaseException:  # A caller may also just hang up.
                self._report(f"The machine at {host} tried to join, without the right code.")
                raise
        self._code.check_good()  # The caller chose how long to take.
        self._report(f"The machine at {host} has joined.")
        yield PairReply(sealed=secret.seal(self._line))
