"""What `lumabri needs` predicts for a swarm of like donors."""

from dataclasses import dataclass

from lumabri.engine.pack import Pack
from lumabri.errors import BadInput
from lumabri.peer.compute.budget import HoldOptions
from lumabri.peer.compute.nearness import NEAR_S
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import CHATTER, Link, Machine
from lumabri.sizing.simulation import Simulation
from lumabri.sizing.view import Chatter

USUAL_CHANCE = 0.8


@dataclass(frozen=True)
class Prediction:
    donors: int
    decode_tok_s: float
    drafted_tok_s: float
    prompt_tok_s: float
    round_trips: int  # for each token
    chatter_bytes: int  # of weights that it reads for every token


def predict(
    pack: Pack,
    machine: Machine,
    link: Link,
    *,
    count: int | None = None,
    hold: int | None = None,
    chance: float = USUAL_CHANCE,
) -> Prediction:
    """With `count` donors, or just enough. `chance` is how often a drafter is right."""
    donors, holding = Donors(pack, are_near=link.rtt_s < NEAR_S), HoldOptions(hold or "auto")
    for _ in range(count or 0):
        donors.join(machine, holding)
    if count and (coverage := donors.coverage) < 1:
        least = len(donors.cover(machine, holding))
        raise BadInput(f"{count} donors hold {coverage:.0%} of the experts; it takes {least}")
    simulation = Simulation(donors.cover(machine, holding), Chatter(CHATTER), link)
    return Prediction(
        len(donors),
        simulation.decode_tok_s(),
        simulation.drafted_tok_s(chance),
        simulation.prompt_tok_s(),
        simulation.round_trips,
        simulation.chatter_bytes,
    )
