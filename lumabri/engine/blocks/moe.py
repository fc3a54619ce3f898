"""The mixture of experts, as the chatter sees it: route here, compute anywhere."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.decoder import Branch
from lumabri.engine.blocks.mlp import PROJ_NAMES, Projection
from lumabri.engine.family import Expert, Family
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import ExpertCall, Sums
from lumabri.engine.weights import Tensor, Weights
from lumabri.kernels import ExpertShape, Floats, Routing, from_fixed


class MoE:
    """`w` holds the router. That stays exact, since a flipped choice costs more than it saves.

    `shared` experts run here, while the routed ones may be running elsewhere. A family that gets
    its logits in some other way gives a `router` of its own.
    """

    def __init__(
        self,
        w: Weights,
        c: Family,
        layer: int,
        routing: Routing,
        shared: Branch | None = None,
        extra_logits: int = 0,
        router: Projection | None = None,
    ) -> None:
        mixture = c.mixture()
        rows = w.tensor("weight", mixture.experts + extra_logits, c.hidden_size)
        self.router: Projection = router or w.matrix("router", rows, exact=True)
        self.routing, self.shared = routing, shared
        self.layer, self.shape = layer, replace(mixture.shape, format=w.format)

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        finish = self.start(x, *self.routing(self.router(x)), batch)
        if self.shared:
            return self.shared(x, batch) + from_fixed(finish())
        return from_fixed(finish())

    def start(
        self, x: Floats, experts: NDArray[np.int32], gates: Floats, batch: Batch
    ) -> Callable[[], Sums]:
        return batch.experts.start(ExpertCall(self.layer, self.shape.encode(x), experts, gates))


def separate_expert(prefix: str, shape: ExpertShape, names: tuple[str, ...] = PROJ_NAMES) -> Expert:
    """An expert that has three tensors of its own."""
    gate, up, down = (f"{prefix}.{name}.weight" for name in names)
    inward, outward = (shape.inner, shape.width), (shape.width, shape.inner)
    return Expert(Tensor(gate, inward), Tensor(up, inward), Tensor(down, outward))


def fused_expert(gate_up: str, down: str, count: int, shape: ExpertShape, number: int) -> Expert:
    """An expert within two tensors that hold its whole layer, with gates before ups."""
    both = Tensor(gate_up, (count, 2 * shape.inner, shape.width))[number]
    outward = Tensor(down, (count, shape.width, shape.inner))[number]
    return Expert(both[: shape.inner], both[shape.inner :], outward)
