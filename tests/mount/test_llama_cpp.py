"""An engine that we did not write, reading a real model through a cold mirror."""

import shlex
import shutil
import subprocess

import pytest

from tests.support import llama_cpp
from tests.support.swarm import Swarm

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not llama_cpp.is_built(), reason="llama.cpp is not built"),
]

FLAGS = ("-p", "The three laws of motion are", "-n", "24", "--temp", "0", "-t", "1", "-c", "256")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The swarm, its address, the command less the model, and what that prints from the disk."""
    folder, gguf = tmp_path_factory.mktemp("gguf"), llama_cpp.gguf("Q4_K_M")
    shutil.copyfile(gguf, folder / "model.gguf")  # a server follows no link out of its folder
    command = [str(llama_cpp.tool("llama-completion")), *FLAGS, "-no-cnv"]
    from_disk = subprocess.run(
        [*command, "-m", gguf], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    )
    assert len(from_disk.stdout.split()) > 15
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        yield swarm, swarm.serve("--model", folder).address, shlex.join(command), from_disk.stdout


@pytest.mark.parametrize("loading", ["mmap", "none", "dio"])
def test_llama_cpp_gives_the_same_tokens_as_from_disk(served, loading):
    swarm, address, command, from_disk = served
    script = f'{command} --load-mode {loading} -m "$LUMABRI_VROOT/model.gguf"'
    result = swarm.run("run", "--tracker", address, "--", "sh", "-c", script)
    assert (result.returncode, result.stdout) == (0, from_disk), result.stderr
