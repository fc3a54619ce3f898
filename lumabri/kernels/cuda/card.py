"""The first CUDA device, through the few calls of CuPy that need no toolkit."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lumabri.errors import LumabriError
from lumabri.kernels.cuda.program import THREADS, Program
from lumabri.kernels.tiles import Bytes

_RESERVED_BYTES = 200_000_000  # never given to weights, for the owner's display
_WORKSPACE_BYTES = 300_000_000  # for the kernels' code and the rows of calls
_ROUNDING = 128  # the driver may waste one part in this many of a slab of weights
_FIRST_WITH_DP4A = 61

_OUT_OF_MEMORY = "close other programs that use the GPU, lower LUMABRI_VRAM_GB, or use --device cpu"
_NO_DRIVER = "install NVIDIA's driver for CUDA 12 or later, or use --device cpu"
_REMEDIES = {  # by the status, which the runtime and the driver number alike
    2: _OUT_OF_MEMORY,
    34: _NO_DRIVER,
    35: _NO_DRIVER,
    100: "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu",
}
_REMEDY = "check nvidia-smi, reinstall lumabri[cuda], or use --device cpu"


class DeviceError(LumabriError):
    """The GPU is missing, full or faulty."""


class Card:
    """`cuda` is the module `cupy.cuda`. Addresses are plain numbers.

    Copies and launches are queued on one stream, and have happened once `wait` returns.
    """

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._runtime = cuda, cuda.runtime
        with self._trying("open the GPU"):
            self.properties = self._runtime.getDeviceProperties(0)
            self.stream = cuda.Stream(non_blocking=True)
        self.name = self.properties["name"].decode()
        self.architecture = 10 * self.properties["major"] + self.properties["minor"]
        if self.architecture < _FIRST_WITH_DP4A:
            raise DeviceError(
                f"the {self.name} is too old; use a card of compute capability 6.1 or later, "
                "or --device cpu"
            )
        self.shares_ram = bool(self.properties["integrated"])
        # What weights may be planned for, read before this process has put anything there.
        room_bytes = max(0, self.spare_bytes() - _WORKSPACE_BYTES)
        self.room_bytes = room_bytes - room_bytes // _ROUNDING

    def spare_bytes(self) -> int:
        """What weights may still take."""
        with self._trying("read the GPU's free memory"):
            free_bytes: int = self._runtime.memGetInfo()[0]
        return max(0, free_bytes - _RESERVED_BYTES)

    def kernels(self, program: Program, *names: str) -> list[Any]:
        with self._trying(f"compile the kernels for the {self.name}"):
            module = self._cuda.Module()
            module.load(program.compile(self._cuda.nvrtc, self.architecture))
            return [module.get_function(name) for name in names]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: int) -> None:
        """Every parameter of a kernel is 64 bits wide."""
        with self._trying("launch a kernel"):
            kernel(grid, (THREADS,), tuple(map(np.uint64, arguments)), stream=self.stream)

    def allocate(self, size_bytes: int) -> int:
        with self._trying(f"allocate {size_bytes / 1e6:.1f} MB on the GPU"):
            return int(self._runtime.malloc(size_bytes))

    def free(self, address: int) -> None:
        with self._trying("free the GPU's memory"):
            self._runtime.free(address)

    def pin(self, size_bytes: int) -> Bytes:
        """Host memory that the card uses while the processor does other work.

        A kernel can write to it at the same address, as in any 64-bit process.
        """
        with self._trying(f"pin {size_bytes / 1e6:.1f} MB of RAM"):
            address = self._runtime.hostAlloc(size_bytes, self._runtime.hostAllocDefault)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))

    def unpin(self, pinned: Bytes) -> None:
        with self._trying("free pinned RAM"):
            self._runtime.freeHost(pinned.ctypes.data)

    def upload(self, source: Bytes, address: int) -> None:
        self._copy(address, source.ctypes.data, source.nbytes, self._runtime.memcpyHostToDevice)

    def download(self, address: int, into: Bytes) -> None:
        self._copy(into.ctypes.data, address, into.nbytes, self._runtime.memcpyDeviceToHost)

    def wait(self) -> None:
        with self._trying("finish the GPU's work"):
            self.stream.synchronize()

    def _copy(self, target: int, source: int, size_bytes: int, direction: int) -> None:
        with self._trying("copy to or from the GPU"):
            self._runtime.memcpyAsync(target, source, size_bytes, direction, self.stream.ptr)

    @contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            self._runtime.setDevice(0)  # the choice is each thread's own
            yield
        except RuntimeError as error:  # the base of all of CuPy's, and of a missing library's
            remedy = _REMEDIES.get(getattr(error, "status", 0), _REMEDY)
            raise DeviceError(f"cannot {action} ({error}); {remedy}") from None


@functools.cache
def open_card() -> Card:
    """One for the process. `CUDA_VISIBLE_DEVICES` says which."""
    try:
        from cupy import cuda
    except ImportError as error:
        reason = str(error).strip("=\n ").splitlines()[-1].strip()
        raise DeviceError(
            f"cannot import CuPy ({reason}); pip install 'lumabri[cuda]', or use --device cpu"
        ) from None
    return Card(cuda)
