"""The short causal convolution, and the gated delta rule."""

import math

import numpy as np

from lumabri.kernels.library import Floats, ffi, floats, native, require

_COLUMNS = 64  # in a block of the state
_LARGEST_HEAD = 4096  # a head's vectors are on the stack


def convolve(x: Floats, filters: Floats) -> Floats:
    """Each channel by its own filter, of [taps, width]. The result has `taps - 1` fewer rows."""
    taps, width = filters.shape
    require(x.shape[1:] == (width,) and len(x) >= taps)
    out = np.empty((len(x) - taps + 1, width), np.float32)
    native.lib.lk_convolve(floats(x), len(out), width, floats(filters), taps, floats(out))
    return out


class DeltaRule:
    """The recurrence of c/recurrent.c, with the convolution, norms and gates that feed it.

    `decay_bias` is [heads, 1] or [heads, key_dim]. With `z` a decay's logit plus its bias, the
    decay's logarithm is `-rate * softplus(z)`, or `lower_bound * sigmoid(rate * z)` if bounded.
    """

    def __init__(
        self,
        key_heads: int,
        key_dim: int,
        value_dim: int,
        filters: Floats,
        decay_bias: Floats,
        rates: Floats,
        lower_bound: float | None = None,
    ) -> None:
        (heads, decays), (taps, channels) = decay_bias.shape, filters.shape
        require(min(key_heads, heads, key_dim, value_dim, taps) > 0 and heads % key_heads == 0)
        require(max(key_dim, value_dim) <= _LARGEST_HEAD and decays in (1, key_dim))
        require(channels == 2 * key_heads * key_dim + heads * value_dim and rates.shape == (heads,))
        self.taps, self.width = taps, channels + heads * (1 + decays)
        self._out_shape = heads, value_dim
        self._state_shape = heads, -(-value_dim // _COLUMNS), key_dim, _COLUMNS
        self.state_bytes = 4 * math.prod(self._state_shape)
        self._fields = (
            key_heads, heads, key_dim, value_dim, taps, floats(filters), decays,
            floats(decay_bias), floats(rates), lower_bound or 0,
        )  # fmt: skip
        self._struct = ffi.new("lk_delta *", self._fields)

    def new_state(self) -> Floats:
        return np.zeros(self._state_shape, np.float32)

    def __call__(self, state: Floats, x: Floats) -> Floats:
        """Advance `state` in place, and return [rows, heads, value_dim].

        A row of `x` is queries, keys, values, each head's strength, and the decays' logits. The
        first `taps - 1` rows are there for the convolution only.
        """
        require(state.shape == self._state_shape and state.dtype == np.float32)
        require(state.flags.carray and x.shape[1:] == (self.width,))
        out = np.empty((len(x) - self.taps + 1, *self._out_shape), np.float32)
        native.lib.lk_delta_rule(self._struct, floats(state), floats(x), len(out), floats(out))
        return out
