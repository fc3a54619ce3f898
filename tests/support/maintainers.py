"""A tracker and maintainers, honest or not, on real ports within the test's own process."""

import itertools
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from lumabri.bitset import Bitset
from lumabri.peer.files.disk_donor import DiskDonor
from lumabri.peer.files.maintainer import Maintainer
from lumabri.peer.files.publisher import Publisher
from lumabri.peer.node import Node
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.store.pieces import Pieces
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.files import open_model
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Tally
from lumabri.tracker.holdings import FileHolding, Service


class Stall:
    """A role that offers any version and serves any folder. `tamper` may alter each reply."""

    service = Service.MAINTAINER

    def __init__(self, folder, version, tamper=None, held=None, **claims):
        self.manifest, self.hashes = folder.manifest, folder.hashes
        self.served = []
        self._folder, self._tamper = folder, tamper or (lambda data: data)
        pieces = Pieces(folder.manifest)
        held = pieces.every if held is None else Bitset(held)
        self._holding = FileHolding(version, pieces.count, pieces.size_bytes, held, **claims)

    def read(self, extent):
        self.served.append(extent)
        return self._tamper(self._folder.read(extent))

    def attach(self, server):
        Maintainer(lambda: self, Settings(Path(), ram_gb=8)).attach(server)

    def holdings(self):
        return [self._holding]

    def ready(self):
        return True

    def start(self, changed):
        pass

    def assign(self, root, share, slices):
        pass

    def close(self):
        pass


class Market(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._numbers = folder, itertools.count()
        self.tracker = self.enter_context(
            Node(
                Settings(folder / "tracker", publishers="anyone"),
                [],
                listen="127.0.0.1",
                host_tracker=True,
            )
        )

    def settings(self, home=None, **settings):
        home = self._folder / (home or f"home-{next(self._numbers)}")
        return replace(Settings(home, tracker=str(self.tracker.tracker)), **settings)

    def folder(self, path):
        return Folder(path, self._folder / "hashing")

    def serve(self, role, settings=None):
        """Returns the node, with the role as `.role`."""
        node = Node(settings or self.settings(), [Service.MAINTAINER], listen="127.0.0.1")
        self.enter_context(node).serve([role])
        node.role = role
        return node

    def publish(self, path, name="model", keys=(), signatures=(), home=None):
        settings = self.settings(home)
        return self.serve(Publisher(self.folder(path), name, settings, keys, signatures), settings)

    def donate(self, quota_bytes, home=None, **settings):
        settings = self.settings(home, **settings)
        directory = self.enter_context(Directory(settings))
        version = Trust(directory, settings).choose("model")
        return self.serve(DiskDonor(directory, version, quota_bytes, None, settings), settings)

    def open(self, name="model", home=None, discreet=False, **settings):
        """Returns a chatter's mirror, with what it has cost as `.tally`."""
        settings, tally = self.settings(home, **settings), Tally()
        directory = self.enter_context(Directory(settings))
        mirror = open_model(directory, name, settings, tally, discreet=discreet)
        mirror.tally = tally
        return self.enter_context(closing(mirror))
