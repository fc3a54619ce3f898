"""Choosing a chatter's route, and changing it when a peer fails or a better one appears."""

import logging
from contextlib import nullcontext
from itertools import pairwise

from lumabri.engine.errors import ModelClosed
from lumabri.engine.run.layers import Workers
from lumabri.engine.seams import Experts
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.executors import Executors
from lumabri.swarm.peers.waiting import REPAIR_S
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.hops import followers
from lumabri.swarm.spans.local_stage import LocalStage, Staffing
from lumabri.swarm.spans.plan import (
    ALONE,
    Estimates,
    Leg,
    Route,
    fetch_s,
    fits,
    plan,
    worth_moving,
)
from lumabri.swarm.spans.remote_stage import Lost, RemoteStage
from lumabri.swarm.spans.stage import Stage
from lumabri.telemetry import Tally

_log = logging.getLogger(__name__)


class RoutePlanner:
    """Plans routes, and makes their stages. A leg that is `ALONE` runs on the `own` workers."""

    def __init__(
        self, executors: Executors, divider: Divider, estimator: Estimator, own: Workers
    ) -> None:
        self.executors, self.divider, self.estimator, self.own = executors, divider, estimator, own
        self.pack, self.table = divider.pack, executors.table
        self.layers = range(self.pack.layer_count)

    def first_route(self) -> Route:
        route = self._plan(self.layers)
        if self.estimator.spans_mode == "always" and not any(leg.remote for leg in route):
            _log.warning("no peer runs whole layers yet, so they run here until one does")
        return route

    def better_route(self, current: Route, rows: int) -> Route | None:
        """One that is worth replaying this many rows for, if there is any."""
        estimates = self._look(current)
        best = plan(estimates, self.layers)
        if best and best != current and worth_moving(estimates, current, best, rows):
            return best
        return None

    def route_around(self, lost: Lost, current: Route) -> Route:
        """Only the lost leg is planned again, so the other peers keep their states."""
        rest = tuple(leg for leg in current if leg != lost.leg)
        detour = self._plan(lost.leg.layers, rest, lost.contact if lost.cut_off else None)
        return tuple(sorted(rest + detour, key=lambda leg: leg.layers.start))

    def stages(
        self, route: Route, staff: Staffing, tally: Tally, kept: list[Stage] | None = None
    ) -> list[Stage]:
        """Legs that run here come first, so that no stream is left open if fetching fails."""
        made = {stage.leg: stage for stage in kept or ()}
        for leg in sorted(set(route).difference(made), key=lambda leg: leg.remote):
            if leg.remote:
                made[leg] = self.remote_stage(leg, self.table.contacts[leg.place])
            else:
                who = self.relying_on(self.own.experts) if leg.place == ALONE else staff
                made[leg] = LocalStage(leg, self.pack, self.own, who, self.estimator, tally)
        self._measure_hops(route)
        return [made[leg] for leg in route]

    def relying_on(self, experts: Experts) -> Staffing:
        """With these experts in every pass, and no peer for dense products."""
        return lambda *_: nullcontext(Workers(experts, self.own.products))

    def remote_stage(self, leg: Leg, contact: Contact) -> RemoteStage:
        return RemoteStage(leg, contact, self.pack.family, self.executors, self.estimator)

    def _look(self, route: Route) -> Estimates:
        """The estimates of now. The hops that they rest on are measured, for next time."""
        estimates, contacts = self.estimator.estimates(route), self.table.contacts
        holders = [contacts[place] for place in estimates.places if place in contacts]
        self._measure_hops(route)
        self.estimator.hops.measure(followers(holders))
        return estimates

    def _measure_hops(self, route: Route) -> None:
        places = pairwise(self.table.contacts.get(leg.place) for leg in route)
        self.estimator.hops.measure((a, b) for a, b in places if a and b and a is not b)

    def _plan(self, layers: range, rest: Route = (), cut_off: Contact | None = None) -> Route:
        """Dense weights that do not fit here are worth a wait for any peer to turn up.

        A peer that was `cut_off` is worth as long as it would take to fetch its layers.
        """
        route: Route = ()
        patience_s = 0.0

        def attempt() -> bool:
            nonlocal route, patience_s
            estimates = self._look(rest)
            route = plan(estimates, layers, rest) or ()  # Any layer can run here, so there is one.
            awaited = self._awaited(estimates, route)
            if awaited and not fits(estimates, rest + route):
                patience_s = REPAIR_S
            else:
                patience_s = min(fetch_s(estimates, route), REPAIR_S) if cut_off in awaited else 0
            return not patience_s

        self.table.wait(attempt, lambda: patience_s)
        if self.table.closed:
            raise ModelClosed()
        return route

    def _awaited(self, estimates: Estimates, route: Route) -> list[Contact]:
        """The peers that are not usable just now, and offer a layer that `route` runs here."""
        here = {layer for leg in route if not leg.remote for layer in leg.layers}
        return [
            contact
            for contact in self.table.contacts.values()
            if self.estimator.spans_mode != "never" and contact.id not in estimates.places
            if not contact.barred and here.intersection(contact.whole_layers)
        ]
