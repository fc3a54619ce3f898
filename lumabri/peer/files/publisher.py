"""The origin's maintainer: a whole folder, offered under the operator's signatures."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import grpc

from lumabri.bitset import Bitset
from lumabri.engine.pack import is_pack
from lumabri.errors import BadInput, LumabriError
from lumabri.limits import MAX_HOLDINGS_PER_PEER
from lumabri.peer.files.maintainer import Maintainer
from lumabri.routine import Routine
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.store.pieces import Pieces
from lumabri.telemetry import Notice
from lumabri.tracker.holdings import FileHolding, Service
from lumabri.trust.keys import SecretKey
from lumabri.trust.ledger import sign_next
from lumabri.trust.ring import read_ring
from lumabri.trust.version import Version, check_name, read_versions

log = logging.getLogger(__name__)

_MOST_SIGNATURES = MAX_HOLDINGS_PER_PEER - 1  # the executor needs one


def operator_key_path(settings: Settings) -> Path:
    """Where an origin that is given no key keeps the one that it makes."""
    return settings.home / "operator.key"


class Publisher:
    """A `Role`. Signature files are read again while it runs, so a rotation needs no restart."""

    service = Service.MAINTAINER

    def __init__(
        self,
        folder: Folder,
        name: str,
        settings: Settings,
        keys: Sequence[Path] = (),
        signatures: Sequence[Path] = (),
    ) -> None:
        check_name(name)
        self._folder = folder
        self._name = name
        self._maintainer = Maintainer(lambda: self._folder, settings)
        self._ring = read_ring(settings.pubkey)
        self._signature_files = signatures
        secrets = [SecretKey.load(path) for path in keys]
        if not keys and not signatures:
            secrets = [SecretKey.load_or_create(operator_key_path(settings))]
        self._signed_here = [sign_next(key, name, folder.root, settings.home) for key in secrets]
        self._pieces = Pieces(folder.manifest)
        self._routine = Routine("publisher")
        self._bad_signatures = Notice(log, logging.ERROR)
        self.versions = self._read_versions()
        self.on_rotation: Callable[[Version], None] = lambda version: None
        if self._ring and self.version.operator_key not in self._ring:
            log.warning(
                "no key of --pubkey signed %s, so clients with that ring will refuse it", name
            )

    @property
    def version(self) -> Version:
        """Under the newest key."""
        return self.versions[0]

    def attach(self, server: grpc.Server) -> None:
        self._maintainer.attach(server)

    def start(self, changed: Callable[[], None]) -> None:
        self._announce()
        self._routine.start(partial(self._watch, changed))

    def holdings(self) -> list[FileHolding]:
        pieces = self._pieces
        return [
            FileHolding(v, pieces.count, pieces.size_bytes, pieces.every) for v in self.versions
        ]

    def assign(self, root: bytes, share: Bitset, slices: Bitset) -> None:
        """It holds everything already."""

    def ready(self) -> bool:
        self._routine.check()
        return True

    def close(self) -> None:
        self._routine.stop()

    def _read_versions(self) -> list[Version]:
        """One for each key, the newest key first: by the ring, or else the last to be given."""
        root, versions = self._folder.root, list(self._signed_here)
        for path in self._signature_files:
            listed = read_versions(path) if path.exists() else []
            if not (fitting := [v for v in listed if (v.name, v.root) == (self._name, root)]):
                raise BadInput(
                    f"{path} has no signature for this model; where the key is, run "
                    f"`lumabri sign --root {root.hex()} --model-name {self._name} --key FILE`, "
                    "and put what it prints there"
                )
            versions += fitting
        keys = list(dict.fromkeys([*self._ring[::-1], *(v.operator_key for v in versions[::-1])]))
        best = {v.operator_key: v for v in sorted(versions, key=lambda version: version.serial)}
        if len(best) > _MOST_SIGNATURES:
            raise BadInput(f"{len(best)} keys sign the model; keep at most {_MOST_SIGNATURES}")
        return [best[key] for key in keys if key in best]

    def _watch(self, changed: Callable[[], None]) -> None:
        if is_pack(self._folder.sizes):  # of no use to anyone without all of its files
            self._folder.check_unchanged(*self._folder.sizes)
        try:
            versions = self._read_versions()
        except LumabriError as error:
            self._bad_signatures.say(f"keeping the signatures as they were: {error}")
            return
        self._bad_signatures.clear()
        if versions != self.versions:
            self.versions = versions
            self.on_rotation(self.version)
            self._announce()
            changed()

    def _announce(self) -> None:
        for version in self.versions:
            log.info(
                "publishing %s: root %s, serial %d, operator key %s",
                version.name,
                version.root.hex(),
                version.serial,
                version.operator_key.hex(),
            )
