"""The arithmetic, in C, under the numeric contract of docs/numerics.md."""

from lumabri.kernels.answers import NUMERICS_VERSION
from lumabri.kernels.attention import KVCache
from lumabri.kernels.elementary import cos, exp, log, power, sigmoid, sin, softplus, tanh
from lumabri.kernels.experts import Activation, ActivationKind, ExpertShape, ExpertTable, from_fixed
from lumabri.kernels.formats import Format
from lumabri.kernels.groups import MatrixGroup
from lumabri.kernels.latents import Chosen, Latents, as_entries
from lumabri.kernels.library import Build, Floats, configure, describe, runnable_isas
from lumabri.kernels.matrix import Matrix
from lumabri.kernels.pages import CacheSize
from lumabri.kernels.products import EVERY_SLICE, SLICES, MatrixShape, Multiplier
from lumabri.kernels.recurrent import DeltaRule, convolve
from lumabri.kernels.routing import Routing, Scoring, top_k
from lumabri.kernels.rowwise import add_scaled, log_softmax, rms_norm, rotate, row_sum, softmax
from lumabri.kernels.streams import blend, sinkhorn

__all__ = [
    "EVERY_SLICE", "NUMERICS_VERSION", "SLICES", "Activation", "ActivationKind", "Build",
    "CacheSize", "Chosen", "DeltaRule", "ExpertShape", "ExpertTable", "Floats", "Format", "KVCache",
    "Latents", "Matrix", "MatrixGroup", "MatrixShape", "Multiplier", "Routing", "Scoring",
    "add_scaled", "as_entries", "blend", "configure", "convolve", "cos", "describe", "exp",
    "from_fixed", "log", "log_softmax", "power", "rms_norm", "rotate", "row_sum", "runnable_isas",
    "sigmoid", "sin", "sinkhorn", "softmax", "softplus", "tanh", "top_k",
]  # fmt: skip
