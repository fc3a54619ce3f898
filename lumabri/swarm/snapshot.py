"""Makes a `SwarmView` from the table of peers: what fits where, who idles, and what is wrong."""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.store.blocks import blocks_of
from lumabri.store.pieces import Pieces
from lumabri.swarm.coverage import count_copies
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.work import expert_work
from lumabri.swarm.spans.estimator import Estimator, LayerCalls
from lumabri.swarm.spans.plan import HERE, Leg, Route
from lumabri.swarm.view import (
    FitView,
    LayerView,
    LegView,
    PeerView,
    SwarmView,
    TrackerView,
    gigabytes,
)
from lumabri.tracker.holdings import beyond
from lumabri.trust.manifest import Manifest

_SILENT = (Status.DOWN, Status.STALLED)  # A frozen peer may be found to be either.
_PEERS_NAMED = 3
_LEND = "start a donor with `lumabri serve --join INVITATION --hold auto`"


@dataclass(frozen=True)
class Viewpoint:
    """The chatter that looks."""

    route: Route
    estimator: Estimator
    undivided: Collection[int] = ()  # Dividing these layers' calls has proved slower.

    @property
    def experts(self) -> str:
        """The mode of that flag."""
        return self.estimator.experts_mode


class Snapshot:
    """It waits for nothing, and is for one moment: make another to look again."""

    def __init__(
        self, table: PeerTable, pack: Pack, manifest: Manifest, chatter: Viewpoint
    ) -> None:
        self._table, self._pack, self._chatter = table, pack, chatter
        self._layout, self._pieces = pack.experts, Pieces(manifest)
        offering = (each for each in table.contacts.values() if each.files or each.holding)
        self._contacts = sorted(offering, key=lambda contact: contact.number)
        self._trackers = tuple(map(_tracker, table.directory.silences(table.version.name)))
        self._has_tracker = any(tracker.status == "up" for tracker in self._trackers)
        self._answering = [contact for contact in self._contacts if self._answers(contact)]
        self._usable = {contact for contact in self._contacts if self._is_usable(contact)}
        self._layers = tuple(map(self._layer, self._layout.layers))

    def view(self) -> SwarmView:
        fit, faults = self._fit, list(self._faults())
        if not self._can_reply():
            health = "down"
        elif not (self._answering or self._usable):
            health = "offline"
        else:
            health = "degraded" if faults else "ok"
        if fit.disk_bytes > fit.cache_bytes:
            short = gigabytes(fit.disk_bytes - fit.cache_bytes)
            faults.append(f"Reading experts from disk is slow; to lend {short} more RAM, {_LEND}.")
        return SwarmView(
            self._table.version.name,
            tuple(map(self._peer, self._contacts)),
            self._layers,
            tuple(map(self._leg, self._chatter.route)),
            health,
            self._summary(health),
            tuple(faults),
            self._trackers,
            fit,
        )

    # Peers

    def _answers(self, contact: Contact) -> bool:
        """What a call has shown comes before a tracker's word, and a lost tracker has no word."""
        if contact.held and (contact.status.takes_calls or contact.status in _SILENT):
            return contact.status.takes_calls
        return self._has_tracker and contact.is_listed

    def _is_usable(self, contact: Contact) -> bool:
        """One that awaits a probe has the benefit of the doubt, if a probe is going to come."""
        is_probed = self._chatter.experts != "local"
        is_promising = bool(contact.held) and contact.status.is_promising
        return is_promising and (is_probed or self._answers(contact))

    def _peer(self, contact: Contact) -> PeerView:
        link, holding, speed = contact.executor.link, contact.holding, contact.speed
        return PeerView(
            number=contact.number,
            roles=("disk",) * bool(contact.files) + ("compute",) * bool(holding),
            status=self._status(contact),
            latency_ms=speed.latency.value * 1000 or None,
            path=("relay" if link.relayed else "direct") if link else None,
            experts=len(contact.held),
            calls=contact.calls,
            standing=contact.standing.name.lower(),
            name=contact.listing.machine_name or None,
            ram_bytes=holding.ram_bytes if holding else 0,
            disk_bytes=self._disk_bytes(contact),
            experts_in_ram=holding.in_ram if holding else 0,
            dense_bytes=self._pack.bytes_of_slices(holding.slices) if holding else 0,
            call_ms=self._call_ms(contact) or None,
            idle=self._why_idle(contact) if holding else None,
        )

    def _status(self, contact: Contact) -> str:
        if not contact.holding:
            return "listed" if self._answers(contact) else "unknown"
        if not contact.held:
            return "loading" if self._answers(contact) else "unknown"
        is_unknown = contact.status.is_promising and contact not in self._usable
        return "unknown" if is_unknown else contact.status.name.lower()

    def _call_ms(self, contact: Contact) -> float:
        layout = self._layout
        work = expert_work(layout, layout.layers[0], 1, layout.top_k, layout.top_k)
        return 1000 * contact.speed.predict_experts_s(work)

    def _disk_bytes(self, contact: Contact) -> int:
        """What it serves and what it runs are mostly the same bytes, so the larger counts."""
        pack, pieces = self._pack, self._pieces
        served = contact.files.held & pieces.every if contact.files else Bitset()
        whole = (layer for layer in contact.whole_layers if layer < pack.layer_count)
        run_bytes = pack.dense_bytes(whole)
        if contact.holding:
            run_bytes += pack.bytes_of_slices(beyond(contact.holding.slices, contact.whole_layers))
        run_bytes += self._bytes_of({layer: len(held) for layer, held in contact.experts.items()})
        return max(run_bytes, sum(pack.store.sizes.values()) * len(served) // pieces.count)

    def _bytes_of(self, counts: Mapping[int, int]) -> int:
        """Of so many experts in each layer."""
        return sum(self._layout.shape_of(i).size_bytes * count for i, count in counts.items())

    def _why_idle(self, contact: Contact) -> str | None:
        route, status = self._chatter.route, contact.status
        if any(leg.place == contact.id for leg in route) and status.takes_calls:
            return None
        if not contact.held:
            return "it is still loading its experts"
        if self._chatter.experts == "local" and not contact.barred:
            return "this machine runs the experts itself, as --experts local asks"
        if status is not Status.READY:
            return contact.hindrance
        here = {layer for leg in route if leg.place == HERE for layer in leg.layers}
        shared = (here | {self._pack.layer_count}) & {*contact.experts, *contact.slices}
        if any(contact in self._called[layer] for layer in shared):
            return None
        if not shared & here:
            legs = (leg for leg in route if contact.experts.keys() & leg.layers)
            holder = next((self._table.contacts.get(leg.place) for leg in legs), None)
            return f"its layers run whole on {holder.name if holder else 'this machine'}"
        if any(contact in self._predicted[layer].peers for layer in shared):
            return "replies were slower with its help, as when two programs share a processor"
        rivals = frozenset[Contact]().union(*(self._called[layer] for layer in shared & here))
        others = "this machine is quicker alone"
        if rival := min(rivals, key=self._call_ms, default=None):
            others = f"{rival.name} takes {self._call_ms(rival):.1f} ms"
        away_ms, call_ms = 1000 * contact.speed.latency.value, self._call_ms(contact)
        return (
            f"it would slow a reply down: it is {away_ms:.1f} ms away, and takes {call_ms:.1f} ms "
            f"for a layer's experts; {others}"
        )

    @cached_property
    def _predicted(self) -> list[LayerCalls]:
        return self._chatter.estimator.calls()

    @cached_property
    def _called(self) -> list[frozenset[Contact]]:
        """For each layer and the head, the peers that a token would call if it ran here."""
        called, undivided = [each.peers for each in self._predicted], self._chatter.undivided
        fewest = self._chatter.estimator.calls(fewest=True) if undivided else []
        for layer in undivided:
            called[layer] = fewest[layer].peers
        return called

    # Layers

    def _leg(self, leg: Leg) -> LegView:
        contact = self._table.contacts.get(leg.place)
        return LegView(leg.layers[0], leg.layers[-1], contact.number if contact else None)

    def _layer(self, layer: int) -> LayerView:
        count = self._layout.count
        offers = [offer for offer in self._table.offers(layer) if offer[0] in self._usable]
        copies = count_copies(count, (held for _, held in offers))
        kept = count_copies(count, (held for contact, held in offers if _keeps_in_ram(contact)))
        covered, in_ram = int(np.count_nonzero(copies)), int(np.count_nonzero(kept))
        return LayerView(layer, count, covered, int(copies.min()), in_ram)

    @cached_property
    def _fit(self) -> FitView:
        total = self._bytes_of({each.layer: each.experts for each in self._layers})
        covered = self._bytes_of({each.layer: each.covered for each in self._layers})
        in_ram = self._bytes_of({each.layer: each.in_ram for each in self._layers})
        holdings = (contact.holding for contact in self._usable if not _keeps_in_ram(contact))
        return FitView(
            expert_bytes=total,
            ram_bytes=in_ram,
            disk_bytes=covered - in_ram,
            missing_bytes=total - covered,
            cache_bytes=self._layout.mean_bytes * sum(each.in_ram for each in holdings if each),
            dense_bytes=sum(self._pack.store.sizes.values()) - total,
        )

    # The verdict

    def _can_reply(self) -> bool:
        """Whether all that no peer runs is on this disk, or can be fetched."""
        pack, mode = self._pack, self._chatter.experts
        lacking = [v.layer for v in self._layers if v.covered < v.experts or mode == "local"]
        if lacking and mode == "remote":
            return False
        run_whole = Bitset().union(*(contact.whole_layers for contact in self._usable))
        dense = Bitset.below(pack.layer_count) - run_whole
        served = Bitset().union(*(each.files.held for each in self._answering if each.files))
        return all(
            self._pieces.of(extent.file, blocks_of(extent)) <= served
            or self._chatter.estimator.is_on_disk(extent)
            for extent in (*map(self._layout.all_of, lacking), *map(pack.dense_extent, dense))
        )

    def _summary(self, health: str) -> str:
        count, fit = len(self._answering), self._fit
        if health == "offline":
            return "No peer answers, so the model runs from this machine's disk."
        peers = {0: "No peer answers", 1: "1 peer answers"}.get(count, f"{count:,} peers answer")
        if health == "down":
            return f"{peers}, and part of the model is out of reach."
        places = (
            (fit.ram_bytes, "is in RAM"),
            (fit.disk_bytes, "is read from disk"),
            (fit.missing_bytes, "is run by no peer"),
        )
        parts = ", ".join(f"{gigabytes(size)} {place}" for size, place in places if size)
        return f"{peers}. Of {gigabytes(fit.expert_bytes)} of experts, {parts}."

    def _faults(self) -> Iterator[str]:
        if not self._has_tracker:
            yield "The tracker does not answer, so no new peer can be found; start the origin."
        elif any(tracker.status != "up" for tracker in self._trackers):
            yield "One of the trackers does not answer; `lumabri status` says which."
        executors = (contact for contact in self._contacts if contact.held)
        if silent := [c for c in executors if c.status in _SILENT]:
            names = ", ".join(str(contact.number) for contact in silent[:_PEERS_NAMED])
            who = f"peer{'s' * (len(silent) > 1)} {names}{', …' * (len(silent) > _PEERS_NAMED)}"
            yield f"No answer comes from {who}; check the machine, and that its server runs."
        own = self._table.version
        if any(
            (version.name, version.operator_key) == (own.name, own.operator_key)
            and version.serial > own.serial
            and version.root != own.root
            for contact in self._table.contacts.values()
            for version in (holding.version for holding in contact.listing.holdings)
        ):
            yield "The swarm has moved to a newer version of the model; open it again."
        elif self._fit.missing_bytes and self._chatter.experts != "local":
            yield f"No usable peer runs {gigabytes(self._fit.missing_bytes)} of experts; {_LEND}."


def _keeps_in_ram(contact: Contact) -> bool:
    return contact.holding is not None and contact.holding.in_ram == len(contact.held)


def _tracker(silent_since: float | None) -> TrackerView:
    if silent_since is None:
        return TrackerView("up")
    return TrackerView("down", round(time.monotonic() - silent_since, 1) if silent_since else None)
