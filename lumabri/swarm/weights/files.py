"""The one way by which chatters, executors, donors and the shim's proxy get a model's files."""

from contextlib import ExitStack, closing

from lumabri.engine.pack import is_expert_file
from lumabri.settings import Settings
from lumabri.store.cache import CACHE_USER, Cache
from lumabri.store.mirror import Mirror
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.maintainers import Maintainers
from lumabri.swarm.weights.remote_bytes import RemoteBytes
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Progress, Tally, no_progress
from lumabri.trust.version import Version

_PREFETCH_BLOCKS = 32


def open_model(
    directory: Directory,
    name: str | None,
    settings: Settings,
    tally: Tally,
    progress: Progress = no_progress,
) -> Mirror:
    """Open the newest trusted version."""
    version = Trust(directory, settings).choose(name)
    return open_version(directory, version, settings, tally, progress)


def open_version(
    directory: Directory,
    version: Version,
    settings: Settings,
    tally: Tally,
    progress: Progress = no_progress,
    *,
    spare_origin: bool = False,
    user: str = CACHE_USER,
) -> Mirror:
    """Open and accept what `Trust` gave. Only its manifest is fetched, and only the first time.

    With `spare_origin`, whatever a donor holds is fetched from a donor. The mirror remembers its
    `user`, so that a donor can tell which old versions are its own to drop.
    """
    prefetch = _PREFETCH_BLOCKS if settings.prefetch is None else settings.prefetch

    def ahead_blocks(file: str) -> int:
        return 0 if is_expert_file(file) else prefetch

    with ExitStack() as on_failure:
        cache = on_failure.enter_context(closing(Cache(settings, user)))
        maintainers = on_failure.enter_context(
            closing(Maintainers(directory, version, spare_origin))
        )
        remote = RemoteBytes(maintainers, version.root, tally, cache.manifest(version.root))
        Trust(directory, settings).accept(version)
        mirror = Mirror(version, cache, remote, ahead_blocks, progress)
        on_failure.pop_all()
    return mirror
