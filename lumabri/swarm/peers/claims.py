"""What a peer has said that some arithmetic comes to, and which of its claims get checked."""

import enum
import secrets
from dataclasses import dataclass, field

from lumabri.errors import LumabriError, Unavailable
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.standing import Standing

SAMPLED_PERCENT = 2.0
"""The share that is checked of a vouched peer's work, and the least for a skewed peer's."""

_SECRET = secrets.SystemRandom()  # A peer that could predict the samples could lie between them.


class Scrutiny(enum.Enum):
    NONE = "it is taken on trust"
    SAMPLE = "it is used at once, and checked afterwards if there is a checker"
    FULL = "nothing that depends on it goes out until it is checked"


class Finding(enum.Enum):
    RIGHT = "another party got the same"
    WRONG = "it is wrong, or its peer would not stand by it"
    SKIPPED = "it was a sample, and nobody could check it"


@dataclass(eq=False, kw_only=True)
class Claim:
    """The checker's thread gives it either a `finding` or an `error`."""

    contact: Contact
    scrutiny: Scrutiny
    rows: int
    finding: Finding | None = field(default=None, init=False)
    error: LumabriError | None = field(default=None, init=False)

    @property
    def is_open(self) -> bool:
        return self.finding is None and self.error is None


class Unsettled(Unavailable):
    def __init__(self, claimant: Contact, cause: object) -> None:
        super().__init__(
            f"{claimant.name} and its checker disagree, and that could not be settled here "
            f"({cause}); send the message again"
        )


def draw_lot() -> float:
    return _SECRET.random() * 100


def scrutiny_of(contact: Contact, verify: float | None, lot: float = 0) -> Scrutiny:
    """`verify` is the setting. A `lot` decides for an expert call, or a span's conversation."""
    if verify is not None:
        percent = max(verify, SAMPLED_PERCENT) if contact.skewed else verify
    else:
        percent = SAMPLED_PERCENT if contact.standing is Standing.VOUCHED else 100
    if percent == 100:
        return Scrutiny.FULL
    return Scrutiny.SAMPLE if lot < percent else Scrutiny.NONE
