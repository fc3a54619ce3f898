"""Compiling the kernels for one model's shapes and formats, with NVRTC."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lumabri.errors import BadInput
from lumabri.kernels.experts import ActivationKind, ExpertShape
from lumabri.kernels.formats import Factors, Format

THREADS = 256  # in a thread block
BATCH = 4  # the most rows that share one pass over some weights

CONTRACT = ("--fmad=false", "--ftz=false", "--prec-div=true")
"""No contraction, no flushing, and IEEE division."""

_FOLDER = Path(__file__).parent
_HEADERS = ("device.h", "formats.h", "product.h", "../c/expert_math.h", "../c/scalar.h")


class Program(NamedTuple):
    """A source file in this folder, and the values of the capitals that it leaves open."""

    file: str
    formats: Mapping[str, Format]
    constants: Mapping[str, object]

    def compile(self, nvrtc: Any, architecture: int) -> bytes:
        """The machine code. CuPy's `RawModule` would not do: it always adds `-ftz=true`."""
        headers = {Path(name).name.encode(): (_FOLDER / name).read_bytes() for name in _HEADERS}
        headers[b"model.h"] = self._model_header().encode()
        source = (_FOLDER / self.file).read_text("utf-8")
        program = nvrtc.createProgram(source, self.file, [*headers.values()], [*headers])
        try:
            target = f"--gpu-architecture=sm_{architecture}"
            nvrtc.compileProgram(program, [target, "--std=c++17", *CONTRACT])
            return bytes(nvrtc.getCUBIN(program))
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program).strip()}") from None
        finally:
            nvrtc.destroyProgram(program)

    def _model_header(self) -> str:
        values = {"THREADS": THREADS, "BATCH": BATCH, **self.constants}
        values |= {kind.name: kind.value for kind in Factors}
        words = [0]  # C++ has no empty arrays
        for name, format in self.formats.items():
            check_format(format)
            values[name] = _traits(format, len(words))
            if _entry_cols(format):
                words += format.levels.reshape(-1).view("<u4").tolist()
        lines = [f"#define {name} {value}\n" for name, value in values.items()]
        codebooks = ", ".join(map(hex, words))
        return "".join(lines) + f"static __device__ const uint32_t codebooks[] = {{{codebooks}}};\n"


def check_format(format: Format) -> None:
    if format == Format.F32:
        raise BadInput("a GPU runs no f32 experts; use --quant q8 or q4, or --device cpu")


def dense_program(format: Format) -> Program:
    return Program("dense.cu", {"WEIGHTS": format}, {})


def experts_program(shape: ExpertShape) -> Program:
    activation = shape.activation
    limits = np.array([activation.gate_limit, activation.up_limit], np.float32).view(np.uint32)
    constants = {
        **{f"LK_{kind.name}": kind.value for kind in ActivationKind},
        "WIDTH": shape.width,
        "INNER": shape.inner,
        "BIASED": int(shape.biased),
        "ACTIVATION": activation.kind.value,
        "GATE_LIMIT_BITS": f"{limits[0]}u",
        "UP_LIMIT_BITS": f"{limits[1]}u",
    }
    formats = dict(zip(("GATE", "UP", "DOWN"), shape.formats, strict=True))
    return Program("experts.cu", formats, constants)


def _entry_cols(format: Format) -> int:
    """Here Q4 and MXFP4 are tables like any other."""
    return 1 if format in (Format.Q4, Format.MXFP4) else format.entry_cols


def _traits(format: Format, codebook_word: int) -> str:
    """The type for it in formats.h."""
    entry_cols = _entry_cols(format)
    if format.is_grid:
        offset = 1 << format.level_bits - 1
    else:
        offset = 0 if entry_cols else -format.levels[0, 0]
    traits = format.bits, format.factors.value, format.has_mins, entry_cols, offset, format.divisor
    numbers = (*traits, format == Format.MXFP4, codebook_word)
    return f"format<{', '.join(str(int(number)) for number in numbers)}>"
