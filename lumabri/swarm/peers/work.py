"""The size of a call, from which its time is predicted."""

from typing import NamedTuple

from lumabri.engine.pack.layout import ExpertLayout
from lumabri.engine.pack.matrices import Cut


class Work(NamedTuple):
    read_bytes: float  # of the weights that it reads
    rows: float  # that meet each of those, on average
    wire_bytes: float = 0  # of its request and its reply


def expert_work(layout: ExpertLayout, layer: int, rows: int, experts: int, slots: int) -> Work:
    """A slot is one of the experts on one of the rows."""
    shape = layout.shape_of(layer)
    wire_bytes = rows * (shape.row_bytes + 4 * shape.width)
    return Work(experts * shape.size_bytes, slots / max(experts, 1), wire_bytes)


def product_work(cut: Cut, rows: int) -> Work:
    return Work(cut.size_bytes, rows, rows * (cut.groups * cut.row_bytes + 4 * cut.outputs))
