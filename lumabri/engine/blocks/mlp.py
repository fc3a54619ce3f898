"""Dense feed-forward parts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lumabri.engine.run.batch import Batch
from lumabri.engine.weights import Weights
from lumabri.kernels import Activation, Floats

Projection = Callable[[Floats], Floats]

# Two customs for naming the gate, up and down matrices.
PROJ_NAMES = "gate_proj", "up_proj", "down_proj"
W_NAMES = "w1", "w3", "w2"


@dataclass(frozen=True)
class MLP:
    gate_up: Projection
    down: Projection
    activation: Activation

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        return self.down(self.activation(self.gate_up(x)))


def usual_mlp(
    w: Weights, width: int, inner: int, activation: Activation, names: tuple[str, ...] = PROJ_NAMES
) -> MLP:
    gate, up, down = names
    gate_up = w.stacked("gate_up", width, **{gate: inner, up: inner})
    return MLP(gate_up, w.linear(down, width, inner), activation)


def with_bias(projection: Projection, w: Weights, **rows: int) -> Projection:
    """Add the biases of the linear layers that `projection` stacks."""
    bias = np.concatenate([w.array(f"{name}.bias", count) for name, count in rows.items()])
    return lambda x: projection(x) + bias
