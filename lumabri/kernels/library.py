"""Choosing, checking and calling the build of the kernels that suits this processor."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.errors import BadInput, LumabriError
from lumabri.kernels._ffi import ffi as _ffi
from lumabri.kernels.answers import KNOWN_ANSWERS
from lumabri.machine import usable_cores

log = logging.getLogger(__name__)

ffi: Any = _ffi
Floats = NDArray[np.float32]

_FOLDER = Path(__file__).parent
_FLOATS = ffi.typeof("float[]")
_FAILURES = {
    1: (LumabriError, "out of memory; close other programs, or shorten the context"),
    2: (BadInput, "a weight is infinite, not a number, or too large; check the checkpoint"),
    3: (BadInput, "a row has a non-finite value or the code -128; send finite activations"),
    4: (BadInput, "an expert id is out of range; use the ids of this model's experts, or -1"),
    5: (BadInput, "a gate is non-finite; send finite gates"),
    6: (BadInput, "an expert's output overflowed or is not finite; check the rows and gates"),
    7: (BadInput, "a product overflowed or is not finite; check the rows"),
}


@dataclass(frozen=True)
class Build:
    isa: str
    compiler: str
    threads: int
    answers: Mapping[str, int]  # by kernel: the known-answer test, as this process ran it


class _Native:
    """The chosen library, as `lib`. The first use chooses, unless `configure` came before."""

    lib: Any
    build: Build

    def __getattr__(self, name: str) -> Any:
        if name not in ("lib", "build"):
            raise AttributeError(name)
        configure()
        return vars(self)[name]


native = _Native()


def configure(isa: str | None = None, threads: int | None = None) -> None:
    """Choose for the whole process. By default: the fastest build that passes, on every core."""
    runnable = runnable_isas()
    if isa is not None and isa not in runnable:
        raise BadInput(
            f"this processor cannot run {isa!r} kernels; "
            f"set LUMABRI_ISA to one of: {', '.join(runnable)}"
        )
    for candidate in [isa] if isa else runnable:
        lib = _open(candidate)
        answers = known_answers(lib)
        if wrong := [name for name, right in KNOWN_ANSWERS.items() if answers.get(name) != right]:
            log.warning("not using the %s kernels: wrong results from %s", candidate, wrong)
            continue
        threads = threads or usable_cores()
        lib.lk_set_threads(threads)
        native.lib = lib
        native.build = Build(candidate, _text(lib.lk_compiler()).strip(), threads, answers)
        return
    raise LumabriError(
        "the kernels failed their known-answer test; "
        "unset LUMABRI_ISA, or reinstall Lumabri with another compiler"
    )


def describe() -> Build:
    return native.build


def runnable_isas() -> list[str]:
    """The instruction sets that this processor has, fastest first."""
    return _text(_open("scalar").lk_runnable_isas()).split()


def known_answers(lib: Any) -> dict[str, int]:
    """Run the known-answer test, and return each kernel's hash."""
    answers = ffi.new("lk_answer[64]")
    lib.lk_known_answers(answers)
    return {_text(answer.kernel): answer.hash for answer in answers if answer.kernel}


def _open(isa: str) -> Any:
    try:
        return ffi.dlopen(str(_FOLDER / f"libkernels-{isa}.so"))
    except OSError as error:
        raise LumabriError(f"cannot load the kernels ({error}); reinstall Lumabri") from None


def _text(pointer: Any) -> str:
    return str(ffi.string(pointer), "ascii")


def floats(array: Floats | None) -> Any:
    """A pointer that keeps `array` alive. One that is not dense float32 is copied first."""
    if array is None:
        return ffi.NULL
    return ffi.from_buffer(_FLOATS, np.ascontiguousarray(array, np.float32))


def pointer(array: NDArray[Any], kind: str = "uint8_t[]") -> Any:
    return ffi.from_buffer(kind, array)


def check(status: int) -> None:
    """Raise the error for an `lk_status`."""
    if status:
        kind, message = _FAILURES[status]
        raise kind(message)


def require(condition: object) -> None:
    """Guard a call into C, which trusts sizes. Unlike `assert`, this cannot be switched off."""
    if not condition:
        raise ValueError("a kernel was given arrays of the wrong shape or type")
