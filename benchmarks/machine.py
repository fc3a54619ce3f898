"""This machine's ceilings, against which speeds are stated."""

import ctypes
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from lumabri import kernels
from lumabri.machine import huge_pages

_POOL_FILES = "pool", "system", "cpu"
_READ_BYTES = 256 << 20  # at each try, and the next try reads others, so no cache holds them
_WAYS_TO_READ = (2, 1024), (3, 512), (5, 512), (7, 512)  # streams, and how far ahead to prefetch


def processor() -> str:
    fields = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return f"{fields.get('model name', 'unnamed')} (family {fields.get('cpu family', 'unknown')})"


def memory_bytes_s(threads: int) -> float:
    """The best of several ways to read huge pages.

    A shared host changes it from one second to the next, so measure it right beside what it bounds.
    """
    read, parts = _library().read_memory, _memory().reshape(-1, _READ_BYTES)
    return max(
        _rate(read, part.ctypes, ctypes.c_size_t(part.size), *way, threads)
        for part, way in zip(parts, _WAYS_TO_READ, strict=True)
    )


def multiply_adds_s(bits: int, threads: int) -> float:
    """With codes of 4 or 8 bits, the kernels' instructions, and nothing else to do."""
    return max(_rate(_library().multiply_adds, _memory().ctypes, bits, threads) for _ in range(4))


def _rate(work: Callable[..., float], *arguments: object) -> float:
    started = time.perf_counter()
    return work(*arguments) / (time.perf_counter() - started)


@cache
def _memory() -> np.ndarray:
    memory = np.frombuffer(huge_pages(len(_WAYS_TO_READ) * _READ_BYTES), np.uint8)
    memory[:] = 1
    return memory


@cache
def _library() -> ctypes.CDLL:
    folder = Path(kernels.__file__).parent / "c"
    sources = Path(__file__).with_name("ceilings.c"), *(folder / f"{n}.c" for n in _POOL_FILES)
    flags = "-O3", "-march=native", "-pthread", f"-DISA_{kernels.describe().isa}", f"-I{folder}"
    with tempfile.TemporaryDirectory() as scratch:
        path = f"{scratch}/ceilings.so"
        subprocess.run(["cc", "-shared", "-fPIC", *flags, *sources, "-lm", "-o", path], check=True)
        library = ctypes.CDLL(path)
    library.read_memory.restype = library.multiply_adds.restype = ctypes.c_double
    return library
