"""Offers to and from their messages. Whatever is read here came from a stranger."""

import functools
import zlib

from lumabri import limits
from lumabri.bitset import Bitset
from lumabri.errors import BadInput
from lumabri.kernels import SLICES
from lumabri.settings import is_machine_name
from lumabri.tracker.holdings import ExpertHolding, FileHolding, Offer, Service
from lumabri.trust.roster import Roster
from lumabri.trust.version import Version
from lumabri.v1 import tracker_pb2 as pb

_LONGEST_IP = len("ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255")
_PROOF_BYTES = 32

# Every peer of a model repeats the same signature.
_is_genuine = functools.lru_cache(limits.MAX_MODELS)(Version.is_genuine)


def set_to_wire(members: Bitset) -> bytes:
    size = (members.end + 7) // 8
    return zlib.compress(members.bits.to_bytes(size, "little")) if members else b""


def set_from_wire(data: bytes, size: int = limits.MAX_SET_MEMBERS) -> Bitset:
    """Read a set whose members are all below `size`."""
    inflater = zlib.decompressobj()
    try:
        members = int.from_bytes(inflater.decompress(data, size // 8 + 2), "little")
    except zlib.error:
        raise BadInput("a set is not a zlib stream; see tracker.proto") from None
    if data and (not inflater.eof or inflater.unused_data or members >> size):
        raise BadInput(f"a set is cut short, or has members past {size}; see tracker.proto")
    return Bitset.from_bits(members)


def version_to_wire(version: Version) -> pb.ModelVersion:
    return pb.ModelVersion(**vars(version))


def version_from_wire(message: pb.ModelVersion) -> Version:
    """The signature is checked. Whether its key deserves trust is for the caller to say."""
    version = Version(
        message.name, message.root, message.serial, message.operator_key, message.signature
    )
    if message.ByteSize() > limits.KIB or not _is_genuine(version):
        raise BadInput("a model version has a bad name or a wrong signature; sign it again")
    return version


def offer_to_wire(offer: Offer) -> pb.Offer:
    return pb.Offer(
        host=offer.host,
        maintainer_port=offer.ports.get(Service.MAINTAINER, 0),
        executor_port=offer.ports.get(Service.EXECUTOR, 0),
        files=map(_files_to_wire, offer.files),
        experts=map(_experts_to_wire, offer.experts),
        membership=offer.membership,
        roster=pb.Roster(**vars(offer.roster)) if offer.roster else None,
        machine_name=offer.machine_name,
    )


def offer_from_wire(message: pb.Offer) -> Offer:
    if len(message.files) + len(message.experts) > limits.MAX_HOLDINGS_PER_PEER:
        raise BadInput(f"an offer has over {limits.MAX_HOLDINGS_PER_PEER} holdings; offer fewer")
    # Sets are compressed, so the size that counts is the one that they could inflate to.
    members = sum(3 * holding.piece_count for holding in message.files) + sum(
        3 * holding.per_layer * set_from_wire(holding.layers, limits.MAX_LAYERS).end
        for holding in message.experts
    )
    if members // 8 > limits.MAX_OFFER_BYTES:
        raise BadInput(f"an offer inflates past {limits.MAX_OFFER_BYTES} bytes; offer less")
    ports = {Service.MAINTAINER: message.maintainer_port, Service.EXECUTOR: message.executor_port}
    if max(ports.values()) > 65535 or len(message.host) > _LONGEST_IP:
        raise BadInput("an offer has an impossible address; give an IP address and real ports")
    return Offer(
        message.host,
        {service: port for service, port in ports.items() if port},
        tuple(map(_files_from_wire, message.files)),
        tuple(map(_experts_from_wire, message.experts)),
        message.membership[:_PROOF_BYTES],
        _roster_from_wire(message.roster) if message.HasField("roster") else None,
        message.machine_name if is_machine_name(message.machine_name) else "",
    )


def _roster_from_wire(message: pb.Roster) -> Roster:
    """Its signatures are left to the chatter, which checks only those of origins that it knows."""
    peers, endorsements = message.peers, message.endorsements
    if len(peers) > limits.MAX_VOUCHED_PEERS or len(endorsements) > limits.MAX_RING_KEYS:
        raise BadInput(
            f"a roster has over {limits.MAX_VOUCHED_PEERS} peers or "
            f"{limits.MAX_RING_KEYS} endorsements; list fewer"
        )
    return Roster(
        origin=message.origin,
        serial=message.serial,
        peers=tuple(peers),
        all_members=message.all_members,
        endorsements=tuple(endorsements),
        signature=message.signature,
    )


def _files_to_wire(holding: FileHolding) -> pb.FileHolding:
    return pb.FileHolding(
        version=version_to_wire(holding.version),
        piece_count=holding.piece_count,
        piece_bytes=holding.piece_bytes,
        held=set_to_wire(holding.held),
        quota_bytes=holding.quota_bytes,
        claimed=set_to_wire(holding.claimed),
        is_copy=holding.is_copy,
        coming=set_to_wire(holding.coming),
    )


def _files_from_wire(message: pb.FileHolding) -> FileHolding:
    count = message.piece_count
    if count > limits.MAX_SET_MEMBERS or not 0 < message.piece_bytes <= limits.MAX_FILE_BYTES:
        raise BadInput(f"pieces must have a size, and number at most {limits.MAX_SET_MEMBERS}")
    return FileHolding(
        version=version_from_wire(message.version),
        piece_count=count,
        piece_bytes=message.piece_bytes,
        held=set_from_wire(message.held, count),
        quota_bytes=message.quota_bytes,
        claimed=set_from_wire(message.claimed, count),
        is_copy=message.is_copy,
        coming=set_from_wire(message.coming, count),
    )


def _experts_to_wire(holding: ExpertHolding) -> pb.ExpertHolding:
    return pb.ExpertHolding(
        version=version_to_wire(holding.version),
        layers=set_to_wire(holding.layers),
        per_layer=holding.per_layer,
        held=set_to_wire(holding.held),
        fingerprint=holding.fingerprint,
        capacity=holding.capacity,
        claimed=set_to_wire(holding.claimed),
        allowed=set_to_wire(holding.allowed),
        streamed=holding.streamed,
        whole_layers=set_to_wire(holding.whole_layers),
        resident=holding.resident,
        ram_bytes=holding.ram_bytes,
        slices=set_to_wire(holding.slices),
        speed_bytes_s=holding.speed_bytes_s,
        wants_spans=holding.wants_spans,
        most_slices=holding.most_slices,
        claimed_slices=set_to_wire(holding.claimed_slices),
    )


def _experts_from_wire(message: pb.ExpertHolding) -> ExpertHolding:
    layers = set_from_wire(message.layers, limits.MAX_LAYERS)
    count = layers.end * message.per_layer
    if not 0 < count <= limits.MAX_SET_MEMBERS or message.per_layer > limits.MAX_EXPERTS_PER_LAYER:
        raise BadInput(f"a model must have from 1 to {limits.MAX_SET_MEMBERS} experts")
    fingerprint = dict(message.fingerprint)
    if len(repr(fingerprint)) > limits.MAX_FINGERPRINT_CHARS:
        raise BadInput(f"a fingerprint is over {limits.MAX_FINGERPRINT_CHARS} characters long")
    return ExpertHolding(
        version=version_from_wire(message.version),
        layers=layers,
        per_layer=message.per_layer,
        held=set_from_wire(message.held, count),
        fingerprint=fingerprint,
        capacity=message.capacity,
        claimed=set_from_wire(message.claimed, count),
        allowed=set_from_wire(message.allowed, count),
        streamed=message.streamed,
        whole_layers=set_from_wire(message.whole_layers, limits.MAX_LAYERS),
        resident=message.resident,
        ram_bytes=message.ram_bytes,
        slices=set_from_wire(message.slices, (limits.MAX_LAYERS + 1) * SLICES),
        speed_bytes_s=message.speed_bytes_s,
        wants_spans=message.wants_spans,
        most_slices=min(message.most_slices, SLICES),
        claimed_slices=set_from_wire(message.claimed_slices, SLICES),
    )
