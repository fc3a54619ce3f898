import re
import subprocess
import sys

from tests.support.swarm import environment


def test_the_benchmark_runs(tmp_path, pytestconfig, card_environment):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--rounds", "1"],
        cwd=pytestconfig.rootpath,
        env=environment(tmp_path, card_environment),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    for title in "q4s", "lm_head", "experts too":
        assert re.search(rf"^{title}.* \d", done.stdout, re.M)
