"""The one way by which chatters, executors, donors and the shim's proxy get a model's files."""

from contextlib import ExitStack, closing

from lumabri.engine.pack import is_expert_file
from lumabri.errors import Unavailable
from lumabri.settings import Settings
from lumabri.store.cache import CACHE_USER, Cache
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.weights.maintainers import Maintainers
from lumabri.swarm.weights.remote_bytes import RemoteBytes
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Progress, Tally, no_progress
from lumabri.trust.version import Version

_PREFETCH_BLOCKS = 32


class SwarmMirror(Mirror):
    """A mirror that is filled by the peers of `table`, which it owns."""

    table: PeerTable
    _upstream: RemoteBytes

    def fetch(self, *extents: Extent) -> None:
        """A stranger is asked for a whole file, where asking for a part would be telling."""
        first_try = list(map(self._widened, extents))
        try:
            super().fetch(*first_try)
        except Unavailable:
            if (second_try := list(map(self._widened, extents))) == first_try:
                raise
            super().fetch(*second_try)  # The peers that may know have failed meanwhile.

    def _widened(self, extent: Extent) -> Extent:
        if self.has(extent) or not self._upstream.would_tell(extent):
            return extent
        self._upstream.wanted_whole.add(extent.file)
        return Extent(extent.file, 0, self.sizes[extent.file])


def open_model(
    directory: Directory,
    name: str | None,
    settings: Settings,
    tally: Tally,
    progress: Progress = no_progress,
    *,
    discreet: bool = False,
) -> SwarmMirror:
    """Open the newest trusted version."""
    version = Trust(directory, settings).choose(name)
    return open_version(directory, version, settings, tally, progress, discreet=discreet)


def open_version(
    directory: Directory,
    version: Version,
    settings: Settings,
    tally: Tally,
    progress: Progress = no_progress,
    *,
    spare_origin: bool = False,
    discreet: bool = False,
    user: str = CACHE_USER,
) -> SwarmMirror:
    """Open and accept what `Trust` gave. Only its manifest is fetched, and only the first time.

    `spare_origin` and `discreet` are as for `Maintainers`. The mirror remembers its `user`, so that
    a donor can tell which old versions are its own to drop.
    """
    prefetch = _PREFETCH_BLOCKS if settings.prefetch is None else settings.prefetch

    def ahead_blocks(file: str) -> int:
        return 0 if is_expert_file(file) else prefetch

    with ExitStack() as on_failure:
        cache = on_failure.enter_context(closing(Cache(settings, user)))
        table = on_failure.enter_context(closing(PeerTable(directory, version)))
        maintainers = Maintainers(table, spare_origin=spare_origin, discreet=discreet)
        remote = RemoteBytes(maintainers, version.root, tally, cache.manifest(version.root))
        Trust(directory, settings).accept(version)
        mirror = SwarmMirror(version, cache, remote, ahead_blocks, progress)
        mirror.table = table
        on_failure.pop_all()
    return mirror
