"""Timing llama.cpp, or a fork of it, in turns with other engines."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from tests.support import llama_cpp

_MOST_TURNS = 200


class LlamaBench:
    """One `llama-bench`, which runs its test once for each call, and is stopped in between.

    So it loads and repacks its weights only once, when it is made, and the engines' turns lie
    seconds apart.
    """

    def __init__(
        self,
        program: Path,
        model: Path,
        test: Literal["-p", "-n"],
        tokens: int,
        options: Sequence[object],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        # A first test of one token says when the weights are loaded.
        tests = {"-p": "0", "-n": "0"} | {test: ",".join(["1"] + [str(tokens)] * _MOST_TURNS)}
        command = program, "-m", model, "-p", tests["-p"], "-n", tests["-n"], *options
        self._program = program
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115, since `close` closes it
        self._process = subprocess.Popen(
            [*map(str, command), "-r", "1", "-o", "json"],
            env={**os.environ, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self._next("avg_ts")
        self._process.send_signal(signal.SIGSTOP)

    def __call__(self) -> float:
        """Tokens a second."""
        resumed_ns = time.perf_counter_ns()
        self._process.send_signal(signal.SIGCONT)
        # A test that had begun when it was stopped has timed the pause too, and does not count.
        while self._next("avg_ns") > time.perf_counter_ns() - resumed_ns:
            pass
        rate = self._next("avg_ts")
        self._process.send_signal(signal.SIGSTOP)
        return rate

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def _next(self, field: str) -> float:
        for line in self._process.stdout or ():
            if found := re.search(rf'"{field}": ([\d.]+)', line):
                return float(found[1])
        self._log.seek(0)
        raise SystemExit(f"{self._program} ended early:\n{self._log.read()[-2000:]}")


def skipping_prompts(scratch: Path) -> dict[str, str]:
    """An environment in which our llama.cpp fills its cache with zeros, without computing."""
    library, source = scratch / "skip_prompts.so", Path(__file__).with_name("skip_prompts.c")
    headers = f"-I{llama_cpp.SOURCE / 'ggml/include'}"
    subprocess.run(["cc", "-shared", "-fPIC", headers, source, "-ldl", "-o", library], check=True)
    return {"LD_PRELOAD": str(library)}
