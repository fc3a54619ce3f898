"""A model's Jinja chat template. It may come from a stranger, so it runs in `sandbox.py`."""

import contextlib
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from lumabri.engine.errors import ModelClosed
from lumabri.engine.text.controls import QUOTE
from lumabri.errors import BadInput
from lumabri.limits import MAX_CONVERSATION_BYTES, MAX_TEMPLATE_CPU_S, MAX_TEMPLATE_MEMORY_BYTES


class Template:
    """Any thread may render. The process starts at once, to be ready when the weights are."""

    def __init__(self, source: str) -> None:
        self._setup = {
            "source": source,
            "memory_bytes": MAX_TEMPLATE_MEMORY_BYTES,
            "cpu_s": MAX_TEMPLATE_CPU_S,
            "prompt_chars": 2 * MAX_CONVERSATION_BYTES,
        }
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def render(self, date: str, variables: dict[str, Any]) -> str:
        """The prompt. `date` is what `strftime_now` takes for today."""
        with self._lock:
            if self._closed:
                raise ModelClosed()
            if self._process.poll() is not None:
                self._stop()
                self._start()
            line = ""
            try:
                self._send([date, variables])
                assert self._process.stdout
                line = self._process.stdout.readline()
            finally:
                if not line.endswith("\n"):  # an interrupted answer must not meet the next caller
                    self._stop()
        if not line.endswith("\n"):
            raise BadInput(
                f"the model's chat template was stopped, as it is after {MAX_TEMPLATE_CPU_S} s "
                "of work; shorten the conversation, or tell the model's publisher"
            )
        answer: dict[str, str] = json.loads(line)
        if "error" in answer:
            cause = _without_surrogates(answer["error"])
            raise BadInput(f"the model's chat template failed: {cause}; change the conversation")
        return _without_surrogates(answer["prompt"], keep=QUOTE)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _start(self) -> None:
        # A session of its own keeps Ctrl-C from it. It ends with its input, so never outlives us.
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sandbox.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="ascii",
            start_new_session=True,
        )
        self._send(self._setup)

    def _send(self, value: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # reading will find that it has gone
            print(json.dumps(value), file=self._process.stdin, flush=True)

    def _stop(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
        self._process.wait()


def _without_surrogates(text: str, keep: str = "") -> str:
    return re.sub("[\ud800-\udfff]", lambda found: keep if found[0] == keep else "\ufffd", text)
