"""A mirror on disk: sparse files, and a table of which blocks are in them.

    manifest      the model's manifest
    hashes/HEX    the hash lists fetched so far, each named by its digest
    files/PATH    the model's files, at their true sizes
    present       one byte for each block of the model: MISSING, DURABLE or WRITTEN
    checksums-v1  the quick checksum of each block that has matched its hash, and else zeros

A verified block is marked WRITTEN at once, and any process that shares the page cache may read
it. About once a second, one sync turns all such blocks DURABLE. A power cut can lose a
WRITTEN block, so whoever opens a mirror that nobody else has open takes those marks back.

A checksum only saves time: where it does not match, the block's hash decides. So the checksums
are never synced, and may be lost or damaged without harm.
"""

import fcntl
import logging
import mmap
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lumabri.disk import disk_errors, has_sparse_files, locked, write_whole
from lumabri.errors import LumabriError, Unavailable
from lumabri.machine import lock_range, punch_hole, sync_data, unlock_range
from lumabri.store.blocks import runs
from lumabri.store.checksums import CHECKSUM_BYTES, checksum
from lumabri.trust.manifest import BLOCK_BYTES, File, Manifest, digest

log = logging.getLogger(__name__)

MISSING, DURABLE, WRITTEN = b"\0", b"\1", b"\2"
CHECKSUMS_FILE = "checksums-v1"
CLOSED = "the model was closed; open it again"

_SYNC_DELAY_S = 1.0
_CLAIM_PATIENCE_S = 10.0
_CLAIM_POLL_S = 0.005


class SparseFiles:
    """Hold the lock on the folder's parent while making one. It is in use until `close`."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._lock = threading.Lock()
        self._sync_lock = threading.Lock()
        self._unsynced: defaultdict[str, set[int]] = defaultdict(set)
        self._timer: threading.Timer | None = None
        self._checksums_path = folder / CHECKSUMS_FILE

        table = self._table_path = folder / "present"
        size = manifest.block_count + 1  # one to spare, since an empty file cannot be mapped
        if not table.exists() or table.stat().st_size != size:
            _check_room(folder, manifest)
            write_whole(table, MISSING * size)
        with table.open("r+b") as file:
            self._table = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
        self._inodes = {table: table.stat().st_ino}
        alone = not is_in_use(folder)
        self._holder = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._holder, fcntl.LOCK_SH)
            for entry in manifest.files.values():
                self._ensure(entry, alone)
        except BaseException:
            os.close(self._holder)
            raise

    def path(self, file: str) -> Path:
        return self.folder / "files" / file

    def hashes_path(self, file: File) -> Path:
        return self.folder / "hashes" / file.digest.hex()

    def hashes(self, file: File) -> bytes | None:
        """The file's hash list, if it is here and sound."""
        with suppress(OSError):
            if digest(hashes := self.hashes_path(file).read_bytes()) == file.digest:
                return hashes
        return None

    def marks(self, file: str, blocks: range | None = None) -> bytes:
        """One byte for each block, which is zero if it is missing."""
        if blocks is None:
            blocks = range(self.manifest.files[file].block_count)
        first = self.manifest.first_block[file]
        try:
            return self._table[first + blocks.start : first + blocks.stop]
        except ValueError:
            raise Unavailable(CLOSED) from None

    def missing(self, file: str, blocks: range) -> list[int]:
        marks = self.marks(file, blocks)
        return [block for block, mark in zip(blocks, marks, strict=True) if not mark]

    def checksums(self, file: str, blocks: range) -> bytes:
        """Those of these blocks, back to back. They may end early."""
        with suppress(OSError), _descriptor(self._checksums_path, os.O_RDONLY) as table:
            at = (self.manifest.first_block[file] + blocks.start) * CHECKSUM_BYTES
            return os.pread(table, len(blocks) * CHECKSUM_BYTES, at)
        return b""

    def keep_checksum(self, file: str, block: int, data: bytes | memoryview) -> None:
        """Note the checksum of a block that the caller has verified."""
        at = (self.manifest.first_block[file] + block) * CHECKSUM_BYTES
        with (
            suppress(OSError),
            _descriptor(self._checksums_path, os.O_WRONLY | os.O_CREAT) as table,
        ):
            _write_at(table, checksum(data), at)

    @contextmanager
    def opened(self, file: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        self.check_intact(file)
        with disk_errors(self.folder), _descriptor(self.path(file), flags) as descriptor:
            yield descriptor

    def check_intact(self, file: str) -> None:
        """Marks and a mapping describe the same data only while neither file has been replaced."""
        self._stat(self._table_path)
        if self._stat(self.path(file)).st_size != self.manifest.sizes[file]:
            raise LumabriError(f"{self.path(file)} was cut short; restart to mend it")

    def write(self, file: str, block: int, data: bytes) -> None:
        """Store a block that the caller has verified."""
        with self.opened(file, os.O_WRONLY) as descriptor:
            _write_at(descriptor, data, block * BLOCK_BYTES)
        self.keep_checksum(file, block, data)
        with self._table_opened() as table:
            self._mark(table, file, [block], WRITTEN)
        with self._lock:
            self._unsynced[file].add(block)
            if self._timer is None:
                self._timer = threading.Timer(_SYNC_DELAY_S, self.sync)
                self._timer.daemon = False  # so that a process which never closes still syncs
                self._timer.start()

    def sync(self) -> None:
        with self._sync_lock:
            with self._lock:
                unsynced, self._unsynced = self._unsynced, defaultdict(set)
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            for file, blocks in unsynced.items():
                try:
                    with self.opened(file, os.O_WRONLY) as descriptor:
                        sync_data(descriptor)
                    with self._table_locked() as table:
                        marks = self.marks(file)  # another process may have found damage
                        self._mark(table, file, (n for n in sorted(blocks) if marks[n]), DURABLE)
                except LumabriError as error:
                    log.error("%s", error)
                    with suppress(LumabriError):  # whoever opens it next takes them back
                        self.forget(file, sorted(blocks))

    def forget(self, file: str, blocks: Iterable[int]) -> None:
        """Mark blocks missing, durably, so that they are fetched again."""
        with self._table_locked() as table:
            self._mark(table, file, blocks, MISSING)
            sync_data(table)

    @contextmanager
    def claim(self, file: str, blocks: range) -> Iterator[None]:
        """Keep other threads and processes from fetching the same blocks meanwhile.

        Writing a block twice is only wasteful, so we stop waiting for a rival that seems stuck.
        """
        start = self.manifest.first_block[file] + blocks.start
        deadline = time.monotonic() + _CLAIM_PATIENCE_S
        with self._table_opened() as table:
            while time.monotonic() < deadline and MISSING in self.marks(file, blocks):
                if lock_range(table, range(start, start + len(blocks))):
                    break
                time.sleep(_CLAIM_POLL_S)
            try:
                yield
            finally:
                unlock_range(table)

    def discard(self, file: str, blocks: range) -> None:
        """Give the disk space back. Nothing may map these blocks, which turn to zeros."""
        with disk_errors(self.folder), locked(self.folder.parent):
            fcntl.flock(self._holder, fcntl.LOCK_UN)
            shared = is_in_use(self.folder)
            fcntl.flock(self._holder, fcntl.LOCK_SH)
            if shared:
                raise LumabriError(
                    f"cannot shrink {self.folder}; stop the other process that uses it"
                )
            self.sync()
            self.forget(file, blocks)
            with self.opened(file, os.O_RDWR) as descriptor:
                punch_hole(descriptor, *self.manifest.files[file].span(blocks))

    def close(self) -> None:
        try:
            self.sync()
        finally:
            self._table.close()
            os.close(self._holder)

    def _ensure(self, file: File, alone: bool) -> None:
        """Create a file, or recover from a crash, or from somebody's deleting or cutting it."""
        path, marks = self.path(file.path), self.marks(file.path)
        intact = path.is_file() and path.stat().st_size == file.size
        doubtful = (WRITTEN if alone else b"") if intact else WRITTEN + DURABLE
        if any(mark in marks for mark in doubtful):
            self.forget(file.path, (n for n, mark in enumerate(marks) if mark in doubtful))
        if not intact:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as created:
                created.truncate(file.size)
        self._inodes[path] = path.stat().st_ino

    def _stat(self, path: Path) -> os.stat_result:
        """A mapped file keeps its inode, so a namesake made since cannot have the same one."""
        with disk_errors(self.folder), suppress(FileNotFoundError):
            if (stat := path.stat()).st_ino == self._inodes[path]:
                return stat
        raise LumabriError(f"{path} was deleted while in use; restart to fetch it again")

    @contextmanager
    def _table_opened(self) -> Iterator[int]:
        """Marks are not written through the mapping, where a full disk would be a SIGBUS."""
        self._stat(self._table_path)
        with disk_errors(self.folder), _descriptor(self._table_path, os.O_WRONLY) as table:
            yield table

    @contextmanager
    def _table_locked(self) -> Iterator[int]:
        """So that a sync cannot put back a mark which was taken away as it looked."""
        with self._table_opened() as table:
            fcntl.flock(table, fcntl.LOCK_EX)
            yield table

    def _mark(self, table: int, file: str, blocks: Iterable[int], mark: bytes) -> None:
        for run in runs(blocks, BLOCK_BYTES):
            _write_at(table, mark * len(run), self.manifest.first_block[file] + run.start)


def _check_room(folder: Path, manifest: Manifest) -> None:
    """Where files cannot be sparse, a mirror takes the model's whole size at once."""
    size_bytes, free_bytes = sum(manifest.sizes.values()), shutil.disk_usage(folder).free
    if size_bytes > free_bytes and not has_sparse_files(folder):
        raise LumabriError(
            f"the file system of {folder.parents[1]} has no sparse files, as exFAT has none, so it "
            f"needs all {size_bytes / 1e9:.3g} GB of the model, and has {free_bytes / 1e9:.3g} GB "
            "free; set LUMABRI_CACHE to a folder on another disk"
        )


def is_in_use(folder: Path) -> bool:
    """Whether any process has the mirror open. It stays true while the parent is locked."""
    with _descriptor(folder, os.O_RDONLY) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    """A disk that fills up first takes part of a write, and refuses only the rest."""
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)
