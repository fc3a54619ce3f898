"""Every compiler, optimisation level and processor gives the known answers."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from lumabri import kernels
from lumabri.kernels.answers import KNOWN_ANSWERS

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(900),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-compiles from x86-64"),
]

SOURCE = Path(kernels.__file__).parent
ARM = "aarch64-linux-gnu-gcc"
QEMU_ARM = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu")
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def answers(folder, compiler, isa, *options, emulator=()):
    for program in (compiler.split()[0], *emulator[:1]):
        if not shutil.which(program) and not os.environ.get("CI"):
            pytest.skip(f"{program} is not installed")
    variables = [f"CC={compiler}", f"ISAS={isa}", f"OUT={folder}", f"OBJECTS={folder}", *options]
    subprocess.run(["make", "-sj2", "-C", SOURCE, "libraries", "WERROR=1", *variables], check=True)
    main, library = Path(__file__).with_name("print_answers.c"), folder / f"libkernels-{isa}.so"
    link = [*compiler.split(), f"-I{SOURCE / 'c'}", main, library, "-o", folder / "answers"]
    subprocess.run(link, check=True)
    lines = subprocess.check_output([*emulator, folder / "answers"], text=True).splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


@pytest.mark.parametrize("isa", kernels.runnable_isas())
def test_clang(tmp_path, isa):
    assert answers(tmp_path, "clang", isa) == KNOWN_ANSWERS


def test_gcc_without_optimisation_and_with_the_threads_of_other_systems(tmp_path):
    options = "OPTIMIZE=-O0", "EXTRA_FLAGS=-U__linux__"
    assert answers(tmp_path, "gcc", "scalar", *options) == KNOWN_ANSWERS
    assert b"pthread_cond_wait" in (tmp_path / "libkernels-scalar.so").read_bytes()


def test_gcc_with_sanitizers(tmp_path):
    assert answers(tmp_path, f"gcc {SANITIZE}", "scalar", "OPTIMIZE=-O1") == KNOWN_ANSWERS


@pytest.mark.parametrize(
    ("isa", "cpu"), [("scalar", "cortex-a53"), ("neon", "cortex-a53"), ("neondot", "neoverse-n1")]
)
def test_aarch64(tmp_path, isa, cpu):
    assert answers(tmp_path, ARM, isa, emulator=(*QEMU_ARM, cpu)) == KNOWN_ANSWERS


def test_an_x86_processor_without_fused_multiply_add(tmp_path):
    emulator = ("qemu-x86_64", "-cpu", "Nehalem")
    assert answers(tmp_path, "gcc", "scalar", emulator=emulator) == KNOWN_ANSWERS


@pytest.mark.skipif("avx2" not in kernels.runnable_isas(), reason="SIMDe's floats need real FMA")
@pytest.mark.parametrize("isa", ["avxvnni", "avx512vnni"])
def test_vnni_by_emulation(tmp_path, isa):
    if not Path("/usr/include/simde").exists() and not os.environ.get("CI"):
        pytest.skip("SIMDe is not installed")
    header = Path(__file__).with_name("emulated_vnni.h")
    flags = f"FLAGS_{isa}=$(FLAGS_avx2) -D_GNU_SOURCE= -Wno-psabi -include {header}"
    assert answers(tmp_path, "gcc", isa, flags, "OPTIMIZE=-O1") == KNOWN_ANSWERS


@pytest.mark.skipif("avx2" not in kernels.runnable_isas(), reason="needs fused multiply-add")
def test_a_build_that_contracts_is_caught(tmp_path):
    assert answers(tmp_path, "gcc", "avx2", "EXTRA_FLAGS=-ffp-contract=fast") != KNOWN_ANSWERS
