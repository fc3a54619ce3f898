"""Which token and which operator keys belong to the swarm that a command names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lumabri.errors import BadInput, LumabriError
from lumabri.rpc import tls
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import connect
from lumabri.rpc.invitation import Invitation, parse_trackers
from lumabri.settings import SavedPubkey, Settings
from lumabri.trust.ring import read_ring

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def invitation_path(settings: Settings) -> Path:
    """Where a server leaves its invitation, for the other commands of its home."""
    return settings.home / "invitation"


def own_invitations(settings: Settings) -> tuple[Invitation, ...]:
    """The invitation to the swarm that this home serves, with one entry for each tracker."""
    path = invitation_path(settings)
    return parse_trackers(f"@{path}") if path.exists() else ()


def accept_invitations(settings: Settings) -> Settings:
    """Take the token and operator keys that `settings.tracker` carries.

    A bare address of this home's own swarm stands for its invitation. A key ring of the user's
    own wins, since an invitation's key goes stale at a rotation.
    """
    trackers = _with_own_invitations(parse_trackers(settings.tracker), settings)
    token = next((tracker.token for tracker in trackers if tracker.token), settings.token)
    keys = dict.fromkeys(tracker.operator_key.hex() for tracker in trackers if tracker.operator_key)
    return replace(
        settings,
        tracker=",".join(tracker.line() for tracker in trackers),
        token=token,
        pubkey=_own_ring(settings.pubkey, trackers) or ",".join(keys) or None,
    )


def _own_ring(pubkey: str | None, trackers: Sequence[Invitation]) -> str | None:
    """A saved ring is left behind only if nothing ties these trackers to its swarm."""
    if not isinstance(pubkey, SavedPubkey):
        return pubkey
    try:
        saved, ring = parse_trackers(pubkey.tracker), read_ring(pubkey)
    except BadInput:
        return pubkey
    addresses, pins = {each.address for each in saved}, {each.pin for each in saved} - {None}
    is_same_swarm = any(
        each.address in addresses or each.pin in pins or each.operator_key in ring
        for each in trackers
    )
    return pubkey if is_same_swarm else None


def _with_own_invitations(
    trackers: Sequence[Invitation], settings: Settings
) -> Sequence[Invitation]:
    """One token serves all of a list, so a list with any other tracker is left as it is."""
    if any(tracker != Invitation(tracker.address) for tracker in trackers):
        return trackers
    own, completed = own_invitations(settings), []
    for tracker in trackers:
        invitation = _find_own(tracker.address, own, settings) if own else None
        if invitation is None:
            return trackers
        completed.append(replace(invitation, address=tracker.address))
    return completed


def _find_own(address: Address, own: Sequence[Invitation], settings: Settings) -> Invitation | None:
    """A machine has many addresses and may run many swarms, so the tracker's key decides.

    While nothing answers, the address does. Whatever answers later must still prove the key.
    """
    if not settings.encrypt:
        return next((each for each in own if each.address == address), None)
    try:
        with connect(address)[0] as connection:
            key = tls.presented_key(connection, address)
    except LumabriError:
        for invitation in own:
            is_same_host = address.host in (invitation.address.host, *_LOOPBACK)
            if is_same_host and address.port == invitation.address.port:
                return invitation
        return None
    return next((each for each in own if each.pin == key), None)
