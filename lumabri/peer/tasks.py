"""What a server was asked to do, and the roles that do it."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from lumabri.engine.pack import is_pack
from lumabri.errors import BadInput
from lumabri.peer.compute.budget import HoldOptions
from lumabri.peer.compute.compute_donor import ComputeDonor
from lumabri.peer.compute.executor import Executor
from lumabri.peer.files.disk_donor import DiskDonor
from lumabri.peer.files.mirror_sharing import MirrorSharing
from lumabri.peer.files.model_flag import default_name, model_folder
from lumabri.peer.files.publisher import Publisher, operator_key_path
from lumabri.peer.node import Node
from lumabri.peer.role import Role
from lumabri.routine import keep_trying
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Progress
from lumabri.tracker.holdings import Service
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version, check_name


@dataclass(frozen=True)
class Publishing:
    """Sign and serve a model from this disk, and run its experts unless `holding` is `None`."""

    source: str
    name: str | None
    quant: str | None
    as_files: bool
    keys: tuple[Path, ...]
    signatures: tuple[Path, ...]
    holding: HoldOptions | None

    @property
    def services(self) -> list[Service]:
        return [Service.MAINTAINER] + [Service.EXECUTOR] * (self.holding is not None)

    def operator_keys(self, settings: Settings) -> list[SecretKey]:
        """The secret keys that sign the model here. There are none if it was signed elsewhere."""
        if self.keys or self.signatures:
            return [SecretKey.load(path) for path in self.keys]
        return [SecretKey.load_or_create(operator_key_path(settings))]

    def roles(
        self, node: Node, settings: Settings, progress: Progress, stack: ExitStack
    ) -> list[Role]:
        check_name(name := self.name or default_name(self.source))
        if settings.tracker:
            with Directory(settings) as directory:
                directory.refresh(name)  # packing may take hours, so fail before it
        folder = model_folder(self.source, self.quant, settings, progress, self.as_files)
        stack.enter_context(closing(folder))
        publisher = Publisher(folder, name, settings, self.keys, self.signatures)
        if self.holding is not None and is_pack(folder.sizes):
            # The executor finds those that it forwards to at any of these, its own included.
            settings = replace(settings, tracker=",".join(each.line() for each in node.trackers))
            executor = Executor(folder, publisher.version, self.holding, settings)
            publisher.on_rotation = executor.relabel
            return [publisher, executor]
        if self.holding:
            raise BadInput(f"{name} is served as plain files, with no experts; drop --hold")
        return [publisher]


@dataclass(frozen=True)
class Donating:
    """Lend disk, compute or both to a model that the swarm has.

    `folder` takes a disk donor's slice. For a compute donor alone, it is a copy of the model.
    """

    name: str | None
    folder: str | None
    quant: str | None
    quota_bytes: int
    holding: HoldOptions | None

    @property
    def services(self) -> list[Service]:
        disk, compute = self.quota_bytes > 0, self.holding is not None
        return [Service.MAINTAINER] * disk + [Service.EXECUTOR] * compute

    def roles(
        self, node: Node, settings: Settings, progress: Progress, stack: ExitStack
    ) -> list[Role]:
        directory = stack.enter_context(Directory(settings))
        trust = Trust(directory, settings)
        version = self._await_version(directory, trust)
        roles: list[Role] = []
        if self.quota_bytes:
            folder = Path(self.folder) if self.folder else None
            roles.append(DiskDonor(directory, version, self.quota_bytes, folder, settings))
        if self.holding is None:
            return roles
        if self.quota_bytes or not self.folder:
            donor = ComputeDonor(directory, version, self.holding, settings, progress)
            return [*(roles or [MirrorSharing(lambda: donor.shared, settings)]), donor]
        copy = stack.enter_context(
            closing(model_folder(self.folder, self.quant, settings, progress))
        )
        if copy.root != version.root:
            raise BadInput(
                f"{self.folder} is not the signed version of {version.name}; "
                "match its --quant, or leave out --model to fetch from the swarm"
            )
        trust.accept(version)
        return [Executor(copy, version, self.holding, settings)]

    def _await_version(self, directory: Directory, trust: Trust) -> Version:
        """A donor may start before its tracker, and an origin's tracker before its model."""

        def choose() -> Version:
            directory.refresh(self.name or "")  # a donor has no use for working offline
            return trust.choose(self.name)

        return keep_trying(choose)
