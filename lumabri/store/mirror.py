"""The verified mirror: a model's files on this disk, filled as they are first used."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import LumabriError, Unavailable
from lumabri.store.blocks import block_hash, blocks_of, check_extent, cut_out, runs
from lumabri.store.cache import Cache
from lumabri.store.checksums import FirstUse, block_checksum, checksum, matches_on_disk, read_block
from lumabri.store.copying import Copier, place_of
from lumabri.store.mapping import Mappings
from lumabri.store.source import Extent
from lumabri.store.sparse import CLOSED, MISSING
from lumabri.telemetry import Notice, Progress, no_progress
from lumabri.trust.manifest import BLOCK_BYTES, File, Manifest, digest
from lumabri.trust.version import Version

log = logging.getLogger(__name__)

_RUN_BLOCKS = 8
_STREAMS = 4
_MENDING_TRIES = 2  # the first may only join a download that had already written the block


class Upstream(Protocol):
    """Where missing parts come from. All that it returns has been checked against the root."""

    @property
    def manifest(self) -> Manifest: ...

    def hashes(self, file: File) -> bytes: ...

    def blocks(self, file: File, blocks: range, hashes: bytes) -> Iterator[bytes]: ...

    def close(self) -> None:
        """Also ends the calls in progress."""


class _Downloads(NamedTuple):
    """Those that bring some blocks: the ones that a caller has started, and those it found."""

    own: set[Future[None]]
    joined: set[Future[None]]


class Mirror:
    """A `Store` that looks for a block in its own files, in other mirrors, and then upstream.

    A block that proves damaged on this disk is marked missing, and so is fetched again.

    It owns `cache` and `upstream`. `ahead_blocks` gives the most to read ahead in each file.
    """

    def __init__(
        self,
        version: Version,
        cache: Cache,
        upstream: Upstream,
        ahead_blocks: Callable[[str], int] = lambda file: 0,
        progress: Progress = no_progress,
    ) -> None:
        self.version = version
        self.manifest = upstream.manifest
        self.root = self.manifest.root
        self.sizes = self.manifest.sizes
        self._cache = cache
        self._upstream = upstream
        self._ahead_blocks = ahead_blocks
        self._progress = progress
        self._files = cache.open(version, self.manifest)
        self.folder = self._files.folder
        self._mappings = Mappings(self._files.opened)
        self._copier = Copier(self._files.opened, self.sizes)
        self._first_use = FirstUse(self.sizes)
        self._damage = Notice(log)
        self._pool = ThreadPoolExecutor(_STREAMS, thread_name_prefix="mirror")
        self._hashes: dict[str, bytes] = {}
        self._hash_locks = {file: threading.Lock() for file in self.sizes}
        self._lock = threading.Lock()
        self._pending: dict[tuple[str, int], Future[None]] = {}
        self._closed = False
        self._closing = threading.Lock()

    def path(self, file: str) -> Path:
        """The sparse file itself. Only ranges that have been through `check` may be read."""
        check_extent(Extent(file, 0, 0), self.sizes)
        return self._files.path(file)

    def present(self, file: str) -> bytes:
        """One byte for each block of the file, which is zero if the block is missing."""
        check_extent(Extent(file, 0, 0), self.sizes)
        return self._files.marks(file)

    def has(self, extent: Extent) -> bool:
        check_extent(extent, self.sizes)
        return MISSING not in self._files.marks(extent.file, blocks_of(extent))

    def read(self, extent: Extent) -> bytes:
        self.read_ahead(extent)
        self.fetch(extent)
        return cut_out(extent, self._mended_blocks(extent.file, blocks_of(extent)))

    def read_stored(self, extent: Extent) -> bytes | None:
        """As `read`, but None in place of fetching what is missing or damaged."""
        if not self.has(extent):
            return None
        blocks = list(self._stored_blocks(extent.file, blocks_of(extent)))
        return cut_out(extent, filter(None, blocks)) if all(blocks) else None

    def check(self, *extents: Extent) -> None:
        self.fetch(*extents)
        self._first_use.check(extents, self._check_blocks)

    def map(self, extent: Extent) -> memoryview:
        self.check(extent)
        self._files.check_intact(extent.file)
        return self._mappings.view(extent)

    def copy(self, extent: Extent, buffer: memoryview, *, direct: bool) -> memoryview:
        self.fetch(extent)
        view = place_of(extent, buffer)
        read = partial(self._copier.copy, extent, buffer, direct, self._is_sound)
        if not self._first_use.copy(extent, read):
            view[:] = cut_out(extent, self._mended_blocks(extent.file, blocks_of(extent)))
        return view

    def anticipate(self, extent: Extent) -> None:
        self._mappings.anticipate(extent)

    def release(self, extent: Extent) -> None:
        self._mappings.release(extent)

    def fetch(self, *extents: Extent) -> None:
        wanted: dict[str, set[int]] = {}
        for extent in extents:
            if not self.has(extent):
                missing = self._files.missing(extent.file, blocks_of(extent))
                wanted.setdefault(extent.file, set()).update(missing)
        if not wanted:
            return
        work = [(file, run) for file in wanted for run in runs(sorted(wanted[file]), _RUN_BLOCKS)]
        total = sum(len(run) for _, run in work) * BLOCK_BYTES
        # Only a few runs are queued at a time, so that other readers get their turn.
        started: deque[tuple[str, range, _Downloads]] = deque()
        queue, done = deque(work), 0
        while queue or started:
            while queue and len(started) <= _STREAMS:
                file, run = queue.popleft()
                started.append((file, run, self._start(file, run)))
            file, run, downloads = started.popleft()
            self._finish(file, run, downloads)
            done += len(run) * BLOCK_BYTES
            self._progress(f"Fetching {self.version.name}", done, total)

    def fetch_quietly(self, extent: Extent) -> None:
        """As `fetch`, for a small range that nobody waits for, so it reports no progress."""
        check_extent(extent, self.sizes)
        blocks = blocks_of(extent)
        self._finish(extent.file, blocks, self._start(extent.file, blocks))

    def read_ahead(self, extent: Extent) -> None:
        """Start on what follows a range that is about to be read, if the reader seems sequential.

        The evidence is the run of blocks already here before the range. The window is twice that.
        """
        check_extent(extent, self.sizes)
        file, blocks = extent.file, blocks_of(extent)
        most = self._ahead_blocks(file)
        before = self._files.marks(file, range(max(0, blocks.start - most), blocks.start))
        stop = blocks.stop + min(most, 2 * len(before.rpartition(MISSING)[2]))
        if stop - blocks.stop >= _RUN_BLOCKS:
            stop -= stop % _RUN_BLOCKS  # advance by whole runs, not by a call for each block
        stop = min(stop, self.manifest.files[file].block_count)
        if stop > blocks.stop:
            self._start(file, range(max(blocks.start, blocks.stop - _RUN_BLOCKS), stop))

    def discard(self, extent: Extent) -> None:
        """Free the blocks that a range touches. Only for a mirror that nothing maps."""
        self._files.discard(extent.file, blocks_of(extent))

    def hashes(self, file: str) -> bytes:
        """The file's hash list."""
        entry = self.manifest.files[file]
        with self._hash_locks[file]:
            if file not in self._hashes:
                self._hashes[file] = self._load_hashes(entry) if entry.size else b""
            return self._hashes[file]

    def close(self) -> None:
        """Any thread may call it, and each returns only once the mirror is closed."""
        with self._closing:
            with self._lock:
                if self._closed:
                    return
                self._closed = True
            self._upstream.close()
            self._pool.shutdown()
            self._mappings.close()
            self._copier.close()
            self._files.close()
            self._cache.close()

    def _check_blocks(self, file: str, blocks: range) -> None:
        checksums = self._files.checksums(file, blocks)
        with self._files.opened(file) as opened:
            wanted = ((n, block_checksum(checksums, n - blocks.start)) for n in blocks)
            if all(matches_on_disk(opened, block, right) for block, right in wanted):
                return
        for _ in self._mended_blocks(file, blocks):
            pass

    def _mended_blocks(self, file: str, blocks: range) -> Iterator[bytes]:
        for block, data in zip(blocks, self._stored_blocks(file, blocks), strict=True):
            yield data or self._fetch_again(file, block)

    def _stored_blocks(self, file: str, blocks: range) -> Iterator[bytes | None]:
        """The data of each block, or None for one that was damaged and is now missing."""
        with self._files.opened(file) as descriptor:
            for block in blocks:
                data = read_block(descriptor, block)
                if self._is_sound(file, block, data):
                    yield data
                else:
                    self._files.forget(file, [block])
                    self._damage.say(
                        f"{file} of {self.version.name} was damaged on this disk; "
                        "fetching that part again"
                    )
                    yield None

    def _is_sound(self, file: str, block: int, data: bytes | memoryview) -> bool:
        if checksum(data) == self._files.checksums(file, range(block, block + 1)):
            return True
        if digest(data) != block_hash(self.hashes(file), block):
            return False
        self._files.keep_checksum(file, block, data)
        return True

    def _fetch_again(self, file: str, block: int) -> bytes:
        blocks = range(block, block + 1)
        for _ in range(_MENDING_TRIES):
            try:
                self.fetch(Extent(file, *self.manifest.files[file].span(blocks)))
            except Unavailable as error:
                raise Unavailable(
                    f"MiB {block} of {file} was damaged on this disk, and must be fetched again "
                    f"from the swarm: {error}"
                ) from None
            (data,) = self._stored_blocks(file, blocks)
            if data:
                return data
        raise LumabriError(
            f"the disk does not keep what is written to {self.path(file)}; "
            "point LUMABRI_CACHE at another disk"
        )

    def _load_hashes(self, file: File) -> bytes:
        if hashes := self._files.hashes(file):
            return hashes
        path = self._files.hashes_path(file)
        hashes = self._cache.index.find(file.digest) or self._upstream.hashes(file)
        with disk_errors(self.folder):
            write_whole(path, hashes)
        self._cache.index.add(path, [(file.digest, 0, len(hashes))])
        return hashes

    def _start(self, file: str, blocks: range) -> _Downloads:
        with self._lock:
            if self._closed:
                raise Unavailable(CLOSED)
            missing = self._files.missing(file, blocks)
            new = [block for block in missing if (file, block) not in self._pending]
            joined = {self._pending[file, n] for n in missing if (file, n) in self._pending}
            for run in runs(new, _RUN_BLOCKS):
                download = self._pool.submit(self._fill, self.manifest.files[file], run)
                self._pending.update({(file, block): download for block in run})
            return _Downloads({self._pending[file, block] for block in new}, joined)

    def _finish(self, file: str, blocks: range, downloads: _Downloads) -> None:
        """Only a caller's own download can fail it.

        An earlier one may have failed on a block that it does not need, or asked fewer peers.
        """
        while True:
            for download in downloads.own:
                download.result()
            if not any(download.exception() for download in downloads.joined):
                return
            downloads = self._start(file, blocks)

    def _fill(self, file: File, blocks: range) -> None:
        places = []
        try:
            hashes = self.hashes(file.path)
            with self._files.claim(file.path, blocks):
                missing = self._files.missing(file.path, blocks)
                self._cache.make_room(len(missing) * BLOCK_BYTES)
                for block, data in self._gather(file, missing, hashes):
                    self._files.write(file.path, block, data)
                    places.append((block_hash(hashes, block), block * BLOCK_BYTES, len(data)))
        finally:
            with self._lock:
                for block in blocks:
                    del self._pending[file.path, block]
            if places:
                self._cache.index.add(self._files.path(file.path), places)

    def _gather(self, file: File, blocks: list[int], hashes: bytes) -> Iterator[tuple[int, bytes]]:
        twins: dict[bytes, list[int]] = {}
        for block in blocks:
            twins.setdefault(block_hash(hashes, block), []).append(block)
        absent = []
        for wanted, equal in twins.items():
            if data := self._cache.index.find(wanted):
                yield from ((block, data) for block in equal)
            else:
                absent.append(equal[0])
        for run in runs(absent, _RUN_BLOCKS):
            for first, data in zip(run, self._upstream.blocks(file, run, hashes), strict=True):
                yield from ((block, data) for block in twins[block_hash(hashes, first)])
