"""Who may check whose work, and whether a route can be checked at all.

The best checker is a vouched peer or this machine's disk. Next is a peer with another key at
another address. The last resort is to fetch the weights, if that is affordable.
"""

import logging
import shutil
import time
from collections.abc import Callable, Iterable, Iterator

from lumabri.bitset import Bitset
from lumabri.engine.pack import is_expert_file
from lumabri.errors import Unavailable
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.peers.claims import Scrutiny, scrutiny_of
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.standing import Standing
from lumabri.swarm.peers.waiting import REPAIR_S
from lumabri.swarm.spans.plan import HERE, Route
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.telemetry import Notice, Tally
from lumabri.tracker.holdings import Service

_log = logging.getLogger(__name__)

VOUCHED, INDEPENDENT = 0, 1

# A chatter fetches dense weights anyway. Of experts, it fetches only this much unasked.
_MAX_EXPERT_BYTES = 4 * 10**9


def rank_checker(checker: Contact, claimant: Contact, scrutiny: Scrutiny) -> int | None:
    """`VOUCHED`, `INDEPENDENT`, or None for a peer whose agreement would prove nothing."""
    if checker.key == claimant.key or checker.barred or (checker.skewed and not claimant.skewed):
        return None
    if checker.standing is Standing.VOUCHED:
        return VOUCHED
    # A sample looks for faulty hardware, which a neighbour finds as well as anybody.
    is_apart = scrutiny is Scrutiny.SAMPLE or checker.is_apart_from(claimant)
    return INDEPENDENT if is_apart else None


class Checkers:
    """`verify` is the setting. Any thread may use it."""

    def __init__(self, routing: RoutePlanner, verify: float | None, tally: Tally) -> None:
        self._routing, self._verify, self._tally = routing, verify, tally
        self._table, self._pack, self._estimator = routing.table, routing.pack, routing.estimator
        self._fetched: set[Extent] = set()
        self._fetching = Notice(_log)

    def require(self, route: Route) -> None:
        """Refuse a route on which some peer's work could not be checked."""
        if gaps := dict(self._gaps(route)):
            self._require_room(gaps, next(iter(gaps.values())))

    def fetch(self, extents: Iterable[Extent], claimant: Contact) -> None:
        """Bring weights here to check `claimant`, or refuse."""
        if missing := [extent for extent in extents if not self._estimator.is_on_disk(extent)]:
            self._require_room(missing, claimant)
            self._fetching.say("no second peer can check some work; fetching weights to check it")
            self._pack.store.fetch(*missing)
            self._fetched.update(missing)

    def await_one(
        self, expected: Callable[[], list[Contact]], attempt: Callable[[], object]
    ) -> None:
        """Repeat `attempt` for a little, while it fails and some peer is `expected` to help."""

        def patience_s() -> float:
            for contact in (contacts := expected()):
                contact.needed_at = time.monotonic()
            return REPAIR_S if contacts else 0

        self._table.wait(attempt, patience_s)

    def convict(self, liar: Contact) -> None:
        if not liar.is_banned(Service.EXECUTOR):
            self._tally.add(lies=1)
            liar.ban(Service.EXECUTOR)
            _log.warning(
                "%s (key %s) gave a wrong result, and is now banned in %s",
                liar.name,
                liar.id,
                self._table.bans.path,
            )

    def _gaps(self, route: Route) -> Iterator[tuple[Extent, Contact]]:
        """The weights that would have to be fetched, each with a peer that they would check."""
        for leg in route:
            if leg.remote and (claimant := self._table.contacts.get(leg.place)):
                gaps = self._span_gaps(leg.layers, claimant)
            elif leg.place == HERE and self._estimator.experts_mode != "local":
                gaps = (gap for layer in leg.layers for gap in self._layer_gaps(layer))
            else:
                continue
            yield from (gap for gap in gaps if not self._estimator.is_on_disk(gap[0]))

    def _span_gaps(self, layers: range, claimant: Contact) -> Iterator[tuple[Extent, Contact]]:
        if not self._needs_full_check(claimant):
            return
        spans = (c.whole_layers for c in self._table.contacts.values() if _may_check(c, claimant))
        for layer in Bitset(layers) - Bitset().union(*spans):
            yield self._pack.dense_extent(layer), claimant
            yield from self._expert_gaps(layer, claimant.experts.get(layer, Bitset()), claimant)

    def _layer_gaps(self, layer: int) -> Iterator[tuple[Extent, Contact]]:
        for claimant, held in self._table.offers(layer):
            if claimant.status.takes_calls and self._needs_full_check(claimant):
                yield from self._expert_gaps(layer, held, claimant)

    def _expert_gaps(
        self, layer: int, experts: Bitset, claimant: Contact
    ) -> Iterator[tuple[Extent, Contact]]:
        for checker, held in self._table.offers(layer):
            if held & experts and _may_check(checker, claimant):
                experts -= held
        layout = self._pack.experts
        if experts and not self._estimator.is_on_disk(layout.all_of(layer)):
            yield from ((layout.extent(layer, expert), claimant) for expert in experts)

    def _needs_full_check(self, claimant: Contact) -> bool:
        return not claimant.barred and scrutiny_of(claimant, self._verify) is Scrutiny.FULL

    def _require_room(self, missing: Iterable[Extent], claimant: Contact) -> None:
        new, store = set(missing), self._pack.store
        wanted, new_bytes = new | self._fetched, sum(extent.size for extent in new)
        assert isinstance(store, Mirror)  # Nothing is ever missing from any other store.
        if sum(extent.size for extent in wanted) > self._estimator.ram_bytes:
            obstacle = "more than it has RAM to spare for (LUMABRI_RAM_GB)"
        elif new_bytes > shutil.disk_usage(store.folder).free:
            obstacle = "more than its disk has room for"
        elif sum(e.size for e in wanted if is_expert_file(e.file)) > _MAX_EXPERT_BYTES:
            obstacle = "more than it fetches unasked"
        else:
            return
        raise Unavailable(
            f"nobody can check the work of {claimant.name}: no vouched peer, and none at another "
            "address, holds the same weights, and this machine would need to fetch "
            f"{new_bytes / 1e9:.3g} GB, {obstacle}. If you trust the swarm's machines, run "
            "`lumabri vouch --all` on its origin, or list their keys in LUMABRI_TRUSTED_PEERS. "
            "Otherwise start a second donor, use --experts local, or set LUMABRI_VERIFY=0 to go "
            "unchecked"
        )


def _may_check(checker: Contact, claimant: Contact) -> bool:
    return checker.is_expected and rank_checker(checker, claimant, Scrutiny.FULL) is not None
