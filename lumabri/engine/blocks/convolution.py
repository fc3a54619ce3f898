"""Short causal convolutions, each channel by itself."""

import numpy as np

from lumabri.engine.blocks.history import trails
from lumabri.engine.run.batch import Batch, join
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, convolve


def filters(w: Weights, taps: int, **channels: int) -> Floats:
    """Depthwise convolutions side by side, as [taps, channels]."""
    parts = [w.array(f"{name}.weight", count, 1, taps)[:, 0] for name, count in channels.items()]
    return np.ascontiguousarray(np.concatenate(parts).T)


class ResidualConvolution:
    """Adds to each row a filter over it and the last few."""

    def __init__(self, w: Weights, filters: Floats) -> None:
        self.filters, self.trails = filters, trails(w, len(filters) - 1, filters[0].nbytes)

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        recent = (trail.extend(x[rows], first) for trail, first, rows in self.trails(batch))
        filtered: Floats = join([convolve(rows, self.filters) for rows in recent])
        return x + filtered
