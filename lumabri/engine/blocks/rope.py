"""Rotary position embedding, and the ways to stretch it over a longer context."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from lumabri import kernels
from lumabri.engine import config
from lumabri.engine.config import Count
from lumabri.engine.family import Family
from lumabri.engine.run.batch import Batch
from lumabri.kernels import Floats

_Stretch = Annotated[float, 0, 1e6]


@dataclass(frozen=True, kw_only=True)
class RopeParameters:
    rope_theta: Annotated[float, 2, 1e12]
    rope_type: Literal["default", "linear", "llama3", "proportional", "yarn"] = "default"
    partial_rotary_factor: Annotated[float, 0, 1] = 1
    factor: Annotated[float, 1, 1e6] = 1
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    attention_factor: _Stretch | None = None
    mscale: _Stretch = 0
    mscale_all_dim: _Stretch = 0
    # What slows each pair. A GGUF file has these in place of Llama 3's parameters.
    divisors: tuple[float, ...] = ()
    # Text has the same position on each axis of a multimodal rope, which makes it a plain one.
    mrope_section: tuple[Count, ...] = ()
    mrope_interleaved: bool = False

    def sharpening(self, mscale: float) -> float:
        """How much YaRN lengthens queries and keys, to make up for a longer context."""
        return 1 + 0.1 * mscale * _log(self.factor) if self.rope_type == "yarn" else 1

    @property
    def gain(self) -> float:
        """Of the values that turn."""
        if self.rope_type == "yarn" and self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)

    def turning_size(self, head_size: int) -> int:
        """A proportional rope spans the whole head, and stops its slowest pairs instead."""
        whole = self.rope_type == "proportional"
        return head_size if whole else int(head_size * self.partial_rotary_factor)

    def frequencies(self, dim: int) -> NDArray[np.float64]:
        plain = kernels.power(self.rope_theta, -np.arange(0, dim, 2) / dim)
        if self.divisors:
            if len(self.divisors) != len(plain):
                raise config.inconsistent("the rope must have a divisor for each pair")
            plain /= self.divisors
        if self.rope_type == "default":
            return plain
        if self.rope_type == "proportional":
            plain[int(self.partial_rotary_factor * dim) // 2 :] = 0
        slowed = self._slowed(plain)
        return np.asarray(plain * (1 - slowed + slowed / self.factor))

    def _slowed(self, plain: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each pair, from 0 to 1, how fully `factor` slows it.

        Llama 3 and YaRN slow the pairs that turned too little in training, and leave those that
        turned a lot. They differ in the ramp between the two.
        """
        if self.rope_type in ("linear", "proportional"):
            return np.ones_like(plain)
        dim, trained = 2 * len(plain), self.original_max_position_embeddings
        if trained is None:
            raise config.inconsistent(f"{self.rope_type} needs original_max_position_embeddings")
        if self.rope_type == "llama3":
            few, many = self.low_freq_factor, self.high_freq_factor
            return ((many - plain * trained / math.tau) / (many - few or 0.001)).clip(0, 1)
        low, high = (
            dim * _log(trained / (turns * math.tau)) / (2 * _log(self.rope_theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        return ((np.arange(dim // 2) - low) / (high - low or 0.001)).clip(0, 1)


@dataclass(frozen=True, kw_only=True)
class RopeConfig(Family):
    rope_parameters: RopeParameters

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """Before transformers 5, these were `rope_scaling` and keys of their own."""
        super().respell_config(keys)
        loose = {
            key: keys.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in keys
        }
        rope = (
            loose | config.section(keys, "rope_parameters") | config.section(keys, "rope_scaling")
        )
        config.rename(rope, "type", "rope_type")
        keys["rope_parameters"] = rope


class Rope:
    """Turns `dim` values of each head. A pair is two `adjacent` values, or one from each half."""

    def __init__(
        self, dim: int, parameters: RopeParameters, adjacent: bool = False, backwards: bool = False
    ) -> None:
        if dim < 2 or dim % 2:
            raise config.inconsistent(f"a head must turn a whole number of pairs, not {dim / 2}")
        self.dim, self.adjacent = dim, adjacent
        self._gain = np.float32(parameters.gain)
        self._frequencies = parameters.frequencies(dim).astype(np.float32) * (
            -1 if backwards else 1
        )
        self._key = self._frequencies.tobytes() + self._gain.tobytes()

    def __call__(self, x: Floats, batch: Batch, heads: int, head_dim: int, start: int = 0) -> None:
        """Turn `heads` heads in place; `start` is the first one's first turning column."""
        kernels.rotate(x, self.at(batch), heads, head_dim, start, self.adjacent)

    def at(self, batch: Batch) -> Floats:
        """The table for a batch's rows, which all the layers that turn alike share."""
        return batch.shared(self._key, self.table)

    def table(self, positions: NDArray[np.int64]) -> Floats:
        """[positions, cos and sin, pairs]. Angles are float32, as they were in training."""
        angles = positions.astype(np.float32)[:, None] * self._frequencies
        table: Floats = np.stack([kernels.cos(angles), kernels.sin(angles)], axis=1) * self._gain
        return table


def _log(x: float) -> float:
    return float(kernels.log(x))
