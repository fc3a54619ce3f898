"""The part of `cupy.cuda` that Lumabri calls, with g++ for NVRTC and grid.h for the card.

It is as strict as a card: nothing queued happens before a synchronisation, fresh memory is not
zero, and each allocation ends at a page that faults.
"""

import ctypes
import functools
import mmap
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_FLAGS = (
    *("-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"),
    *("-Wall", "-Werror", "-Wno-unknown-pragmas", "-ffp-contract=off"),
    *("-fsanitize=alignment,bounds,shift", "-fsanitize-undefined-trap-on-error"),
    *("-include", Path(__file__).with_name("grid.h")),
)
_PAGE_BYTES = 2 << 20  # in which a card's memory is given out
_libc = ctypes.CDLL(None)
_one_grid = threading.Lock()  # a compiled grid keeps its threads in static memory


class CudaError(RuntimeError):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Nvrtc:
    """`edit` changes each file's text, to make a faulty build."""

    NVRTCError = CudaError

    def __init__(self, edit):
        self._edit = edit

    def createProgram(self, source, name, headers, names):
        files = {n.decode(): text.decode() for n, text in zip(names, headers, strict=True)}
        files |= {"device.h": "", name: source}  # grid.h takes the place of device.h
        return SimpleNamespace(name=name, files=[(n, self._edit(t)) for n, t in files.items()])

    def compileProgram(self, program, options):
        passed = tuple(option for option in options if option.startswith("--std="))
        program.code, program.log = _compile(program.name, tuple(program.files), passed)
        if not program.code:
            raise CudaError(6, "NVRTC_ERROR_COMPILATION (6)")

    def getCUBIN(self, program):
        return program.code

    def getProgramLog(self, program):
        return program.log

    def destroyProgram(self, program):
        pass


@functools.cache
def _compile(name, files, options):
    with tempfile.TemporaryDirectory() as folder:
        for file, text in files:
            Path(folder, file).write_text(text)
        command = ["g++", *_FLAGS, *options, "-x", "c++", name, "-o", "code"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return b"" if done.returncode else Path(folder, "code").read_bytes(), done.stderr


@functools.cache
def _library(code):
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name)


class Runtime:
    """`log` names each copy and launch. `fault`, once set, is raised by every call."""

    hostAllocDefault, memcpyHostToDevice, memcpyDeviceToHost = 0, 1, 2  # noqa: N815

    def __init__(self, total_bytes):
        self.total_bytes, self.fault = total_bytes, None
        self.device, self.pinned = {}, {}  # arrays, by address
        self.queue, self.log = [], []
        self._stream = threading.Lock()
        self.properties = dict(name=b"emulated card", major=9, minor=0, integrated=0)
        self.properties |= dict(memoryClockRate=1, memoryBusWidth=8)

    def setDevice(self, device):
        if self.fault:
            raise self.fault

    def getDeviceProperties(self, device):
        return self.properties

    def memGetInfo(self):
        pages = sum(-(-len(block) // _PAGE_BYTES) for block in self.device.copy().values())
        return self.total_bytes - pages * _PAGE_BYTES, self.total_bytes

    def malloc(self, size):
        if size > self.memGetInfo()[0]:
            raise CudaError(2, "cudaErrorMemoryAllocation: out of memory")
        return _allocate(self.device, size)

    def hostAlloc(self, size, flags):
        return _allocate(self.pinned, size)

    def free(self, address):
        self.synchronize()
        del self.device[address]

    def freeHost(self, address):
        self.synchronize()
        del self.pinned[address]

    def memcpyAsync(self, target, source, size, kind, stream):
        inward = kind == self.memcpyHostToDevice
        address = target if inward else source
        blocks = self.device.copy().items()  # Another thread may be allocating.
        assert any(0 <= address - at <= len(block) - size for at, block in blocks)
        self.enqueue("in" if inward else "out", lambda: ctypes.memmove(target, source, size))

    def enqueue(self, name, work):
        self.log.append(name)
        self.queue.append(work)

    def synchronize(self):
        with self._stream:  # Work that another thread has begun must end first.
            while self.queue:
                self.queue.pop(0)()


def _allocate(blocks, size):
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
    assert not _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + usable), mmap.PAGESIZE, 0)
    block = pages[(usable - size) // 16 * 16 :][:size]
    block[:] = 0xFF
    blocks[block.ctypes.data] = block
    return block.ctypes.data


class Module:
    def __init__(self, runtime):
        self._runtime = runtime

    def load(self, code):
        self._library = _library(code)

    def get_function(self, name):
        def launch(grid, block, arguments, stream):
            grid = (*grid, 1)[:3]
            assert 0 < grid[0] < 2**31
            assert all(0 < size < 2**16 for size in grid[1:])
            assert all(type(argument) is np.uint64 for argument in arguments)
            words = (ctypes.c_uint64 * 6)(*arguments)
            self._runtime.enqueue(name, lambda: self._run(name, grid, block, words))

        return launch

    def _run(self, name, grid, block, words):
        if log := os.environ.get("EMULATED_LAUNCHES"):  # a file, for a test in another process
            with Path(log).open("a") as file:
                print(name, file=file)
        with _one_grid:
            diverged = self._library.launch(self._library[name], *grid, *block, words)
        assert not diverged, "the threads of a block parted at a barrier"


class Cuda:
    def __init__(self, total_bytes=2_000_000_000, edit=str):
        self.runtime, self.nvrtc = Runtime(total_bytes), Nvrtc(edit)

    def Module(self):
        return Module(self.runtime)

    def Event(self):
        times = []

        def record(stream):
            self.runtime.enqueue("event", lambda: times.append(time.perf_counter()))

        return SimpleNamespace(record=record, times=times)

    def get_elapsed_time(self, first, last):
        return 1e3 * (last.times[-1] - first.times[-1])

    def Stream(self, non_blocking):
        return SimpleNamespace(ptr=1, synchronize=self.runtime.synchronize)
