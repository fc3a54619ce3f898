"""A Colibri engine's process, and the frames that it writes.

    DATA <id> <n>\\n<n bytes>\\n
    DONE <id> STAT <tokens> <tok/s> <hit%> <rss_gb> <prompt_tokens> <limited>\\n
    ERROR <id> <code>\\n

Every other line is telemetry. A thread reads the frames, so that Ctrl-C never cuts one in half.
"""

import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, NamedTuple

from lumabri.errors import BadInput, LumabriError

_READY = b"\x01\x01READY\x01\x01"
_FRAME = re.compile(rb"(DATA|DONE|ERROR) (\d{1,20}) (.*)\n?")  # A long line comes without its end.
_LINE_BYTES = 1024
_MAX_DATA_BYTES = 1 << 20
_LOG_LINES = 12
_GRACE_S = 5


class Frame(NamedTuple):
    kind: str  # READY, DATA, DONE or ERROR; and of our own, WAKE and END
    request: int = 0
    body: bytes = b""


def read_frames(output: IO[bytes]) -> Iterator[Frame]:
    """Ends with the output, or where that stops making sense."""
    for line in _lines(output):
        if _READY in line:
            yield Frame("READY")
        elif match := _FRAME.fullmatch(line):
            kind, request, body = match[1].decode(), int(match[2]), match[3]
            if kind == "DATA":
                if not body.isdigit() or int(body) > _MAX_DATA_BYTES:
                    return
                body = output.read(int(body))
                if output.read(1) != b"\n":
                    return
            yield Frame(kind, request, body)


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    """The start of each line. Some are tens of kilobytes long, and none of those is for us."""
    while line := stream.readline(_LINE_BYTES):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = stream.readline(_LINE_BYTES)
        yield line


class EngineProcess:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self._name = Path(arguments[0]).name
        pipe = subprocess.PIPE
        try:
            # A group of its own keeps Ctrl-C from it. It ends with its input, so never outlives us.
            self._process = subprocess.Popen(
                arguments, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0
            )
        except OSError as error:
            raise BadInput(
                f"cannot start the engine {arguments[0]}: {error.strerror}; "
                "build it, or name it with --engine"
            ) from None
        self._frames: SimpleQueue[Frame] = SimpleQueue()
        self._log: deque[bytes] = deque(maxlen=_LOG_LINES)
        self._send_lock = threading.Lock()
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()
        threading.Thread(target=self._read_output, daemon=True).start()

    def send(self, request: bytes) -> None:
        assert self._process.stdin
        # If the engine has gone, `receive` says so.
        with self._send_lock, suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(request)
            self._process.stdin.flush()

    def receive(self) -> Frame:
        """Waits without limit: loading a cold model may rightly take hours."""
        frame = self._frames.get()
        if frame.kind != "END":
            return frame
        self._frames.put(frame)
        self.close()
        status = self._process.returncode
        if status < 0:
            raise self.failure(f"was killed ({signal.strsignal(-status)})")
        raise self.failure(f"exited with status {status}" if status else "stopped answering")

    def wake(self) -> None:
        """Make `receive` return, from any thread."""
        self._frames.put(Frame("WAKE"))

    def failure(self, what: str) -> LumabriError:
        lines = (line.decode(errors="replace").rstrip() for line in self._log.copy())
        log = "".join(f"\n  {line}" for line in lines)
        remedy = f"see its last log lines:{log}" if log else "check that it is a Colibri engine"
        return LumabriError(f"the engine {self._name} {what}; {remedy}")

    def close(self, grace_s: float = _GRACE_S) -> None:
        """Closing its input asks it to save its side files and stop."""
        assert self._process.stdin
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_s)
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        self._log_reader.join(_GRACE_S)

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for frame in read_frames(output):
                self._frames.put(frame)
        self._frames.put(Frame("END"))

    def _read_log(self) -> None:
        assert self._process.stderr
        with self._process.stderr as log:
            for line in _lines(log):
                self._log.append(line)
