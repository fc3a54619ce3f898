"""Routed experts on an NVIDIA GPU, with the processor's bits. Only `open_card` imports CuPy."""

from lumabri.kernels.cuda.card import Card, DeviceError, open_card
from lumabri.kernels.cuda.exam import examine
from lumabri.kernels.cuda.runner import Runner, check_format
from lumabri.kernels.cuda.vram import Vram

__all__ = ["Card", "DeviceError", "Runner", "Vram", "check_format", "examine", "open_card"]
