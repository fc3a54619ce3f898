"""Whose models a tracker lists: its operator's, and those of guests whom the operator allows."""

import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import BadInput, LumabriError
from lumabri.settings import Settings, read_versioned_lines
from lumabri.telemetry import Notice
from lumabri.tracker.holdings import Offer
from lumabri.trust.keys import ANYONE, parse_public, read_publics
from lumabri.trust.ring import read_ring
from lumabri.trust.version import Version

log = logging.getLogger(__name__)

_FORMAT = 1
_HEADER = "# The operator's models on this tracker: a name, the key that signs it, and its origin."


@dataclass(frozen=True)
class _OwnModel:
    name: str
    operator_key: bytes
    origin: bytes | None  # None if it is known only by a key of `--pubkey`


class Publishers:
    """The operator's keys are those of `--pubkey`, and any that its own origin has published with.

    That origin is the peer with the tracker's `key`. A tracker that `runs_alone` and is given no
    key at all takes the first peer that publishes. What is learnt is saved, so a restart keeps
    the names. Any thread may call any method.
    """

    def __init__(self, settings: Settings, key: bytes, *, runs_alone: bool) -> None:
        self._key, self._ring = key, read_ring(settings.pubkey)
        self._guest_spec = settings.publishers or ""
        self._allows_anyone = self._guest_spec.lower() == ANYONE
        self._takes_first = runs_alone and not self._ring and not self._guest_spec
        self._path = settings.home / "operator_models"
        self._models = _read_models(self._path)
        self._guests = self._read_guests()
        self._illegible, self._lock = Notice(log), threading.Lock()

    def admit(self, peer_key: bytes, offer: Offer) -> Offer:
        """The part of a peer's offer that may be listed. If that is nothing, raise the reason."""
        with self._lock:
            self._learn(peer_key, offer)
            refusals = {h.version: why for h in offer.holdings if (why := self._refusal(h.version))}
        admitted = replace(
            offer,
            files=tuple(h for h in offer.files if h.version not in refusals),
            experts=tuple(h for h in offer.experts if h.version not in refusals),
        )
        if refusals and not admitted.holdings:
            raise LumabriError(next(iter(refusals.values())))
        return admitted

    def guest_names(self, versions: Iterable[Version]) -> list[str]:
        """The names among these that are not the operator's, if the operator has any."""
        own = {model.name for model in self._models}
        return sorted({version.name for version in versions} - own) if own else []

    def _learn(self, peer_key: bytes, offer: Offer) -> None:
        is_own_origin = peer_key in (self._key, *(model.origin for model in self._models))
        is_first = self._takes_first and not self._models
        models = list(self._models)
        for version in (holding.version for holding in offer.files if holding.is_origin):
            if is_own_origin or is_first:
                model = _OwnModel(version.name, version.operator_key, peer_key)
            elif self._is_operators(version):
                model = _OwnModel(version.name, version.operator_key, None)
            else:
                continue
            if model not in models:
                models.append(model)
        if models != self._models:
            _write_models(self._path, models)
            self._models = models
            if is_first:
                log.info("peer %s published first, so it is this tracker's origin", peer_key.hex())

    def _is_operators(self, version: Version) -> bool:
        key = version.operator_key
        return key in self._ring or any(key == model.operator_key for model in self._models)

    def _refusal(self, version: Version) -> str | None:
        if self._is_operators(version) or (self._takes_first and not self._models):
            return None
        if any(version.name == model.name for model in self._models):
            return (
                f"the name {version.name} belongs to this swarm's operator; choose another "
                "--model-name, or sign with the operator's --key"
            )
        if self._allows_anyone or version.operator_key in self._current_guests():
            return None
        return (
            "this swarm lists only the models of publishers whom its operator allows; ask them to "
            f"add key {version.operator_key.hex()} to LUMABRI_PUBLISHERS where the tracker runs"
        )

    def _current_guests(self) -> list[bytes]:
        """A file of keys is read each time, so that a change to it needs no restart."""
        try:
            self._guests = self._read_guests()
            self._illegible.clear()
        except BadInput as error:
            self._illegible.say(f"allowing the same publishers as before: {error}")
        return self._guests

    def _read_guests(self) -> list[bytes]:
        if self._allows_anyone or not self._guest_spec:
            return []
        return read_publics(self._guest_spec, "LUMABRI_PUBLISHERS")


def _read_models(path: Path) -> list[_OwnModel]:
    models = []
    for number, line in read_versioned_lines(path, _FORMAT) if path.exists() else ():
        place = f"{path}, line {number}"
        if len(words := line.split()) != 3:
            raise BadInput(f"{place}: write a model's name and two keys, or delete the line")
        name, operator_key, origin = words
        origin_key = None if origin == "-" else parse_public(origin, place)
        models.append(_OwnModel(name, parse_public(operator_key, place), origin_key))
    return models


def _write_models(path: Path, models: Iterable[_OwnModel]) -> None:
    lines = [_HEADER, f"format {_FORMAT}"]
    for model in models:
        origin = model.origin.hex() if model.origin else "-"
        lines.append(f"{model.name} {model.operator_key.hex()} {origin}")
    with disk_errors(path):
        write_whole(path, "".join(f"{line}\n" for line in lines).encode(), mode=0o600)
