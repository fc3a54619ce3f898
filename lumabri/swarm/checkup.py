"""The steps between this machine and a reply, tried one by one so that a failure has a name."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from lumabri import kernels
from lumabri.engine.fingerprint import Mismatch, check_fingerprint, fingerprint_of, required
from lumabri.engine.pack import Pack, is_expert_file, is_head_file, is_pack
from lumabri.errors import LumabriError, Unavailable
from lumabri.machine import spare_ram_bytes
from lumabri.rpc import tls
from lumabri.rpc.address import resolve
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.dialer import Dialer, WrongPort, connect
from lumabri.rpc.invitation import Invitation, parse_trackers
from lumabri.rpc.pins import Pins
from lumabri.settings import Settings
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.coverage import take_census
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.weights.files import open_model
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Tally
from lumabri.tracker.holdings import Service
from lumabri.trust.identity import load_identity

_DIALS_AT_ONCE = 32


@dataclass(frozen=True)
class Diagnosis:
    step: str
    passed: bool
    detail: str


Steps = list[tuple[str, Callable[[], str]]]
"""Each says what it found, or raises `LumabriError` with the remedy."""


def check_up(settings: Settings) -> Iterator[Diagnosis]:
    """A step is tried only if those that it builds on have passed."""
    yield from _in_turn([("key", lambda: f"this peer is {load_identity(settings).public.hex()}")])
    yield from _in_turn([("fingerprint", partial(_kernels, settings))])
    settings = accept_invitations(settings)
    answered = []
    for tracker in parse_trackers(settings.tracker):
        for finding in _in_turn(_TrackerSteps(settings, tracker).steps()):
            yield finding
        answered.append(finding.passed)
    if any(answered):
        with ExitStack() as stack:
            yield from _ModelSteps(stack.enter_context(Directory(settings)), stack).findings()


def _in_turn(steps: Steps) -> Iterator[Diagnosis]:
    for name, step in steps:
        try:
            detail = step()
        except LumabriError as error:
            yield Diagnosis("port" if isinstance(error, WrongPort) else name, False, str(error))
            return
        yield Diagnosis(name, True, detail)


def _kernels(settings: Settings) -> str:
    kernels.configure(settings.isa, settings.threads)
    return f"the {kernels.describe().isa} kernels pass their known-answer test"


class _TrackerSteps:
    def __init__(self, settings: Settings, tracker: Invitation) -> None:
        self._settings, self._tracker, self._address = settings, tracker, tracker.address
        self._key = b""

    def steps(self) -> Steps:
        secure: Steps = [("TLS", self._tls), ("key", self._pin)] if self._settings.encrypt else []
        return [("name", self._name), ("port", self._port), *secure, ("token", self._token)]

    def _name(self) -> str:
        return f"{self._address.host} is {', '.join(resolve(self._address.host))}"

    def _port(self) -> str:
        connect(self._address)[0].close()
        return f"{self._address} accepts connections"

    def _tls(self) -> str:
        with connect(self._address)[0] as connection:
            self._key = tls.presented_key(connection, self._address)
        return f"{self._address} proves the key {self._key.hex()}"

    def _pin(self) -> str:
        Pins(self._settings).check_tracker(self._address, self._key, self._tracker.pin)
        return "no pin, invitation or earlier visit contradicts it"

    def _token(self) -> str:
        Dialer(self._settings).tracker(self._tracker).close()
        return "the tracker lets us in" + ("" if self._settings.token else " without one")


class _ModelSteps:
    def __init__(self, directory: Directory, stack: ExitStack) -> None:
        self._directory, self._settings, self._stack = directory, directory.settings, stack
        self._mirror: Mirror
        self._peers: list[Peer] = []

    def findings(self) -> Iterator[Diagnosis]:
        for finding in _in_turn([("key", self._signature), ("coverage", self._pieces)]):
            yield finding
        if finding.passed and is_pack(self._mirror.sizes):
            yield from _in_turn([("fingerprint", self._fingerprints), ("coverage", self._experts)])
            yield from _in_turn([("RAM", self._ram)])
            yield from _in_turn([("disk", self._disk)])

    def _signature(self) -> str:
        self._version = version = Trust(self._directory, self._settings).choose(
            self._settings.model
        )
        return f"{version.name}, serial {version.serial}, is signed by {version.operator_key.hex()}"

    def _pieces(self) -> str:
        peers = self._reachable(list(self._directory.peers(self._version.name)), Service.MAINTAINER)
        pieces = take_census(self._version, peers).pieces
        if not 0 < pieces.held == pieces.total:
            raise Unavailable(
                f"peers that answer hold {pieces.held} of {pieces.total or 'the'} pieces; "
                "start the origin, or more disk donors (--donate GB)"
            )
        mirror = open_model(self._directory, self._version.name, self._settings, Tally())
        self._mirror = self._stack.enter_context(closing(mirror))
        return f"{len(peers)} answering maintainer(s) hold all {pieces.total} pieces"

    def _fingerprints(self) -> str:
        self._pack = Pack(self._mirror)
        asked = required(fingerprint_of(self._pack), self._settings.allow_codegen_skew)
        mismatches = []
        for peer in self._directory.peers(self._version.name):
            for holding in (h for h in peer.experts if h.version.root == self._version.root):
                try:
                    check_fingerprint(holding.fingerprint, asked)
                    self._peers.append(peer)
                except Mismatch as mismatch:
                    mismatches.append(f"peer {peer.name}: {mismatch}")
        if mismatches and not self._peers:
            raise Mismatch(mismatches[0])
        return "; ".join([f"{len(self._peers)} executor(s) match this build", *mismatches[:3]])

    def _experts(self) -> str:
        table = PeerTable(self._directory, self._version)
        table.refresh()
        allowed = {contact.key for contact in table.contacts.values() if not contact.barred}
        peers = self._reachable([p for p in self._peers if p.key in allowed], Service.EXECUTOR)
        held = take_census(self._version, peers).experts.held
        if held < (total := len(self._pack.experts.layers) * self._pack.experts.count):
            shortfall = (
                f"trusted peers that answer run {held} of {total} experts, so the rest would "
                "be fetched and run here; start more compute donors (--hold auto)"
            )
            excuses = [c.excuse for c in table.contacts.values() if c.barred and c.holding]
            raise Unavailable("; ".join([shortfall, *excuses[:3]]))
        return f"{len(peers)} answering executor(s) run all {total} experts"

    def _ram(self) -> str:
        need = sum(extent.size for extent in self._dense())
        remedy = "close programs, raise LUMABRI_RAM_GB, or use --spans"
        return _enough(need, spare_ram_bytes(self._settings), remedy)

    def _disk(self) -> str:
        need = sum(extent.size for extent in self._dense() if not self._mirror.has(extent))
        free = shutil.disk_usage(self._mirror.folder).free
        return _enough(need, free, "free some (see `lumabri cache`), or move LUMABRI_CACHE")

    def _dense(self) -> list[Extent]:
        sizes = self._mirror.sizes
        dense = (file for file in sizes if not is_expert_file(file) and not is_head_file(file))
        return [Extent(file, 0, sizes[file]) for file in dense]

    def _reachable(self, peers: list[Peer], service: Service) -> list[Peer]:
        def answers(peer: Peer) -> bool:
            try:
                self._directory.connect(peer, service).close()
            except Unavailable:
                return False
            return True

        with ThreadPoolExecutor(_DIALS_AT_ONCE) as pool:
            return [peer for peer, ok in zip(peers, pool.map(answers, peers), strict=True) if ok]


def _enough(need_bytes: int, free_bytes: int, remedy: str) -> str:
    sizes = f"the dense weights need {need_bytes / 1e9:.2f} GB, of {free_bytes / 1e9:.2f} to spare"
    if need_bytes > free_bytes:
        raise LumabriError(f"{sizes}; {remedy}")
    return sizes
