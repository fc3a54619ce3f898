"""Trading a code for the invitation."""

import queue
from dataclasses import replace

import grpc

from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.limits import MAX_HANDSHAKE_S
from lumabri.pairing.code import ANOTHER_CODE
from lumabri.pairing.handshake import Handshake
from lumabri.rpc import tls
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import Dialer, connect
from lumabri.rpc.invitation import Invitation, parse_trackers
from lumabri.rpc.status import Denied, calling
from lumabri.settings import Settings
from lumabri.v1.pairing_pb2 import PairReply, PairRequest
from lumabri.v1.pairing_pb2_grpc import PairingStub


def pair(settings: Settings, address: Address, digits: str) -> str:
    """The invitation that the machine at `address` hands out, as a value for `Settings.tracker`.

    Raises `Denied` if the two sides do not have the same code. Nothing is stored either way.
    """
    if not settings.encrypt:
        raise BadInput("a code needs TLS; unset LUMABRI_ENCRYPT=0, or use the invitation")
    key = _presented_key(address)
    # Until it has proved the code, the far end must not see even a proof of another swarm's token.
    dialer = Dialer(replace(settings, token=None))
    with dialer.channel(address, key) as channel, calling(f"the machine at {address.host}"):
        line = _exchange(channel, Handshake.of_joiner(digits, key))
    if line is None:
        raise Denied(
            f"the machine at {address.host} does not know that code, so it is not the one that "
            "shows it; choose the address that is shown beside the code"
        )
    return _checked(line, address)


def _presented_key(address: Address) -> bytes:
    try:
        with connect(address)[0] as connection:
            return tls.presented_key(connection, address)
    except LumabriError:
        raise Unavailable(
            f"nothing takes a code at {address}: it has expired or been withdrawn, or a firewall "
            f"is in the way; {ANOTHER_CODE}"
        ) from None


def _exchange(channel: grpc.Channel, handshake: Handshake) -> str | None:
    requests: queue.SimpleQueue[PairRequest | None] = queue.SimpleQueue()
    requests.put(PairRequest(spake2=handshake.message))
    replies = PairingStub(channel).Pair(iter(requests.get, None), timeout=MAX_HANDSHAKE_S)
    try:
        secret = handshake.finish(next(replies, PairReply()).spake2)
        requests.put(PairRequest(confirmation=secret.confirmation))
        return secret.unseal(next(replies, PairReply()).sealed)
    finally:
        requests.put(None)


def _checked(line: str, address: Address) -> str:
    """Each entry is parsed alone, since a list may also name a file, and this one must not."""
    try:
        line = ",".join(Invitation.parse(entry).line() for entry in line.split(","))
        parse_trackers(line)
    except BadInput:
        raise LumabriError(
            f"the machine at {address.host} sent no invitation that can be read; "
            "run the same release of Lumabri on both"
        ) from None
    return line
