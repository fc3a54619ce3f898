"""`make wheels` and `make install`, and what they give away from the checkout."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.resources import files
from pathlib import Path

import pytest

from lumabri.kernels.answers import KNOWN_ANSWERS
from tests.support.api import serve_api
from tests.support.manual import REPOSITORY
from tests.support.swarm import Swarm, environment

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

MANYLINUX, MACOS = "manylinux_2_34", "macosx_14_0_arm64"
PYTHON_CHAT = """
import lumabri

with lumabri.connect() as model:
    hello = [{"role": "user", "content": "Hello"}]
    print(model.chat(hello, max_new=3, logit_bias={64: 100}).read())
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def copy_repository(folder):
    """The working tree without anything that was built in it."""
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Each wheel by its platform. They are made from the source package, with our own tools."""
    repository = copy_repository(tmp_path_factory.mktemp("wheels"))
    tools = "--assume-old=.venv/installed-wheels", f"PY={sys.executable}"
    run("make", "wheels", *tools, cwd=repository)
    found = {path.stem.rpartition("-")[2]: path for path in repository.glob("dist/*-py3-none-*")}
    assert found.keys() == {f"{MANYLINUX}_x86_64", f"{MANYLINUX}_aarch64", MACOS}
    return found


def libraries(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return {path.name: path for path in folder.rglob("*.so")}


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Call it with an installation's programs. Commands then find those, a shell, and no other."""

    def use(programs):
        (tools := tmp_path / "tools").mkdir()
        for name in ("sh", "cat"):
            (tools / name).symlink_to(shutil.which(name))
        monkeypatch.setenv("PATH", f"{programs}:{tools}")
        monkeypatch.delenv("PYTHONPATH", raising=False)
        monkeypatch.chdir(tmp_path)
        for module in ("swarm", "api"):
            monkeypatch.setattr(f"tests.support.{module}.LUMABRI", (programs / "lumabri",))

    return use


def test_the_wheel_does_what_the_readme_says_with_no_compiler(wheels, use, checkpoint, tmp_path):
    with Swarm(tmp_path / "checkout") as swarm:
        right = swarm.chat("--local", checkpoint)["logits_sha256"]
    run(sys.executable, "-m", "venv", tmp_path / "installed")
    use(tmp_path / "installed/bin")
    wheel = wheels[f"{MANYLINUX}_{platform.machine()}"]
    run("pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", wheel)
    for program in ("lumabri-server", "lumabri-chat", "expert_node"):
        assert "Usage:" in run(program, "--help")

    with Swarm(tmp_path / "swarm", defaults=True) as swarm:
        invited = {"LUMABRI_TRACKER": swarm.serve("--model", checkpoint).invitation}
        swarm.serve("--hold", "auto", "--donate", 1, env=invited)
        reply = swarm.chat("--experts", "remote", env=invited)
        assert (reply["logits_sha256"], reply["round_trips"] > 0) == (right, True)

        read = "sh", "-c", 'cat "$LUMABRI_VROOT/pack.json"'
        assert "granitemoe" in swarm.run("run", "--", *read, env=invited).stdout

        printed = run("python", "-c", PYTHON_CHAT, env=environment(tmp_path / "home", invited))
        assert printed == "aaa\n"

        with serve_api(tmp_path / "api", env=invited) as api:
            assert api.chat().usage.completion_tokens > 0


def test_a_wheel_has_the_whole_page_with_its_licences(wheels):
    page = run("git", "ls-files", "lumabri/api/page", cwd=REPOSITORY).splitlines()
    assert "lumabri/api/page/vendor/licenses/markdown-it.txt" in page
    with zipfile.ZipFile(wheels[MACOS]) as archive:
        assert set(page) - set(archive.namelist()) == set()


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_a_linux_wheel_needs_no_more_than_its_tag_says(wheels, machine, tmp_path):
    wheel = wheels[f"{MANYLINUX}_{machine}"]
    report = json.loads(run(sys.executable, "-m", "auditwheel", "show", "--json", wheel))
    glibc = re.fullmatch(rf"manylinux_2_(\d+)_{machine}", report["overall_tag"])
    assert int(glibc[1]) <= 34
    assert "liblumabri.so" in libraries(wheel, tmp_path)


@pytest.mark.parametrize(
    ("isa", "cpu"), [("scalar", "cortex-a53"), ("neon", "cortex-a53"), ("neondot", "neoverse-n1")]
)
def test_the_aarch64_wheel_gives_the_known_answers(wheels, isa, cpu, tmp_path):
    library = libraries(wheels[f"{MANYLINUX}_aarch64"], tmp_path)[f"libkernels-{isa}.so"]
    sources = REPOSITORY / "tests/kernels/print_answers.c", f"-I{REPOSITORY}/lumabri/kernels/c"
    run("aarch64-linux-gnu-gcc", *sources, library, "-o", tmp_path / "answers")
    qemu = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu
    lines = run(*qemu, tmp_path / "answers").splitlines()
    assert {name: int(value) for name, value in map(str.split, lines)} == KNOWN_ANSWERS


def test_the_macos_wheel_asks_only_for_what_macos_has(wheels, tmp_path):
    found = libraries(wheels[MACOS], tmp_path)
    assert found.keys() == {f"libkernels-{isa}.so" for isa in ("scalar", "neon", "neondot")}
    system = (files("ziglang") / "lib/libc/darwin/libSystem.tbd").read_text()
    for library in found.values():
        headers = run("llvm-objdump", "--macho", "--private-headers", library)
        assert "ARM64" in headers
        assert "LC_CODE_SIGNATURE" in headers  # Without one, macOS does not load it.
        needed = set(run("llvm-nm", "--undefined-only", library).split())
        assert "_pthread_cond_wait" in needed
        assert needed - set(re.findall(r"[\w$]+", system)) == set()
        assert "_syscall" not in needed
        assert "_lk_known_answers" in run("llvm-nm", "--extern-only", "--defined-only", library)


def test_make_install(use, checkpoint, tmp_path):
    """To be quick, it builds the plainest kernels, and borrows our own dependencies."""
    repository, prefix = copy_repository(tmp_path / "repository"), tmp_path / "installed"
    run(sys.executable, "-m", "venv", "--without-pip", prefix / "lib/lumabri")
    packages = next(prefix.glob("lib/lumabri/lib/python*/site-packages"))
    (borrowed := tmp_path / "borrowed").mkdir()
    for path in Path(sysconfig.get_path("platlib")).iterdir():
        if not re.match("pip|setuptools|.*lumabri", path.name):
            (borrowed / path.name).symlink_to(path)
    (packages / "borrowed.pth").write_text(str(borrowed))

    quick = {"ISAS": "scalar", "OPTIMIZE": "-O0", "PYTHONPATH": ""}
    variables = f"PREFIX={prefix}", f"PYTHON={sys.executable}"
    run("make", "install", *variables, cwd=repository, env=os.environ | quick)
    shutil.rmtree(repository)

    use(prefix / "bin")
    for program in REPOSITORY.glob("cmd/*"):
        assert "Usage:" in run(program.name, "--help")
    with Swarm(tmp_path / "swarm") as swarm:
        assert swarm.chat("--local", checkpoint, env={"LUMABRI_ISA": "scalar"})["token_ids"]
