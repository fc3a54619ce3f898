"""NVIDIA's own compiler and the real CuPy, neither of which needs a card to get this far."""

import re
from itertools import cycle

import pytest

from lumabri.kernels import Activation, ActivationKind, ExpertShape, Format
from lumabri.kernels.cuda import program
from lumabri.kernels.cuda.program import dense_program, experts_program
from tests.gpu.formats import EVERY_FORMAT, MIXTURES, formats_of
from tests.support.emulated.cuda import Runtime
from tests.support.swarm import Swarm

pytestmark = pytest.mark.system

SHAPE = ExpertShape(4096, 2048, Activation(ActivationKind.SITU, 4, 25), True, Format.MXFP4)
EXPERTS = experts_program(SHAPE)

SHARED_KIB = {61: 96, 75: 64, 80: 164, 86: 100, 89: 100, 90: 228, 100: 228, 120: 100}

# Without `.rn`, the assembler may fuse a `mul` and an `add`. The rest of these are exact.
IEEE = re.compile(
    r"(add|sub|mul|fma|div|rcp)\.rn\.f(32|64)|cvt\.(f64\.f32|rn\.f32\.s32)"
    r"|(abs|neg|mov|selp|setp\.\w+|(ld|st)\.[\w.]+)\.f(32|64)"
)


@pytest.fixture(scope="module")
def cuda():
    from cupy import cuda

    return cuda


class Compilation:
    """NVRTC, made to keep its PTX and its assembler's report."""

    def __init__(self, nvrtc, source, architecture=90):
        self._nvrtc = nvrtc
        self.code = source.compile(self, architecture)

    def __getattr__(self, name):
        return getattr(self._nvrtc, name)

    def compileProgram(self, source, options):
        self._nvrtc.compileProgram(source, [*options, "--ptxas-options=--verbose"])
        self.report, ptx = self.getProgramLog(source), self.getPTX(source).decode()
        self.instructions = re.findall(r"^\s+(?:@!?%p\d+ )?([a-z][\w.]+)", ptx, re.M)

    def inexact(self):
        floating = {name for name in self.instructions if re.search(r"\.f(16|32|64)", name)}
        return {name for name in floating if not IEEE.fullmatch(name)}


@pytest.mark.parametrize(("mixture", "kind"), list(zip(MIXTURES, cycle(ActivationKind))))
def test_nothing_is_contracted_flushed_approximated_or_spilled(cuda, mixture, kind):
    shape = ExpertShape(2880, 2880, Activation(kind, 7, 7), kind == ActivationKind.GPT_OSS)
    compiled = Compilation(cuda.nvrtc, experts_program(shape.stored_as(*formats_of(mixture))))
    expected = {"dp4a.s32.s32", "ld.global.nc.v4.u32", "prefetch.global.L2", "div.rn.f32"}
    assert expected <= set(compiled.instructions)
    assert compiled.inexact() == set()
    assert re.findall(r"(\d+) bytes stack frame", compiled.report) == ["0", "0"]
    assert "warning" not in compiled.report


@pytest.mark.parametrize("option", ["--fmad=true", "--ftz=true", "--prec-div=false"])
def test_that_check_notices_each_option(cuda, option, monkeypatch):
    others = [kept for kept in program.CONTRACT if kept.split("=")[0] != option.split("=")[0]]
    monkeypatch.setattr(program, "CONTRACT", [*others, option])
    assert Compilation(cuda.nvrtc, EXPERTS).inexact()


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_three_thread_blocks_fit_a_multiprocessor_from_pascal_to_blackwell(cuda, architecture):
    name = ["Q8", "K4", "K5", "K6"][list(SHARED_KIB).index(architecture) % 4]
    reserved_bytes = 1024 if architecture >= 80 else 0  # by the driver, for each thread block
    for source, kernels in (EXPERTS, 2), (dense_program(EVERY_FORMAT[name]), 1):
        compiled = Compilation(cuda.nvrtc, source, architecture)
        assert compiled.code.startswith(b"\x7fELF")
        assert compiled.inexact() == set()
        # In mxfp4, `expand` spills a few registers on compute capability 8.0 and older.
        assert max(map(int, re.findall(r"(\d+) bytes stack frame", compiled.report))) <= 32
        used = re.findall(r"Used (\d+) registers.* (\d+) bytes smem", compiled.report)
        assert len(used) == kernels
        for registers, shared_bytes in used:
            assert 3 * program.THREADS * int(registers) <= 1 << 16
            assert 3 * (int(shared_bytes) + reserved_bytes) <= SHARED_KIB[architecture] << 10


def test_a_failure_to_compile_says_why(cuda):
    with pytest.raises(RuntimeError, match="gpu-architecture"):
        EXPERTS.compile(cuda.nvrtc, 990)


def test_the_emulated_runtime_has_the_real_ones_names_and_numbers(cuda):
    own = ("enqueue", "synchronize")
    for name in [name for name in vars(Runtime) if name[0] != "_" and name not in own]:
        emulated, real = getattr(Runtime, name), getattr(cuda.runtime, name)
        if callable(emulated):
            parameters = re.search(r"\((.*?)\)", real.__doc__)[1]
            assert len(re.findall("[^,]+", parameters)) == emulated.__code__.co_argcount - 1
        else:
            assert real == emulated


def test_without_a_device_the_user_is_told_what_to_do(tmp_path, pack_dir):
    flags = "--local", pack_dir, "--device", "cuda", "--prompt", "Hello"
    result = Swarm(tmp_path).run("chat", *flags, env={"CUDA_VISIBLE_DEVICES": "-1"})
    assert result.returncode != 0
    assert re.search(r"cannot open the GPU \(cudaError.*; .*use --device cpu", result.stderr)
