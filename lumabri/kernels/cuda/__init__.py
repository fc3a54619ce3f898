"""Products and experts on an NVIDIA GPU, with the processor's bits. Only `open_card` needs CuPy."""

from lumabri.kernels.cuda.card import Card, DeviceError, open_card
from lumabri.kernels.cuda.dense import DensePlan, DenseRunner, PendingProduct, VramPiece
from lumabri.kernels.cuda.exam import examine_dense, examine_experts
from lumabri.kernels.cuda.experts import ExpertRunner
from lumabri.kernels.cuda.program import check_format
from lumabri.kernels.cuda.vram import Vram
from lumabri.kernels.cuda.workspace import Workspace

__all__ = [
    "Card", "DensePlan", "DenseRunner", "DeviceError", "ExpertRunner", "PendingProduct", "Vram",
    "VramPiece", "Workspace", "check_format", "examine_dense", "examine_experts", "open_card",
]  # fmt: skip
