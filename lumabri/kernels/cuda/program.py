"""Compiling the kernels for one model's experts, with NVRTC."""

from pathlib import Path
from typing import Any

import numpy as np

from lumabri.kernels.experts import ActivationKind, ExpertShape
from lumabri.kernels.formats import FORMATS, Format
from lumabri.kernels.library import ffi, native

THREADS = 256  # in a thread block
BATCH = 4  # the most routes that share one pass over an expert's weights
OUTPUTS = THREADS // BATCH  # that a thread block makes for each route

CONTRACT = ("--fmad=false", "--ftz=false", "--prec-div=true")
"""No contraction, no flushing, and IEEE division."""

_FOLDER = Path(__file__).parent
_HEADERS = ("device.h", "product.h", "../c/expert_math.h", "../c/scalar.h")


def compile_experts(nvrtc: Any, shape: ExpertShape, architecture: int) -> bytes:
    """The machine code. CuPy's `RawModule` would not do: it always adds `-ftz=true`."""
    headers = [_FOLDER / name for name in _HEADERS]
    program = nvrtc.createProgram(
        (_FOLDER / "experts.cu").read_text("utf-8"),
        "experts.cu",
        [header.read_bytes() for header in headers],
        [header.name.encode() for header in headers],
    )
    definitions = [f"-D{name}={value}" for name, value in _definitions(shape).items()]
    try:
        target = f"--gpu-architecture=sm_{architecture}"
        nvrtc.compileProgram(program, [target, "--std=c++17", *CONTRACT, *definitions])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program).strip()}") from None
    finally:
        nvrtc.destroyProgram(program)


def _definitions(shape: ExpertShape) -> dict[str, object]:
    activation = shape.activation
    limits = np.array([activation.gate_limit, activation.up_limit], np.float32).view(np.uint32)
    levels = np.frombuffer(ffi.buffer(native.lib.lk_levels(shape.format.number), 16), np.int8)
    magnitudes = np.abs(levels).view("<u8")
    return {
        **{f"LK_{format.name}": format.number for format in FORMATS.values()},
        **{f"LK_{kind.name}": kind.value for kind in ActivationKind},
        "THREADS": THREADS,
        "BATCH": BATCH,
        "WIDTH": shape.width,
        "INNER": shape.inner,
        "FORMAT": shape.format.number,
        "BIASED": int(shape.biased),
        "ACTIVATION": activation.kind.value,
        "GATE_LIMIT_BITS": f"{limits[0]}u",
        "UP_LIMIT_BITS": f"{limits[1]}u",
        "FIRST_MAGNITUDES": f"{magnitudes[0]}ull",
        "LAST_MAGNITUDES": f"{magnitudes[1]}ull",
        "FIRST_SIGN": 1 if shape.format == Format.Q8 else np.sign(levels[:8].sum()),
    }
