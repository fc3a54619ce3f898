"""Choosing the next token, the same way on every machine.

Probabilities become integers, whose sums have no order. The one random number of a draw is a
function of the seed and the position, so a token does not depend on what was drawn before it.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from lumabri import kernels
from lumabri.engine.generate.constraints import TokenIds
from lumabri.errors import BadInput
from lumabri.kernels import Floats

_LIKELIEST = 1 << 32  # the weight of the likeliest token; one 2^32 times rarer is never drawn
_ID_BITS = 25

_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, 1 << 31),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


def check_whole(name: str, value: object) -> None:
    """Refuse at the call what would otherwise fail, or never end, in a pass that others share."""
    if not isinstance(value, int | np.integer):
        raise BadInput(f"{name} is {value!r:.40}; use a whole number")


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= value <= high:
        raise BadInput(f"{name} is {value!r:.40}; use a number from {low} to {high}")


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: bias and penalties, a grammar, temperature, top-k, top-p, min-p."""

    temperature: float = 0.7  # 0 always takes the likeliest
    top_p: float = 1
    top_k: int = 0  # 0 for no limit
    min_p: float = 0
    seed: int = 0
    presence_penalty: float = 0  # these two count the reply's tokens,
    frequency_penalty: float = 0
    repetition_penalty: float = 1  # and this one the prompt's too
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_whole("top_k", self.top_k)
        check_whole("seed", self.seed)
        for name, (low, high) in _RANGES.items():
            _check_range(name, getattr(self, name), low, high)
        if not isinstance(self.logit_bias, Mapping):
            raise BadInput(f"logit_bias is {self.logit_bias!r:.40}; map token ids to numbers")
        for bias in self.logit_bias.values():
            _check_range("a logit_bias", bias, -100, 100)

    def draw(
        self,
        logits: Floats,
        ids: Sequence[int],
        prompt_length: int,
        allowed: TokenIds | None = None,
    ) -> int:
        """The token that follows `ids`, of which the first `prompt_length` are the prompt."""
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        if self.logit_bias or penalties != (0, 0, 1):
            logits = self._penalise(logits.copy(), ids, prompt_length)
        if allowed is None:
            return self._pick(logits, len(ids))
        return int(allowed[self._pick(logits[allowed], len(ids))])

    def _pick(self, logits: Floats, position: int) -> int:
        if self.temperature < 1e-5:
            return int(logits.argmax())
        odds = kernels.exp((logits - logits.max()) / np.float32(self.temperature))
        weights = (odds * np.float32(_LIKELIEST)).astype(np.int64)
        tokens = self._likeliest(weights) if self.top_k or self.top_p < 1 else None
        if tokens is not None:
            weights = weights[tokens]
        if self.min_p:
            weights[weights < int(self.min_p * _LIKELIEST)] = 0
        totals = np.cumsum(weights, out=weights)
        point = _noise(self.seed, position) * int(totals[-1]) >> 64
        place = np.searchsorted(totals, point, side="right")
        return int(place if tokens is None else tokens[place])

    def _likeliest(self, weights: NDArray[np.int64]) -> NDArray[np.int64]:
        """The tokens that top-k and top-p keep, by weight and then by id."""
        tokens = np.flatnonzero(weights)
        keys = np.sort((_LIKELIEST - weights[tokens]) << _ID_BITS | tokens)
        tokens = keys[: self.top_k or None] & ((1 << _ID_BITS) - 1)
        totals = np.cumsum(weights[tokens])
        return tokens[: 1 + int(np.searchsorted(totals, int(self.top_p * int(totals[-1]))))]

    def _penalise(self, logits: Floats, ids: Sequence[int], prompt_length: int) -> Floats:
        if self.logit_bias:
            logits[list(self.logit_bias)] += np.array(list(self.logit_bias.values()), np.float32)
        if self.repetition_penalty != 1:
            seen, penalty = np.unique(ids), np.float32(self.repetition_penalty)
            logits[seen] = np.where(
                logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty
            )
        if self.presence_penalty or self.frequency_penalty:
            counts = Counter(ids[prompt_length:])
            costs = [self.presence_penalty + self.frequency_penalty * n for n in counts.values()]
            logits[list(counts)] -= np.array(costs, np.float32)
        return logits


def _noise(seed: int, position: int) -> int:
    """64 uniform bits."""
    return int.from_bytes(hashlib.sha256(f"{seed} {position}".encode()).digest()[:8], "little")
