"""An executor that fetches its experts from the swarm, and follows the model's new versions."""

import logging
import threading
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
from lumabri.routine import Routine
from lumabri.settings import Settings
from lumabri.store.mirror import Mirror
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.files import open_version
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Progress, Tally, no_progress
from lumabri.tracker.holdings import ExpertHolding, Service
from lumabri.trust.version import Version

log = logging.getLogger(__name__)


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
        self._executor, self._opened = self._take_on(self._open(version, progress))
        self._routine, self._closing = Routine("donor"), threading.Lock()

    def attach(self, server: grpc.Server) -> None:
        for add_to_server in self._executor.servicers:
            add_to_server(_CurrentServicer(partial(self._servicer, add_to_server)), server)

    def start(self, changed: Callable[[], None]) -> None:
        self._executor.start(changed)
        self._routine.start(partial(self._follow, changed), at_end=self.close)

    def holdings(self) -> list[ExpertHolding]:
        return self._executor.holdings()

    def assign(self, root: bytes, share: Bitset) -> None:
        self._executor.assign(root, share)

    def ready(self) -> bool:
        self._routine.check()
        return self._executor.ready()

    def close(self) -> None:
        self._routine.stop()
        with self._closing:
            self._opened.close()

    def _servicer(self, add_to_server: Any) -> object:
        return self._executor.servicers[add_to_server]

    def _open(self, version: Version, progress: Progress = no_progress) -> Mirror:
        with ExitStack() as on_failure:
            mirror = open_version(
                self._directory, version, self._settings, Tally(), progress, user=DONOR_USER
            )
            if not is_pack(on_failure.enter_context(closing(mirror)).sizes):
                raise BadInput(f"{version.name} is plain files, with no experts; try --donate")
            Pack(mirror)  # This fetches its config, while any old version is still being served.
            on_failure.pop_all()
        return mirror

    def _take_on(self, mirror: Mirror) -> tuple[Executor, ExitStack]:
        with ExitStack() as stack:
            stack.callback(mirror.close)
            earlier_keys = self._trust.earlier_keys(mirror.version)
            executor = Executor(mirror, mirror.version, self._holding, self._settings, earlier_keys)
            stack.callback(executor.close)
            return executor, stack.pop_all()

    def _follow(self, changed: Callable[[], None]) -> None:
        version = self._executor.version
        if (best := self._trust.follow(version)).root != version.root:
            mirror = self._open(best)
            self._opened.close()  # The new version may need the old one's RAM and disk.
            self._executor, self._opened = self._take_on(mirror)
            log.info("moving to serial %d of %s", best.serial, best.name)
            self._executor.start(changed)
            changed()
        elif best != version:
            self._executor.relabel(best)
            changed()


class _CurrentServicer:
    """A servicer that looks up the real one at each call. A stream stays with the one it got."""

    def __init__(self, current: Callable[[], object]) -> None:
        self._current = current

    def __getattr__(self, method: str) -> Callable[..., object]:
        return lambda *arguments: getattr(self._current(), method)(*arguments)
