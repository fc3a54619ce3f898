"""How long a model's context is when nobody says: its own, as far as memory allows."""

from bisect import bisect_left
from dataclasses import replace

from lumabri.engine.footprint import Footprint
from lumabri.engine.pack import Pack
from lumabri.engine.state_size import StateSize
from lumabri.machine import spare_ram_bytes
from lumabri.settings import Settings

LEAST_CONTEXT = 8192
"""A default is not cut below this, since memory is taken only as a conversation fills it."""


def default_context(pack: Pack, settings: Settings, *, on_swarm: bool) -> int:
    """Conversations may take half of the spare RAM. The other half is for weights."""
    if pack.max_context <= LEAST_CONTEXT:
        return pack.max_context
    half_bytes = spare_ram_bytes(replace(settings, ram_gb=None)) // 2
    fitting = fitting_context(StateSize(pack), pack.max_context, half_bytes, on_swarm=on_swarm)
    return max(LEAST_CONTEXT, fitting)


def fitting_context(size: StateSize, most: int, budget_bytes: int, *, on_swarm: bool) -> int:
    """The longest context, up to `most`, whose `context_bytes` are within the budget."""

    def is_too_long(context: int) -> bool:
        return context_bytes(size, context, on_swarm=on_swarm) > budget_bytes

    return bisect_left(range(1, most + 1), True, key=is_too_long)


def context_bytes(size: StateSize, context: int, *, on_swarm: bool) -> int:
    """What a conversation that fills the context takes, beside a full cache of earlier ones."""
    return Footprint(size, context, on_swarm=on_swarm).alone_bytes(context)
