import subprocess
import sys

import pytest

from tests.support.swarm import environment

THREADS_THAT_ALLOCATE = """
import contextlib, ctypes, threading
from lumabri.cli.main import main

with contextlib.suppress(SystemExit):
    main()
everyone = threading.Barrier(6)
threads = [threading.Thread(target=lambda: (bytes(9999), everyone.wait())) for _ in range(6)]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.parametrize(("variables", "heaps"), [({}, 2), ({"MALLOC_ARENA_MAX": 5}, 5)])
def test_a_command_keeps_two_heaps_unless_told_otherwise(tmp_path, variables, heaps):
    command = [sys.executable, "-c", THREADS_THAT_ALLOCATE, "--version"]
    done = subprocess.run(command, env=environment(tmp_path, variables), capture_output=True)
    assert done.stderr.count(b"Arena ") == heaps
