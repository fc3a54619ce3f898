"""A maintainer that holds what the tracker assigns, and follows the model to each new version."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import grpc

from lumabri.bitset import Bitset
from lumabri.disk import has_sparse_files
from lumabri.errors import BadInput
from lumabri.peer.donor_disk import DONOR_USER, DonorDisk
from lumabri.peer.files.maintainer import Maintainer
from lumabri.routine import Routine
from lumabri.settings import Settings, typed_path
from lumabri.store.cache import GB
from lumabri.store.mirror import Mirror
from lumabri.store.slice import Slice
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.files import open_version
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Tally
from lumabri.tracker.holdings import FileHolding, Service
from lumabri.tracker.pieces import assign_pieces
from lumabri.trust.version import Version

log = logging.getLogger(__name__)

# After idling this long, a donor with room chooses for itself, and retries what failed. So neither
# a donor that sits on its share nor one that offers what it lacks can hold the others up.
_PATIENCE_S = 60.0


class DiskDonor:
    """A `Role`. Its `folder` is a cache, where an old version stays until the new one is held."""

    service = Service.MAINTAINER

    def __init__(
        self,
        directory: Directory,
        version: Version,
        quota_bytes: int,
        folder: Path | None,
        settings: Settings,
    ) -> None:
        folder = typed_path(folder or settings.home / "donated").absolute()
        if not has_sparse_files(folder):
            raise BadInput(
                f"the file system of {folder} has no sparse files, as exFAT has none, so it cannot "
                "hold a part of a model; donate from a disk with ext4, XFS, Btrfs or APFS"
            )
        self._settings = replace(settings, cache=folder, cache_gb=None, prefetch=0)
        self._directory = directory
        self._trust = Trust(directory, settings)
        self._quota_bytes = quota_bytes
        self._dedicated = folder.resolve() != (settings.cache or settings.home / "cache").resolve()
        self._slice, self._disk = self._take_on(self._open(version))
        self._version, self._name = version, version.name
        self._assigned = (b"", Bitset())
        self._offer = self._holding(Bitset())
        self._failed = Bitset()  # pieces that were offered, and did not come
        self._busy_at = time.monotonic()
        self._ready, self._may_have_old_versions = False, True
        self._routine = Routine("disk donor")

    def attach(self, server: grpc.Server) -> None:
        Maintainer(lambda: self._slice, self._settings).attach(server)

    def start(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._routine.start(self._step, at_end=self.close)

    def holdings(self) -> list[FileHolding]:
        return [self._offer]

    def assign(self, root: bytes, share: Bitset, slices: Bitset) -> None:
        if self._assigned != (root, share):
            self._assigned = (root, share)
            self._routine.wake()

    def ready(self) -> bool:
        """Whether it has been full, or held all that the swarm could give it."""
        self._routine.check()
        return self._ready

    def close(self) -> None:
        self._routine.stop()
        self._disk.close()
        self._slice.mirror.close()

    def _step(self) -> None:
        self._follow_version()
        if batch := self._next_batch():
            self._fill(batch)
            self._routine.wake()

    def _next_batch(self) -> Bitset:
        """The tracker's choice, as far as it fits: a tracker is not trusted with the quota."""
        slice_, (root, share) = self._slice, self._assigned
        slice_.recount()
        share = (
            (share & slice_.pieces.every) - slice_.held if root == slice_.mirror.root else Bitset()
        )
        self._publish(share)
        if share:
            self._directory.refresh(self._name)  # another donor may have just got these pieces
        overdue = time.monotonic() > self._busy_at + _PATIENCE_S
        if overdue:
            self._failed = Bitset()

        others = self._others()
        wanted = Bitset().union(*(holding.held for holding in others)) - slice_.held - self._failed
        if not slice_.room:
            wanted &= slice_.begun
        if not wanted:
            self._settle()
            return Bitset()
        if not share & wanted and (overdue or share & self._failed):
            sources = (replace(h, held=h.held & wanted, quota_bytes=0) for h in others)
            swarm = [self._holding(Bitset()), *sources]
            share = assign_pieces({b"%d" % n: holding for n, holding in enumerate(swarm)})[b"0"]
        fresh = ((share & wanted) - slice_.begun).lowest(slice_.room)
        return fresh | (slice_.begun & wanted)

    def _fill(self, batch: Bitset) -> None:
        self._make_room(batch)
        try:
            self._slice.fill(batch)
        finally:
            self._failed |= batch - self._slice.held
            self._busy_at = time.monotonic()

    def _others(self) -> list[FileHolding]:
        holdings = (h for peer in self._directory.peers(self._name) for h in peer.files)
        return [h for h in holdings if h.version.root == self._slice.mirror.root]

    def _holding(self, claimed: Bitset) -> FileHolding:
        """Short pieces cost less, so the quota is stated as so many whole ones."""
        slice_, pieces = self._slice, self._slice.pieces
        capacity = len(slice_.held | slice_.begun) + slice_.room
        quota_bytes = max(1, capacity * pieces.size_bytes)
        return FileHolding(
            self._version, pieces.count, pieces.size_bytes, slice_.held, quota_bytes, claimed
        )

    def _publish(self, claimed: Bitset) -> None:
        if self._offer != (offer := self._holding(claimed)):
            self._offer = offer
            self._changed()

    def _settle(self) -> None:
        if self._may_have_old_versions and self._slice.held:
            self._disk.drop_old_versions()
            self._may_have_old_versions = False
        if not self._ready:
            self._ready = True
            held, count = self._slice.held, self._slice.pieces.count
            size_gb = self._slice.size_bytes(held) / GB
            log.info(
                "holding %d of %d pieces of %s, in %.2f GB",
                len(held),
                count,
                self._name,
                size_gb,
            )

    def _follow_version(self) -> None:
        if (best := self._trust.follow(self._version)).root == self._version.root:
            self._version = best
            return
        mirror = self._open(best)
        self._disk.close()
        self._slice.mirror.close()  # now, since the new version may need its room
        self._slice, self._disk = self._take_on(mirror)
        self._version, self._failed, self._may_have_old_versions = best, Bitset(), True
        log.info("moving to serial %d of %s", self._version.serial, self._name)

    def _open(self, version: Version) -> Mirror:
        return open_version(
            self._directory, version, self._settings, Tally(), spare_origin=True, user=DONOR_USER
        )

    def _take_on(self, mirror: Mirror) -> tuple[Slice, DonorDisk]:
        with ExitStack() as on_failure:
            on_failure.callback(mirror.close)
            slice_ = Slice(mirror, self._quota_bytes)
            earlier_keys = self._trust.earlier_keys(mirror.version)
            disk = DonorDisk(mirror, self._settings, earlier_keys, dedicated=self._dedicated)
            disk.trim_others(self._quota_bytes - slice_.size_bytes(slice_.held | slice_.begun))
            full_bytes = min(self._quota_bytes, slice_.size_bytes(slice_.pieces.every))
            disk.reserve(full_bytes, "lower --donate")
            on_failure.pop_all()
        return slice_, disk

    def _make_room(self, batch: Bitset) -> None:
        """Evict older versions, whose equal blocks have saved downloads until now."""
        slice_ = self._slice
        needed_bytes = slice_.size_bytes(slice_.held | slice_.begun | batch)
        self._disk.trim_others(self._quota_bytes - needed_bytes)
