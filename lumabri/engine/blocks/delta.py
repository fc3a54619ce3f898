"""Linear attention by the gated delta rule, whose memory does not grow with the conversation."""

import copy
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from lumabri.engine import config
from lumabri.engine.blocks.convolution import filters
from lumabri.engine.blocks.history import Bounded, Trail, trail_size
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.config import Count, Few, HeadSize
from lumabri.engine.family import Family
from lumabri.engine.run.batch import Batch, join
from lumabri.engine.seams import EXACT_REWIND
from lumabri.engine.weights import Weights
from lumabri.kernels import CacheSize, DeltaRule, Floats, exp, sigmoid

_SETTLING_ROWS = 8


class _Memory:
    """The rule's state, which no step can undo, and a second one to rewind from.

    That one is settled: it stays EXACT_REWIND positions behind, and the inputs since are kept.
    Feeding them to it again gives the same bits as the first time.
    """

    def __init__(self, rule: DeltaRule) -> None:
        self._rule, self._inputs = rule, Trail(rule.taps - 1 + _SETTLING_ROWS)
        self._settled, self._settled_at = rule.new_state(), 0
        self._state: Floats | None = None  # until it is made again from the settled one

    def __deepcopy__(self, memo: object) -> "_Memory":
        twin = copy.copy(self)
        twin._inputs, twin._settled = copy.deepcopy(self._inputs), self._settled.copy()
        twin._state = None
        return twin

    @property
    def size_bytes(self) -> int:
        return self._inputs.size_bytes + self._settled.nbytes * (1 if self._state is None else 2)

    def reach(self, length: int) -> int:
        return length if length >= self._settled_at else 0

    def truncate(self, length: int) -> None:
        self._state = None
        if length == 0:
            self._settled, self._settled_at = self._rule.new_state(), 0
            self._inputs.truncate(0)

    def advance(self, x: Floats, first: int) -> Floats:
        since, end, early = self._settled_at, first + len(x), self._rule.taps - 1
        inputs, settling = self._inputs.extend(x, first, since - early), end - EXACT_REWIND

        def feed(state: Floats, start: int, stop: int) -> Floats:
            return self._rule(state, inputs[start - since : stop - since + early])

        if self._state is None:
            self._state = self._settled.copy()
            feed(self._state, since, first)
        if settling > first:
            older = feed(self._state, first, settling)
            self._settled, self._settled_at = self._state.copy(), settling
            return np.concatenate([older, feed(self._state, settling, end)])
        if settling - since >= _SETTLING_ROWS:
            feed(self._settled, since, settling)
            self._settled_at = settling
        return feed(self._state, first, end)


class Recurrence:
    """Rows as `DeltaRule` takes them, to [rows, heads, value_dim]."""

    def __init__(self, w: Weights, rule: DeltaRule) -> None:
        state = CacheSize(rule.state_bytes)
        inputs = trail_size(rule.taps - 1 + _SETTLING_ROWS, 4 * rule.width)
        self.memories = Bounded(w, lambda: _Memory(rule), state, inputs)
        w.caches.append(state)  # A copy has only the settled state, and the memory in use has both.

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        return join(
            [memory.advance(x[rows], first) for memory, first, rows in self.memories(batch)]
        )


@dataclass(frozen=True, kw_only=True)
class KimiDeltaOptions:
    num_heads: Few
    head_dim: HeadSize
    short_conv_kernel_size: Few
    gate_lower_bound: Annotated[float, -1e6, -1e-6] | None = None
    safe_gate: Literal[True] = True
    use_full_rank_gate: bool = False
    kda_layers: tuple[Count, ...] = ()
    full_attn_layers: tuple[Count, ...] = ()


@dataclass(frozen=True, kw_only=True)
class KimiDeltaConfig(Family):
    KERNELS: ClassVar = {"recurrent"}

    linear_attn_config: KimiDeltaOptions

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """transformers saves the options as keys of their own."""
        super().respell_config(keys)
        nested = {
            "linear_num_heads": "num_heads",
            "linear_head_dim": "head_dim",
            "linear_conv_kernel_dim": "short_conv_kernel_size",
            "linear_lower_bound": "gate_lower_bound",
        }
        loose = {new: keys.pop(old) for old, new in nested.items() if old in keys}
        keys["linear_attn_config"] = loose | config.section(keys, "linear_attn_config")


class KimiDeltaAttention:
    """The delta rule with a decay for each channel. Publishers pad `A_log` to various shapes."""

    def __init__(self, w: Weights, c: KimiDeltaConfig, a_log_shape: tuple[int, ...]) -> None:
        options = c.linear_attn_config
        heads, dim, width = options.num_heads, options.head_dim, c.hidden_size
        inner, full_gate = heads * dim, options.use_full_rank_gate
        outputs = dict(q_proj=inner, k_proj=inner, v_proj=inner, b_proj=heads, f_a_proj=dim)
        outputs |= dict(g_proj=inner) if full_gate else dict(g_a_proj=dim)
        self.inward, self.cuts = (
            w.stacked("in", width, **outputs),
            3 * inner + heads + np.r_[0, dim],
        )
        self.decay = w.linear("f_b_proj", inner, dim)
        self.gate = None if full_gate else w.linear("g_b_proj", inner, dim)
        self.norm = RMSNorm(w / "o_norm", dim, c.rms_norm_eps)
        self.output = w.linear("o_proj", width, inner)

        taps = options.short_conv_kernel_size
        convolutions = filters(w, taps, q_conv1d=inner, k_conv1d=inner, v_conv1d=inner)
        bias = w.array("dt_bias", inner).reshape(heads, dim)
        rates = exp(w.array("A_log", *a_log_shape).ravel()[:heads])
        rule = DeltaRule(heads, dim, dim, convolutions, bias, rates, options.gate_lower_bound)
        self.recurrence = Recurrence(w, rule)

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        inputs, decay, gate = np.split(self.inward(x), self.cuts, axis=1)
        mixed = self.recurrence(np.hstack([inputs, self.decay(decay)]), batch)
        gate = sigmoid(self.gate(gate) if self.gate else gate)
        return self.output(self.norm(mixed).reshape(gate.shape) * gate)
