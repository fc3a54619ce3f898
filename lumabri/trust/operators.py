"""The operators that a machine has trusted on first use."""

from collections.abc import Collection
from pathlib import Path

from lumabri.disk import disk_errors, locked, write_whole
from lumabri.errors import BadInput
from lumabri.settings import read_lines
from lumabri.trust.keys import parse_public
from lumabri.trust.ring import Ring


class KnownOperators:
    """Lines of `TRACKER NAME KEY`: whose versions were accepted where, newest last."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def rings(self, trackers: Collection[str]) -> dict[str, Ring]:
        """The keys of each model that was used through any of the trackers."""
        rings: dict[str, Ring] = {}
        for tracker, name, key in self._entries():
            if tracker in trackers and key not in rings.get(name, ()):
                rings[name] = (*rings.get(name, ()), key)
        return rings

    def record(self, trackers: Collection[str], name: str, key: bytes) -> None:
        with disk_errors(self.path), locked(self.path.parent):
            entries = self._entries()
            if new := [tracker for tracker in trackers if (tracker, name, key) not in entries]:
                old = self.path.read_bytes().rstrip() + b"\n" if self.path.exists() else b""
                lines = "".join(f"{tracker} {name} {key.hex()}\n" for tracker in new)
                write_whole(self.path, old + lines.encode())

    def _entries(self) -> list[tuple[str, str, bytes]]:
        with disk_errors(self.path):
            lines = read_lines(self.path) if self.path.exists() else []
        entries = []
        for number, line in lines:
            place = f"{self.path}, line {number}"
            if len(words := line.split()) != 3:
                raise BadInput(f"{place}: write HOST:PORT, a model's name and its operator's key")
            entries.append((words[0].lower(), words[1], parse_public(words[2], place)))
        return entries
