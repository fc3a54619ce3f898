"""Which version of which model to use, given that trackers and peers may say anything."""

import logging
from collections.abc import Sequence
from itertools import takewhile

from lumabri.errors import BadInput, Misnamed, Unavailable
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.telemetry import Notice
from lumabri.trust.ledger import Ledger
from lumabri.trust.operators import KnownOperators
from lumabri.trust.ring import Ring, read_ring
from lumabri.trust.version import Version, check_name, newest

log = logging.getLogger(__name__)

_NAMES_SHOWN = 12


class Trust:
    """The user's key ring or, without one, the key that was first seen for each model here."""

    def __init__(self, directory: Directory, settings: Settings) -> None:
        self._directory = directory
        self._trackers = [str(address).lower() for address in directory.addresses]
        self._ring = read_ring(directory.settings.pubkey)
        self._operators = KnownOperators(settings.home / "known_operators")
        self._accepted = Ledger(settings.home / "accepted_versions")
        self._cannot_follow = Notice(log)
        self._followed_keys: set[bytes] = set()

    def choose(self, name: str | None) -> Version:
        """The newest trusted version, on offer or accepted before. No name means the only model."""
        if name:
            check_name(name)
        try:
            offered = self._directory.versions(name or "")
        except Unavailable as outage:
            name = name or self._only_name(())
            if not name or not (version := self._best(name, ())):
                raise
            known = " and the peers last heard of" * bool(self._directory.peers(name))
            log.warning("using the copy of %s on this disk%s, because %s", name, known, outage)
            return version

        if not (name := name or self._only_name(offered)):
            if guests := sorted({v.name for v in offered} & self._directory.guest_names()):
                raise Unavailable(
                    "the operator's own model is not on offer; wait for its origin, "
                    f"or name one of its guests' models: {_listed(guests)}"
                )
            if offered:
                raise self._refusal("any model here", offered)
            raise Unavailable("the swarm offers no model yet; start a lumabri-server with --model")
        offered = tuple(version for version in offered if version.name == name)
        if not (version := self._best(name, offered)):
            if offered:
                raise self._refusal(name, offered)
            if (names := self.names()) and name not in names:  # it may have just come
                raise Misnamed(f"the swarm has no model {name}; it offers {_listed(names)}")
            raise Unavailable(f"the swarm has no model {name}; it offers none")
        if offered and version not in offered:
            log.warning(
                "keeping to the version of %s on this disk, since the swarm's is older or has "
                "another signer; if the operator changed keys, give the new one with --pubkey",
                name,
            )
        if not self._ring_of(name):
            _warn_of_rivals(version, offered)
        return version

    def follow(self, version: Version) -> Version:
        """What a running server should use in place of `version`, by its ring as it is now.

        If that is only another signature of the same files, it has been accepted on return.
        """
        self._followed_keys.add(version.operator_key)
        peers = self._directory.peers(version.name)
        offered = [holding.version for peer in peers for holding in peer.files]
        try:
            self._ring = read_ring(self._directory.settings.pubkey)
            if not (best := self._best(version.name, [version, *offered])):
                raise self._refusal(version.name, [version])
        except BadInput as error:
            self._cannot_follow.say(f"keeping to the version in use: {error}")
            return version
        self._cannot_follow.clear()
        if best != version and best.root == version.root:
            self.accept(best)
            log.info("%s is now signed by operator key %s", best.name, best.operator_key.hex())
        return best

    def earlier_keys(self, version: Version) -> set[bytes]:
        """The keys that the version's operator had before the one that signed it."""
        ring = self._ring_of(version.name)
        earlier = takewhile(lambda key: key != version.operator_key, ring)
        return self._followed_keys.union(earlier) - {version.operator_key}

    def accept(self, version: Version) -> None:
        """Remember a version, so that nothing older is ever used in its place."""
        if not self._ring_of(version.name):
            log.warning(
                "trusting operator key %s for %s on first use; it is remembered in %s",
                version.operator_key.hex(),
                version.name,
                self._operators.path,
            )
        self._accepted.record(version)
        self._operators.record(self._trackers, version.name, version.operator_key)

    def names(self) -> list[str]:
        """The models on offer that `choose` would accept."""
        known = self._operators.rings(self._trackers)
        return sorted(
            {
                version.name
                for version in self._directory.versions()
                if version.operator_key
                in (self._ring or known.get(version.name, (version.operator_key,)))
            }
        )

    def used_before(self, name: str) -> list[Version]:
        """The accepted version of that model at these trackers, or with no name, of each."""
        names = (each for each in self._operators.rings(self._trackers) if name in ("", each))
        return [version for each in sorted(names) if (version := self._best(each, ()))]

    def _ring_of(self, name: str) -> Ring:
        return self._ring or self._operators.rings(self._trackers).get(name, ())

    def _best(self, name: str, offered: Sequence[Version]) -> Version | None:
        """`offered` comes from the directory, which has checked the signatures."""
        offered = [version for version in offered if version.name == name]
        ring = self._ring_of(name) or tuple(version.operator_key for version in offered[:1])
        # Listed first, so that it wins against another root with the same serial.
        accepted = [version for version in self._accepted.versions() if version.name == name]
        return newest([*accepted, *offered], ring)

    def _only_name(self, offered: Sequence[Version]) -> str | None:
        """The default model. A guest's is that only for a client that knows no other here."""
        known = self._operators.rings(self._trackers)
        familiar = set(self._ring or (key for ring in known.values() for key in ring))
        names = {v.name for v in offered if not familiar or v.operator_key in familiar}
        guests = self._directory.guest_names()
        if names - guests or not familiar:
            names -= guests
        names = names or {name for name, ring in known.items() if familiar.intersection(ring)}
        if len(names) > 1:
            raise BadInput(f"the swarm has several models: {_listed(sorted(names))}; name one")
        return next(iter(names), None)

    def _refusal(self, what: str, offered: Sequence[Version]) -> BadInput:
        signer = offered[0].operator_key
        return BadInput(
            f"no key that you trust has signed {what}, but key {signer.hex()} has; "
            "if the operator confirms that key, add it to --pubkey"
        )


def list_models(directory: Directory) -> list[str]:
    """The trusted models on offer or, while no tracker answers, those that this home has used."""
    trust = Trust(directory, directory.settings)
    try:
        return trust.names()
    except Unavailable:
        if names := [version.name for version in trust.used_before("")]:
            return names
        raise


def _warn_of_rivals(first: Version, offered: Sequence[Version]) -> None:
    """Trust on first use is a guess where two operators disagree about a name."""
    rivals = (v for v in offered if v.operator_key != first.operator_key and v.root != first.root)
    if rival := next(rivals, None):
        log.warning(
            "key %s publishes other files as %s; ask the operator which key to give to --pubkey",
            rival.operator_key.hex(),
            rival.name,
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", …" if len(names) > _NAMES_SHOWN else "")
