"""The peers that have been caught lying."""

import logging
from pathlib import Path

from lumabri.tracker.holdings import Service
from lumabri.trust.keys import read_public_file

_log = logging.getLogger(__name__)

_HEADER = "# Peers that gave a wrong result (format 1). Delete a line to lift its ban.\n"


class Bans:
    """A wrong result is remembered in `path`.

    Wrong bytes are remembered only for this run: they cannot get past their hashes, and a damaged
    disk is their likeliest cause.
    """

    def __init__(self, home: Path) -> None:
        self.path = home / "banned_peers"
        stored = read_public_file(self.path) if self.path.exists() else ()
        self._keys = {Service.EXECUTOR: set(stored), Service.MAINTAINER: set[bytes]()}

    def has(self, key: bytes, service: Service) -> bool:
        return key in self._keys[service]

    def add(self, key: bytes, service: Service) -> None:
        is_new = not self.has(key, service)
        self._keys[service].add(key)
        if is_new and service is Service.EXECUTOR:
            self._store(key)

    def _store(self, key: bytes) -> None:
        try:
            with self.path.open("a+b") as file:
                # The leading newline keeps the key off a last line that an editor left open.
                file.write(("\n" if file.tell() else _HEADER).encode() + key.hex().encode() + b"\n")
        except OSError as error:
            _log.warning("the ban ends with this run: %s: %s", self.path, error.strerror)
