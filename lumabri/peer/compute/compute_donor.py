"""An executor that fetches its experts from the swarm, and follows the model's new versions."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import grpc

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack, is_pack
from lumabri.errors import BadInput
from lumabri.peer.compute.budget import HoldOptions
from lumabri.peer.compute.executor import Executor
from lumabri.peer.donor_disk import DONOR_USER
from lumabri.peer.shared_mirror import SharedMirror
from lumabri.routine import Routine
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.files import SwarmMirror, open_version
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Progress, Tally, no_progress
from lumabri.tracker.holdings import ExpertHolding, Service
from lumabri.trust.identity import load_identity
from lumabri.trust.version import Version

log = logging.getLogger(__name__)

# An old version is served until it has had no call for a while, so that replies finish on it.
_QUIET_S, _LONGEST_DRAIN_S = 3.0, 120.0


class ComputeDonor:
    """A `Role`, which hands everything to the `Executor` of the newest trusted version."""

    service = Service.EXECUTOR

    def __init__(
        self,
        directory: Directory,
        version: Version,
        holding: HoldOptions,
        settings: Settings,
        progress: Progress,
    ) -> None:
        self._directory, self._holding, self._settings = directory, holding, settings
        self._trust = Trust(directory, settings)
        self._key = load_identity(settings).public
        self._changed: Callable[[], None] = lambda: None
        self._outdated_at: float | None = None
        self._take_on(self._open(version), progress)
        self._routine, self._closing = Routine("donor"), threading.Lock()

    def attach(self, server: grpc.Server) -> None:
        for add_to_server in self._executor.servicers:
            add_to_server(_CurrentServicer(partial(self._servicer, add_to_server)), server)

    def start(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._executor.start(changed)
        self._routine.start(self._follow, at_end=self.close)

    def holdings(self) -> list[ExpertHolding]:
        return self._executor.holdings()

    def assign(self, root: bytes, share: Bitset, slices: Bitset) -> None:
        self._executor.assign(root, share, slices)

    def ready(self) -> bool:
        self._routine.check()
        return self._executor.ready()

    def close(self) -> None:
        self._routine.stop()
        with self._closing:
            self._opened.close()

    def _servicer(self, add_to_server: Any) -> object:
        return self._executor.servicers[add_to_server]

    def _open(self, version: Version) -> SwarmMirror:
        with ExitStack() as on_failure:
            mirror = open_version(
                self._directory,
                version,
                self._settings,
                Tally(),
                spare_origin=True,
                user=DONOR_USER,
            )
            if not is_pack(on_failure.enter_context(closing(mirror)).sizes):
                raise BadInput(f"{version.name} is plain files, with no experts; try --donate")
            Pack(mirror)  # This fetches its config, while any old version is still being served.
            on_failure.pop_all()
        return mirror

    def _take_on(self, mirror: SwarmMirror, progress: Progress = no_progress) -> None:
        with ExitStack() as stack:
            stack.callback(mirror.close)
            version, earlier_keys = mirror.version, self._trust.earlier_keys(mirror.version)
            shared = SharedMirror(mirror, self._key, lambda: self._changed(), progress)
            executor = Executor(
                mirror, version, self._holding, self._settings, earlier_keys, shared.bring
            )
            stack.callback(executor.close)
            self.shared, self._executor, self._opened = shared, executor, stack.pop_all()

    def _follow(self) -> None:
        version = self._executor.version
        if (best := self._trust.follow(version)).root == version.root:
            self._outdated_at = None
            if best != version:
                self._executor.relabel(best)
                self.shared.version = best
                self._changed()
        elif self._is_drained():
            mirror = self._open(best)
            self.shared.withdraw()
            self._opened.close()  # The new version may need the old one's RAM and disk.
            self._take_on(mirror)
            self._outdated_at = None
            log.info("moving to serial %d of %s", best.serial, best.name)
            self._executor.start(self._changed)
            self._changed()

    def _is_drained(self) -> bool:
        now = time.monotonic()
        self._outdated_at = self._outdated_at or now
        is_quiet = now > self._executor.batcher.called_at + _QUIET_S
        return is_quiet or now > self._outdated_at + _LONGEST_DRAIN_S


class _CurrentServicer:
    """A servicer that looks up the real one at each call. A stream stays with the one it got."""

    def __init__(self, current: Callable[[], object]) -> None:
        self._current = current

    def __getattr__(self, method: str) -> Callable[..., object]:
        return lambda *arguments: getattr(self._current(), method)(*arguments)
