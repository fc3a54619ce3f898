"""Rosters: an origin's signed word on which peers it vouches for. Trackers only carry them."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lumabri.config_file import read_text
from lumabri.disk import disk_errors, locked, write_whole
from lumabri.errors import BadInput
from lumabri.trust.keys import KEY_BYTES, SecretKey, is_signed

_SIGNATURE_BYTES = 64
_FORMAT = 1
_PURPOSE = "roster"
_ENDORSEMENT_PURPOSE = "origin"


@dataclass(frozen=True)
class Roster:
    """tracker.proto says what each field means."""

    origin: bytes
    serial: int
    peers: tuple[bytes, ...]
    all_members: bytes
    endorsements: tuple[bytes, ...]
    signature: bytes

    def is_genuine(self) -> bool:
        """Whether it is well formed, and signed by the origin that it names."""
        return (
            0 <= self.serial < 2**64
            and all(len(key) == KEY_BYTES for key in self.peers)
            and all(len(each) == KEY_BYTES + _SIGNATURE_BYTES for each in self.endorsements)
            and is_signed(self.origin, _PURPOSE, self.message(), self.signature)
        )

    def is_endorsed_by(self, operator_key: bytes) -> bool:
        """Whether that operator has signed that this origin is one of theirs."""
        ours = next((each for each in self.endorsements if each.startswith(operator_key)), None)
        if ours is None:
            return False
        return is_signed(operator_key, _ENDORSEMENT_PURPOSE, self.origin, ours[KEY_BYTES:])

    def message(self) -> bytes:
        """What the origin signs."""
        parts = b"".join(self.peers), self.all_members, b"".join(self.endorsements)
        return self.serial.to_bytes(8) + b"".join(len(part).to_bytes(4) + part for part in parts)


class SavedRosters:
    """The newest roster that this home has seen of each origin, so that nobody can turn it back."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "rosters"

    def read_all(self) -> list[Roster]:
        return [_read(path) for path in self._folder.glob("[0-9a-f]" * 64)]

    def latest(self, origin: bytes) -> Roster | None:
        path = self._folder / origin.hex()
        return _read(path) if path.exists() else None

    def record(self, roster: Roster) -> None:
        with disk_errors(self._folder), locked(self._folder):
            latest = self.latest(roster.origin)
            if latest is None or roster.serial > latest.serial:
                write_whole(self._folder / roster.origin.hex(), _encode(roster), mode=0o600)

    def sign_next(
        self,
        origin: SecretKey,
        peers: Iterable[bytes],
        all_members: bytes,
        operators: Sequence[SecretKey],
    ) -> Roster:
        """Sign and save an origin's newest roster. An unchanged one keeps its serial.

        The serial is the time in milliseconds, so it rises even where the last is not on record.
        It also passes those of the origin's other keys, whose rosters this one replaces.
        """
        endorsements = tuple(
            key.public + key.sign(_ENDORSEMENT_PURPOSE, origin.public) for key in operators
        )
        draft = Roster(origin.public, 0, tuple(sorted(peers)), all_members, endorsements, b"")
        earlier = (
            saved
            for saved in self.read_all()
            if saved.origin == origin.public
            or any(saved.is_endorsed_by(key.public) for key in operators)
        )
        latest = max(earlier, key=lambda saved: saved.serial, default=None)
        if latest and replace(latest, serial=0, signature=b"") == draft:
            return latest
        floor = latest.serial + 1 if latest else 0
        draft = replace(draft, serial=max(floor, time.time_ns() // 1_000_000))
        roster = replace(draft, signature=origin.sign(_PURPOSE, draft.message()))
        self.record(roster)
        return roster


def _encode(roster: Roster) -> bytes:
    return json.dumps({"format": _FORMAT, **vars(roster)}, default=bytes.hex, indent=1).encode()


def _read(path: Path) -> Roster:
    damaged = BadInput(f"{path} is damaged; delete it, and the origin will send it again")
    try:
        saved = json.loads(read_text(path))
        if saved["format"] != _FORMAT:
            raise BadInput(f"{path} is in an unknown format; upgrade lumabri, or delete the file")
        roster = Roster(
            bytes.fromhex(saved["origin"]),
            int(saved["serial"]),
            tuple(map(bytes.fromhex, saved["peers"])),
            bytes.fromhex(saved["all_members"]),
            tuple(map(bytes.fromhex, saved["endorsements"])),
            bytes.fromhex(saved["signature"]),
        )
    except (ValueError, KeyError, TypeError, OverflowError):
        raise damaged from None
    if not roster.is_genuine() or roster.origin.hex() != path.name:
        raise damaged
    return roster
