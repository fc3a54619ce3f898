"""How VRAM is divided: first dense matrices, since every token reads them, and then experts."""

from collections import Counter
from typing import NamedTuple

from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import ENDS_FILE, dense_file
from lumabri.errors import BadInput
from lumabri.kernels import MatrixShape
from lumabri.kernels.cuda import open_card
from lumabri.settings import Settings

LEAST_WEIGHTS = 1 << 21
"""A smaller matrix is under about 2 MB, which a desktop reads in the 50 µs that a call may take."""


class VramBudget(NamedTuple):
    dense_bytes: int
    expert_bytes: int


def divide_vram(pack: Pack, settings: Settings, most_dense_bytes: int | None = None) -> VramBudget:
    """`most_dense_bytes` is for a machine that holds only some of the dense weights."""
    if not (vram_bytes := spare_vram_bytes(settings)):
        return VramBudget(0, 0)
    dense_bytes = min(vram_bytes, wanted_vram_bytes(pack))
    if most_dense_bytes is not None:
        dense_bytes = min(dense_bytes, most_dense_bytes)
    return VramBudget(dense_bytes, vram_bytes - dense_bytes)


def spare_vram_bytes(settings: Settings) -> int:
    """The VRAM for weights, which is none on the processor. Raises if the device is unusable."""
    if settings.device == "cpu":
        return 0
    if settings.device != "cuda":
        raise BadInput(f"there is no device {settings.device!r}; use cpu or cuda")
    card = open_card()
    if settings.vram_gb is not None:
        return min(card.room_bytes, int(settings.vram_gb * 1e9))
    if card.shares_ram:  # which would be counted twice
        raise BadInput(
            f"the {card.name}'s memory is this machine's RAM; "
            "divide it with LUMABRI_VRAM_GB and LUMABRI_RAM_GB"
        )
    return card.room_bytes


def suits_a_gpu(shape: MatrixShape) -> bool:
    """In f32, an output is one chain over every column, which leaves a GPU nothing to share out."""
    return not shape.is_f32 and shape.groups * shape.rows * shape.cols >= LEAST_WEIGHTS


def wanted_vram_bytes(pack: Pack) -> int:
    """Enough for the matrices that suit a GPU. It reads nothing, so it cannot know their formats.

    A matrix takes no more than in the format that its family asks for, nor more than its file has.
    """
    wanted: Counter[str] = Counter()
    available = dict(pack.store.sizes)
    for layer, shape, _, size_bytes in pack.matrices.values():
        file = dense_file(layer) if layer < pack.layer_count else ENDS_FILE
        if suits_a_gpu(shape):
            wanted[file] += size_bytes
        elif shape.is_f32:
            available[file] -= size_bytes
    return sum(max(min(size_bytes, available[file]), 0) for file, size_bytes in wanted.items())
