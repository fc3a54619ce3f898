"""What a machine remembers of versions, so that nobody can turn it back."""

import time
from pathlib import Path

from lumabri.disk import disk_errors, locked
from lumabri.errors import BadInput
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version, add_version, read_versions

_REMEDY = "the line is damaged, so delete it, and it is written again when its model is next used"


class Ledger:
    """The highest serial so far of each name under each key."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def versions(self) -> list[Version]:
        with disk_errors(self.path):
            return read_versions(self.path, _REMEDY) if self.path.exists() else []

    def latest(self, name: str, key: bytes) -> Version | None:
        return next((v for v in self.versions() if (v.name, v.operator_key) == (name, key)), None)

    def record(self, version: Version) -> None:
        with disk_errors(self.path), locked(self.path.parent):
            latest = self.latest(version.name, version.operator_key)
            if latest is None or version.serial > latest.serial:
                add_version(self.path, version)


def sign_next(
    key: SecretKey, name: str, root: bytes, home: Path, serial: int | None = None
) -> Version:
    """Sign a root as the newest version of a name. An unchanged model keeps its version.

    The serial is the time in milliseconds, so it rises even where the last is not on record.
    """
    ledger = Ledger(home / "signed_versions")
    latest = ledger.latest(name, key.public)
    if latest and latest.root == root and serial in (None, latest.serial):
        return latest
    floor = latest.serial + 1 if latest else 0
    if serial is None:
        serial = max(floor, time.time_ns() // 1_000_000)
    elif serial < floor:
        raise BadInput(f"{name} is already at serial {floor - 1}; give a higher one, or none")
    version = Version.sign(key, name, root, serial)
    ledger.record(version)
    return version
