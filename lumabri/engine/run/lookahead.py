"""Guessing a layer's experts one layer early, so that the disk works while attention runs.

A layer changes a row only a little. So the next router, given this layer's rows, picks mostly the
experts that it will pick. A guess decides what is read, and never what is computed.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.decoder import DecoderLayer
from lumabri.engine.blocks.moe import MoE
from lumabri.engine.dense import Dense
from lumabri.engine.family import Layer
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.seams import Experts
from lumabri.errors import BadInput

_MOST_ROWS = 4  # These name more experts than the disk has time for.


def look_ahead(layers: Iterable[Layer], experts: Experts) -> None:
    """Lend the routers of plain layers to experts that are on this processor."""
    for layer in layers:
        if type(experts) is LocalExperts and type(layer) is DecoderLayer and type(layer.mlp) is MoE:
            experts.guess_with(layer.mlp.layer, partial(_likeliest_first, layer.mlp))


def _likeliest_first(moe: MoE, rows: NDArray[np.uint8]) -> list[int]:
    router = moe.router.kernel if isinstance(moe.router, Dense) else moe.router
    try:
        chosen, _ = moe.routing(router(moe.shape.decode(rows[:_MOST_ROWS])))
    except BadInput:  # These rows overflow a router that they were never meant for.
        return []
    return list(chosen.T.ravel().tolist())
