"""Which `--quant` suits a machine that runs a model alone."""

from collections.abc import Sequence
from dataclasses import replace

from lumabri.engine.pack import Pack
from lumabri.sizing.hardware import CHATTER
from lumabri.sizing.simulation import alone_tok_s


def weight_bytes(pack: Pack) -> int:
    return sum(pack.store.sizes.values())


def suited_quant(choices: Sequence[Pack], ram_bytes: int) -> str:
    """`q8` loses next to nothing, so it suits wherever it fits. Elsewhere the quickest does."""
    if any(pack.quant == "q8" and weight_bytes(pack) <= ram_bytes for pack in choices):
        return "q8"
    machine = replace(CHATTER, ram_bytes=ram_bytes)
    return max(choices, key=lambda pack: alone_tok_s(pack, machine)).quant
