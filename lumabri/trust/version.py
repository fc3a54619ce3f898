"""Versions: an operator's signed word that a name stands for a model root."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import BadInput
from lumabri.limits import MAX_MODEL_NAME_BYTES
from lumabri.settings import read_lines
from lumabri.trust.keys import SecretKey, is_signed
from lumabri.trust.manifest import HASH_BYTES
from lumabri.trust.ring import Ring

MAX_SERIAL = 2**64 - 1

_PURPOSE = "model version"
_NAME = re.compile(r"\w[\w.+:@-]*(/\w[\w.+:@-]*)?", re.ASCII)
_LINE = re.compile(
    r"v1\s+(\S+)\s+([0-9a-f]{64})\s+([0-9]{1,20})\s+([0-9a-f]{64})\s+([0-9a-f]{128})", re.IGNORECASE
)


@dataclass(frozen=True)
class Version:
    name: str
    root: bytes
    serial: int
    operator_key: bytes
    signature: bytes

    @classmethod
    def sign(cls, key: SecretKey, name: str, root: bytes, serial: int) -> "Version":
        check_name(name)
        if not 0 <= serial <= MAX_SERIAL:
            raise BadInput(f"serial {serial} is out of range; sign with a new key")
        draft = cls(name, root, serial, key.public, b"")
        return replace(draft, signature=key.sign(_PURPOSE, draft._message()))

    def is_genuine(self) -> bool:
        """Whether it is well formed, and signed by the key that it names."""
        return (
            _is_name(self.name)
            and len(self.root) == HASH_BYTES
            and 0 <= self.serial <= MAX_SERIAL
            and is_signed(self.operator_key, _PURPOSE, self._message(), self.signature)
        )

    def line(self) -> str:
        return (
            f"v1 {self.name} {self.root.hex()} {self.serial} "
            f"{self.operator_key.hex()} {self.signature.hex()}\n"
        )

    def _message(self) -> bytes:
        return self.root + self.serial.to_bytes(8, "big") + self.name.encode()


def newest(versions: Iterable[Version], ring: Ring) -> Version | None:
    """The latest key of the ring wins, then the highest serial, then the first to be listed."""
    return max(
        (version for version in versions if version.operator_key in ring),
        key=lambda version: (ring.index(version.operator_key), version.serial),
        default=None,
    )


def read_versions(path: Path, remedy: str | None = None) -> list[Version]:
    """Read and check a file that has one `Version.line` for each version.

    `remedy` is for a bad line, in a file that does not come from `lumabri sign`.
    """
    return list(_read_by_line(path, remedy).values())


def add_version(path: Path, version: Version) -> None:
    """Put a version in a file, in place of its key's earlier ones of that name. The rest stays."""
    lines: dict[int, str] = {}
    with disk_errors(path):
        if path.exists():
            versions = _read_by_line(path)
            lines = dict(enumerate(path.read_text(encoding="utf-8-sig").splitlines(), start=1))
            for number, old in versions.items():
                if (old.name, old.operator_key) == (version.name, version.operator_key):
                    del lines[number]
        write_whole(path, "\n".join([*lines.values(), version.line()]).encode())


def check_name(name: str) -> None:
    if not _is_name(name):
        raise BadInput(
            f"{name[:80]!r} is not a model name; use NAME or OWNER/NAME, of at most "
            f"{MAX_MODEL_NAME_BYTES} letters, digits and _.+:@-"
        )


def _read_by_line(path: Path, remedy: str | None = None) -> dict[int, Version]:
    versions = {}
    for number, line in read_lines(path):
        if not (match := _LINE.fullmatch(line)):
            advice = remedy or "make one with `lumabri sign`"
            raise BadInput(f"{path}, line {number}: not a signature; {advice}")
        name, root, serial, key, signature = match.groups()
        raw = bytes.fromhex
        versions[number] = Version(name, raw(root), int(serial), raw(key), raw(signature))
        if not versions[number].is_genuine():
            advice = remedy or "sign the model again"
            raise BadInput(f"{path}, line {number}: the signature is wrong; {advice}")
    return versions


def _is_name(name: str) -> bool:
    return len(name) <= MAX_MODEL_NAME_BYTES and _NAME.fullmatch(name) is not None
