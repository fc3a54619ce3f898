"""Servers that a chat starts, and that end with it however it ends.

A child's standard input is a pipe that only its parent holds. The kernel closes that even after
`kill -9`, and the child, which runs this module, stops when it reads the end.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import Unavailable

_GRACE_S = 5
_POLL_S = 0.05
_LOWEST_PRIORITY = 19

_log = logging.getLogger(__name__)


class ServerProcess:
    """`lumabri serve` in a process of its own, writing to `log`."""

    def __init__(
        self,
        name: str,
        flags: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        *,
        low_priority: bool = False,
    ) -> None:
        self.name, self.log = name, log
        niceness = _LOWEST_PRIORITY if low_priority else 0
        with disk_errors(log):
            write_whole(log, b"", mode=0o600)
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-uPm", __name__, str(niceness), "serve", *flags],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                process_group=0,  # Ctrl-C is for the reply
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._process.communicate(timeout=_GRACE_S)  # closes the pipe
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.communicate()

    def warn_if_it_fails(self) -> None:
        """Whenever the server ends without being asked to, log why."""

        def watch() -> None:
            if self._process.wait() not in (0, -signal.SIGTERM):
                _log.warning("%s", self._failure())

        threading.Thread(target=watch, daemon=True).start()

    def wait_until_ready(self) -> None:
        while not any(line.startswith("ready ") for line in self._lines()):
            if self._process.poll() is not None:
                raise self._failure()
            time.sleep(_POLL_S)

    def _lines(self) -> list[str]:
        return self.log.read_text(errors="replace").split("\n")[:-1]

    def _failure(self) -> Unavailable:
        errors = [line[7:] for line in self._lines() if line.startswith("error: ")]
        return Unavailable(f"{self.name} stopped: {errors[-1] if errors else f'see {self.log}'}")


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_S)
    os._exit(1)


if __name__ == "__main__":
    os.nice(int(sys.argv.pop(1)))  # before any thread starts: each has its own priority
    threading.Thread(target=_end_with_parent, daemon=True).start()
    from lumabri.cli.main import main

    main()
