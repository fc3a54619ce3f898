"""The folder of mirrors: opening, listing, checking and evicting them."""

import logging
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from lumabri.disk import disk_errors, locked, make_private, write_whole
from lumabri.errors import LumabriError
from lumabri.limits import MIB
from lumabri.settings import Settings
from lumabri.store.blocks import block_hash
from lumabri.store.checksums import read_block
from lumabri.store.index import ContentIndex
from lumabri.store.sparse import CHECKSUMS_FILE, SparseFiles, is_in_use
from lumabri.telemetry import Notice, Progress, no_progress
from lumabri.trust.manifest import BLOCK_BYTES, File, Manifest, digest
from lumabri.trust.version import Version, read_versions

log = logging.getLogger(__name__)

GB = 10**9
CACHE_USER = "user"
"""Who opens a mirror, unless it is a donor: a chat, a command or a program of this machine's."""

_USERS_FILE = "users-v1"
_RECOUNT_BYTES = 256 * MIB  # other processes fill the cache too


@dataclass(frozen=True)
class CacheEntry:
    """One mirror. `version` is the one under which it was last opened, if that is still legible."""

    folder: Path
    version: Version | None
    disk_bytes: int
    used_at: float
    in_use: bool
    users: frozenset[str]  # all who have opened it

    @property
    def root(self) -> bytes:
        return bytes.fromhex(self.folder.name)

    @property
    def name(self) -> str:
        return self.version.name if self.version else "?"


class Cache:
    """Mirrors are made, opened and removed under one lock, so none is removed while it is open."""

    def __init__(self, settings: Settings, user: str = CACHE_USER) -> None:
        self._user = user
        self.folder = (settings.cache or settings.home / "cache") / "v1"
        self.index = ContentIndex(settings.cas or settings.home / "cas")
        self._cap_bytes = None if settings.cache_gb is None else int(settings.cache_gb * GB)
        self._lock = threading.Lock()
        self._allowance_bytes = -1
        self._over_cap = Notice(log)

    def manifest(self, root: bytes) -> Manifest | None:
        """The manifest with this root, if any mirror on this machine has it."""
        with suppress(OSError):
            if digest(data := (self.folder / root.hex() / "manifest").read_bytes()) == root:
                return Manifest.decode(data)
        return Manifest.decode(found) if (found := self.index.find(root)) else None

    def open(self, version: Version, manifest: Manifest) -> SparseFiles:
        folder = self.folder / manifest.root.hex()
        make_private(self.folder)  # The weights may be a private swarm's.
        with disk_errors(folder), locked(self.folder):
            users = _users(folder) | {self._user}
            _update(folder / _USERS_FILE, "".join(f"{user}\n" for user in sorted(users)).encode())
            if _update(folder / "manifest", manifest.encoded):
                self.index.add(folder / "manifest", [(manifest.root, 0, len(manifest.encoded))])
            _update(folder / "version", version.line().encode())
            os.utime(folder)
            files = SparseFiles(folder, manifest)
        self.make_room(0)
        return files

    def entries(self) -> list[CacheEntry]:
        """Least recently opened first."""
        with disk_errors(self.folder), locked(self.folder):
            entries = [_entry(folder) for folder in self.folder.glob("[0-9a-f]" * 64)]
        return sorted(entries, key=lambda entry: entry.used_at)

    def remove(self, entry: CacheEntry) -> bool:
        """Returns false, and removes nothing, if the mirror is open."""
        with disk_errors(entry.folder), locked(self.folder):
            if entry.folder.exists():
                if is_in_use(entry.folder):
                    return False
                # The marks go first, so that a crash leaves none for data that is gone.
                (entry.folder / "present").unlink(missing_ok=True)
                shutil.rmtree(entry.folder)
        self.index.forget(entry.folder)
        return True

    def trim(self, size_bytes: int) -> int:
        """Evict whole mirrors until the rest fit, or are all open. Returns the room then left."""
        entries = self.entries()
        room_bytes = size_bytes - sum(entry.disk_bytes for entry in entries)
        for entry in entries:
            if room_bytes < 0 and self.remove(entry):
                log.info("evicted %s (%s) from the cache", entry.name, entry.root.hex()[:12])
                room_bytes += entry.disk_bytes
        return room_bytes

    def make_room(self, size_bytes: int) -> None:
        """Keep to the cap, given that so much is about to be written."""
        if self._cap_bytes is None:
            return
        with self._lock:
            self._allowance_bytes -= size_bytes
            if self._allowance_bytes >= 0:
                return
            room_bytes = self.trim(self._cap_bytes - size_bytes)
            self._allowance_bytes = (
                _RECOUNT_BYTES if room_bytes < 0 else min(room_bytes, _RECOUNT_BYTES)
            )
            if room_bytes < 0:
                self._over_cap.say(
                    "the models in use need more than LUMABRI_CACHE_GB, and so exceed it"
                )

    def verify(self, entry: CacheEntry, progress: Progress = no_progress) -> dict[str, list[int]]:
        """Hash every block again. Returns the damaged ones of each file, which are now missing."""
        if not (manifest := self.manifest(entry.root)):
            raise LumabriError(
                f"the manifest in {entry.folder} is damaged; use the model again, or remove it"
            )
        with disk_errors(entry.folder), locked(self.folder):
            files = SparseFiles(entry.folder, manifest)
        with closing(files):
            self.index.add(entry.folder / "manifest", [(entry.root, 0, len(manifest.encoded))])
            damage = {}
            done = 0
            for file in manifest.files.values():
                if damaged := self._verify_file(files, file):
                    files.forget(file.path, damaged)
                    damage[file.path] = damaged
                done += file.size
                progress(f"Checking {entry.name}", done, manifest.size_bytes)
        return damage

    def close(self) -> None:
        self.index.close()

    def _verify_file(self, files: SparseFiles, file: File) -> list[int]:
        """What is sound goes into the index again. Without its hash list, no block is."""
        present = [block for block, mark in enumerate(files.marks(file.path)) if mark]
        if not present or not (hashes := files.hashes(file)):
            return present
        self.index.add(files.hashes_path(file), [(file.digest, 0, len(hashes))])
        sound, damaged = [], []
        with files.opened(file.path) as descriptor:
            for block in present:
                data = read_block(descriptor, block)
                if digest(data) == (wanted := block_hash(hashes, block)):
                    sound.append((wanted, block * BLOCK_BYTES, len(data)))
                else:
                    damaged.append(block)
        self.index.add(files.path(file.path), sound)
        return damaged


def _update(path: Path, data: bytes) -> bool:
    if stale := not path.exists() or path.read_bytes() != data:
        write_whole(path, data)
    return stale


def _users(folder: Path) -> frozenset[str]:
    """A mirror without a list of them may have been anyone's."""
    with suppress(OSError, ValueError):
        return frozenset((folder / _USERS_FILE).read_text().splitlines())
    return frozenset(["unknown"] if folder.exists() else [])


def _entry(folder: Path) -> CacheEntry:
    version = None
    with suppress(LumabriError):
        version = next(iter(read_versions(folder / "version")), None)
    return CacheEntry(
        folder,
        version,
        sum(_allocated(folder)),
        folder.stat().st_mtime,
        is_in_use(folder),
        _users(folder),
    )


def _allocated(folder: Path) -> Iterator[int]:
    tables = ("manifest", "present", "version", _USERS_FILE, CHECKSUMS_FILE)
    for part in (*tables, "hashes/*", "files/**/*"):
        for path in folder.glob(part):
            with suppress(FileNotFoundError):
                yield path.lstat().st_blocks * 512
