"""How much RAM the experts get, where this machine runs a model for its own user."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from lumabri.engine.pack import Pack, is_expert_file, is_head_file
from lumabri.engine.run.vram_budget import divide_vram
from lumabri.engine.state_size import StateSize
from lumabri.kernels.pages import page_bytes_in_use
from lumabri.limits import MAX_ROWS_PER_CALL
from lumabri.machine import available_ram_bytes, spare_ram_bytes
from lumabri.settings import Settings
from lumabri.store.mirror import Mirror

RamBudget = int | Callable[[], int] | None
"""Bytes, or a function that says how many there are now. With None, all experts stay mapped."""

WORK_SHARE, _MOST_WORK_BYTES = 1 / 8, 2_000_000_000  # for passes, and state that is not in pages


class ExpertRam(NamedTuple):
    budget: RamBudget
    pass_rows: int = 0  # If experts come from disk, a pass has RAM for this many rows.


def divide_ram(pack: Pack, settings: Settings) -> ExpertRam:
    """A model that fits is mapped, which is quickest, and which the system can always take back.

    For a larger one, the experts get the spare RAM that dense weights and conversations leave.
    What is in VRAM needs none.
    """
    sizes, layout, asked_bytes = pack.store.sizes, pack.experts, settings.ram_bytes
    dense_bytes = sum(sizes[f] for f in sizes if not is_expert_file(f) and not is_head_file(f))
    vram = divide_vram(pack, settings)
    dense_bytes -= vram.dense_bytes
    expert_bytes = sum(map(layout.file_bytes, layout.layers)) - vram.expert_bytes
    most_bytes = available_ram_bytes() - dense_bytes
    if asked_bytes is not None and asked_bytes <= most_bytes:
        most_bytes = asked_bytes
    else:
        asked_bytes = None
    if expert_bytes <= most_bytes:
        return ExpertRam(None)

    if isinstance(pack.store, Mirror) and settings.draft_mode == "auto":
        dense_bytes += sum(file.size for file in pack.head_extents())
    room_bytes = max(spare_ram_bytes(replace(settings, ram_gb=None)) - dense_bytes, 0)
    work_bytes = min(int(WORK_SHARE * room_bytes), _MOST_WORK_BYTES)
    pass_rows = min(work_bytes // StateSize(pack).work_row_bytes(), MAX_ROWS_PER_CALL)
    least_bytes = layout.top_k * layout.shape.size_bytes

    def left_bytes() -> int:
        return max(room_bytes - work_bytes - page_bytes_in_use(), least_bytes)

    return ExpertRam(left_bytes if asked_bytes is None else asked_bytes, pass_rows)
