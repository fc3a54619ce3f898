"""Finding out who is wrong, when a span's holder and its checker disagree.

Both are asked for ever shorter spans, until they agree on what enters one layer and not on what
leaves it. Only that layer is fetched, and run here. An honest peer cannot lose: it is judged on an
input that it gave itself.
"""

from lumabri.errors import BadInput, LumabriError
from lumabri.swarm.calls.demands import ExpertDemand
from lumabri.swarm.calls.shares import ShareAnswer
from lumabri.swarm.calls.verification import ExpertClaim
from lumabri.swarm.checks.checkers import Checkers
from lumabri.swarm.checks.expert_checks import ExpertChecks
from lumabri.swarm.checks.second_opinion import SecondOpinion
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.claims import Claim, Scrutiny, Unsettled
from lumabri.swarm.spans.plan import ALONE, Leg, Route
from lumabri.swarm.spans.remote_stage import Lost
from lumabri.swarm.spans.replay import replay_once
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.swarm.spans.tape import Tape, same_bits


def agree(claimed: Tape, other: Tape) -> bool:
    """`other` has at least the positions of `claimed`."""
    return same_bits(*(tape.read(claimed.first, claimed.end) for tape in (claimed, other)))


class Dispute:
    """The claim is that `leg` gives `outputs`."""

    def __init__(
        self,
        claim: Claim,
        leg: Leg,
        outputs: Tape,
        routing: RoutePlanner,
        checkers: Checkers,
        expert_checks: ExpertChecks,
    ) -> None:
        self._claimant, self._leg, self._outputs = claim.contact, leg, outputs
        self._routing, self._checkers, self._expert_checks = routing, checkers, expert_checks
        self._expert_claims: list[ExpertClaim] = []  # A checker here takes its experts from peers.
        self._experts = SecondOpinion(
            claim.contact, claim.scrutiny, routing, checkers, self._note_answer
        )

    def settle(self, inputs: Tape, route: Route) -> bool:
        """Ban whoever is wrong, and return whether the claim stands without another check.

        `route` is that of the checkers. Raises `Lost` if a party stops taking part.
        """
        for leg in route:
            claimed, second = self._ask_claimant(leg.layers, inputs), self._run(leg, inputs)
            if not agree(claimed, second):
                self._narrow(leg, inputs, claimed, second)
                return False
            inputs = second
        self._blame_change_of_mind(route)
        return True

    def _narrow(self, leg: Leg, inputs: Tape, claimed: Tape, second: Tape) -> None:
        if leg.place == ALONE:  # The second opinion is this machine's own.
            return self._checkers.convict(self._claimant)
        layers = leg.layers
        while len(layers) > 1:
            half = layers[: len(layers) // 2]
            at_half = self._ask_claimant(half, inputs), self._run(Leg(half, leg.place), inputs)
            if agree(*at_half):
                layers, inputs = layers[len(half) :], at_half[1]
            else:
                layers, (claimed, second) = half, at_half
        try:
            return self._judge(Leg(layers, leg.place), inputs, claimed, second)
        except (Lost, BadInput):
            raise
        except LumabriError as error:
            raise Unsettled(self._claimant, error) from None

    def _judge(self, leg: Leg, inputs: Tape, claimed: Tape, second: Tape) -> None:
        truth = self._run(Leg(leg.layers, ALONE), inputs)
        if not agree(claimed, truth):
            self._checkers.convict(self._claimant)
        if agree(second, truth):
            return
        if leg.remote:
            self._checkers.convict(self._routing.table.contacts[leg.place])
        for claim in self._expert_claims:
            if claim.demand.whole.layer in leg.layers:
                self._expert_checks.judge(claim)

    def _blame_change_of_mind(self, route: Route) -> None:
        """The checkers now agree with the claim, so one of them has given two answers."""
        contacts = [self._routing.table.contacts[leg.place] for leg in route if leg.remote]
        for contact in contacts:
            if len(route) == 1:
                self._checkers.convict(contact)
            else:
                contact.spans_backoff.fail(Fault.REFUSED, "a check gave two different results")

    def _ask_claimant(self, layers: range, inputs: Tape) -> Tape:
        """What it said in the first place stands, so a peer that lied only once is caught too."""
        if layers.stop == self._leg.layers.stop:
            return self._outputs
        stage = self._routing.remote_stage(Leg(layers, self._leg.place), self._claimant)
        return replay_once(stage, inputs)

    def _run(self, leg: Leg, inputs: Tape) -> Tape:
        staff = self._routing.relying_on(self._experts)
        [stage] = self._routing.stages((leg,), staff, self._experts.tally)
        return replay_once(stage, inputs)

    def _note_answer(self, answer: ShareAnswer[ExpertDemand]) -> None:
        self._expert_claims.append(ExpertClaim.of(answer, Scrutiny.FULL))
