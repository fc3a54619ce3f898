"""What a chatter remembers of one conversation: its track, and on whose word each part rests."""

from lumabri.engine.seams import Abandoned, Review
from lumabri.errors import LumabriError, Tainted
from lumabri.swarm.checks.checker import Check
from lumabri.swarm.checks.span_checks import Branch
from lumabri.swarm.peers.claims import draw_lot
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.spans.track import Track
from lumabri.tracker.holdings import Service


class SwarmState:
    """A `State`. While it is open, it is in `registry` under its track."""

    def __init__(
        self, track: Track, registry: dict[Track, "SwarmState"], branch: Branch | None = None
    ) -> None:
        self.track, self.branch = track, branch or Branch()
        self.lot = draw_lot()  # It decides whether its spans are sampled, and no peer can tell.
        # Each of these comes with the first position that depends on it.
        self._checks: list[tuple[int, Check]] = []
        self._trusted: dict[Contact, int] = {}
        self._reached = 0  # This many positions have had an output, even if they are now forgotten.
        self._registry = registry
        registry[track] = self

    @property
    def length(self) -> int:
        return self.track.length

    @property
    def open_checks(self) -> list[Check]:
        return [check for _, check in self._checks if not check.is_done]

    def depend_on(self, check: Check, first: int) -> None:
        self._checks.append((first, check))
        check.users += 1

    def trust(self, contact: Contact, first: int) -> None:
        self._trusted[contact] = min(first, self._trusted.get(contact, first))

    def review(self) -> Review:
        track = self.track
        self._reached = max(self._reached, track.finished)
        checked, checking = self._reached, track.finished < track.length and not track.error
        sampling = refuted = False
        error: LumabriError | None = None
        taints = {c: first for c, first in self._trusted.items() if c.is_banned(Service.EXECUTOR)}
        self._checks = [(first, check) for first, check in self._checks if not check.has_passed]
        for first, check in self._checks:
            is_done = check.is_done and not check.has_passed  # It may have passed this instant.
            if is_done or not check.is_sample:
                checked = min(checked, first)
            if not is_done:
                checking, sampling = checking or not check.is_sample, sampling or check.is_sample
            elif check.liar and check.is_sample:
                taints.setdefault(check.liar, first)
            elif check.liar:
                refuted = True
            else:
                error = Tainted(str(check.error)) if check.is_sample else error or check.error
        if taints:
            checked, refuted, error = min(checked, *taints.values()), True, _taint(list(taints))
        elif refuted and not isinstance(error, Tainted):
            error = None  # What could not be checked goes with what is refuted.
        return Review(checked, checking, sampling, refuted, error)

    def rewind(self, length: int) -> None:
        """Only this drops a check. Tokens may rest on positions that the track has forgotten."""
        for first, check in self._checks:
            check.users -= first >= length
        self._checks = [(first, check) for first, check in self._checks if first < length]
        self._trusted = {c: first for c, first in self._trusted.items() if first < length}
        self._reached = min(self._reached, length)
        self.track.epoch += length < self.length
        self.track.rewind(length)

    def fork(self, length: int) -> "SwarmState":
        twin = SwarmState(self.track.fork(length), self._registry, Branch(self.branch.root))
        twin._trusted = self._trusted
        for first, check in self._checks:
            if first < length:
                twin.depend_on(check, first)
        twin.rewind(length)
        return twin

    def recover(self) -> None:
        """Go on with a fork of the track, since calls to peers may still be feeding the old one."""
        spoiled = self.track
        length = spoiled.finished if isinstance(spoiled.error, Abandoned | None) else 0
        self.track = spoiled.fork(length)
        self._registry[self.track] = self._registry.pop(spoiled)
        spoiled.close()
        self.rewind(length)

    def close(self) -> None:
        self._registry.pop(self.track, None)
        self._checks, self._trusted, self.branch.is_closed = [], {}, True
        self.track.close()


def _taint(liars: list[Contact]) -> Tainted:
    def charge(liar: Contact) -> str:
        is_banned = liar.is_banned(Service.EXECUTOR)
        deed = (
            "gave a wrong result, and is now banned" if is_banned else "did not stand by its work"
        )
        return f"{liar.name} (key {liar.id}) {deed}"

    charges = "; ".join(map(charge, liars))
    return Tainted(f"{charges}. Its work was only sampled, so discard the reply and ask again")
