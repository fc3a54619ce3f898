"""A donor's use of its disk: checking for room before it fetches, and dropping old versions."""

import logging
import shutil
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import ClassVar
from weakref import WeakSet

from lumabri.disk import disk_errors
from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.store.blocks import blocks_of
from lumabri.store.cache import CACHE_USER, GB, Cache, CacheEntry
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.trust.manifest import BLOCK_BYTES
from lumabri.trust.version import Version

log = logging.getLogger(__name__)

DONOR_USER = "donor"
"""The user under which a donor opens mirrors."""

_MARGIN_SHARE, _MOST_MARGIN_BYTES = 0.02, GB  # A donor never fills this last part of a disk.


class DonorDisk:
    """The disk under a mirror that was opened by `DONOR_USER`.

    A donor removes only mirrors that are closed, and that none but donors have ever opened. In a
    `dedicated` cache, which was given to donors alone, that includes those with no list of users.
    `earlier_keys` are those that the mirror's operator had before its present one.
    """

    # One server may lend both disk and compute, and must not count the same free space twice.
    _in_process: ClassVar[WeakSet["DonorDisk"]] = WeakSet()

    def __init__(
        self,
        mirror: Mirror,
        settings: Settings,
        earlier_keys: Collection[bytes],
        *,
        dedicated: bool = False,
    ) -> None:
        self._earlier_keys = earlier_keys
        self._mirror, self._settings, self._dedicated = mirror, settings, dedicated
        self._device = mirror.folder.stat().st_dev
        self._reserved_bytes = 0
        self._in_process.add(self)

    def stored_bytes(self) -> int:
        """What the mirror takes now."""
        return sum(e.disk_bytes for e in self._entries() if e.root == self._mirror.root)

    def usable_bytes(self) -> int:
        """The most that the mirror could grow to, if the old versions went."""
        old_bytes = sum(entry.disk_bytes for entry in self._old_versions())
        return self._free_bytes() + self.stored_bytes() + old_bytes

    def reserve(self, size_bytes: int, remedy: str) -> None:
        """Refuse unless the mirror can grow to this size.

        Old versions stay if there is room, since their equal blocks save downloads.
        """
        missing_bytes = size_bytes - self.stored_bytes()
        if missing_bytes > self._free_bytes():
            short_bytes = size_bytes - self.usable_bytes()
            if short_bytes > 0:
                raise BadInput(
                    f"this donor needs {size_bytes / GB:.3g} GB for {self._mirror.version.name}, "
                    f"and the disk that holds {self._mirror.folder.parents[1]} is "
                    f"{short_bytes / GB:.3g} GB short; free that much, or {remedy}"
                )
            self.drop_old_versions()
        self._reserved_bytes = size_bytes

    def make_room(self, extents: Sequence[Extent], remedy: str) -> None:
        """Refuse unless the disk can take all of these."""
        mirror, missing = self._mirror, set[tuple[str, int]]()
        for extent in extents:
            if not mirror.has(extent):
                missing.update((extent.file, block) for block in blocks_of(extent))
        present = {file: mirror.present(file) for file in {file for file, _ in missing}}
        missing_bytes = sum(
            min(BLOCK_BYTES, mirror.sizes[file] - block * BLOCK_BYTES)
            for file, block in missing
            if not present[file][block]
        )
        if missing_bytes:
            self.reserve(self.stored_bytes() + missing_bytes, remedy)

    def drop_old_versions(self) -> None:
        for entry in self._old_versions():
            self._remove(entry)

    def trim_others(self, size_bytes: int) -> None:
        """Remove the donor's other mirrors, the stalest first, until they take at most so much."""
        others = self._removable()
        excess_bytes = sum(entry.disk_bytes for entry in others) - size_bytes
        for entry in others:
            if excess_bytes > 0:
                self._remove(entry)
                excess_bytes -= entry.disk_bytes

    def close(self) -> None:
        self._reserved_bytes = 0

    def _free_bytes(self) -> int:
        with disk_errors(self._mirror.folder):
            total_bytes, _, free_bytes = shutil.disk_usage(self._mirror.folder)
        free_bytes -= min(int(_MARGIN_SHARE * total_bytes), _MOST_MARGIN_BYTES)
        for other in list(self._in_process):
            if other is not self and other._device == self._device and other._reserved_bytes:
                free_bytes -= max(0, other._reserved_bytes - other.stored_bytes())
        return max(0, free_bytes)

    def _entries(self) -> list[CacheEntry]:
        with closing(Cache(self._settings)) as cache:
            return cache.entries()

    def _is_own(self, entry: CacheEntry) -> bool:
        return CACHE_USER not in entry.users if self._dedicated else entry.users == {DONOR_USER}

    def _removable(self) -> list[CacheEntry]:
        return [entry for entry in self._entries() if self._is_own(entry) and not entry.in_use]

    def _old_versions(self) -> list[CacheEntry]:
        return [entry for entry in self._removable() if self._replaces(entry.version)]

    def _replaces(self, other: Version | None) -> bool:
        """Another operator's model may have the same name, and is no version of this one."""
        own = self._mirror.version
        if other is None or other.name != own.name:
            return False
        if other.operator_key == own.operator_key:
            return other.serial < own.serial
        return other.operator_key in self._earlier_keys

    def _remove(self, entry: CacheEntry) -> None:
        with closing(Cache(self._settings)) as cache:
            if cache.remove(entry):
                log.info(
                    "dropped %s (%s), which took %.2f GB",
                    entry.name,
                    entry.root.hex()[:12],
                    entry.disk_bytes / GB,
                )
