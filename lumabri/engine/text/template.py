"""A model's Jinja chat template. It may come from a stranger, so it runs in `sandbox.py`."""

import contextlib
import json
import queue
import re
import subprocess
import sys
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from lumabri.engine.errors import ModelClosed
from lumabri.engine.text.controls import HERE, QUOTE
from lumabri.errors import BadInput
from lumabri.limits import MAX_CONVERSATION_BYTES, MAX_TEMPLATE_CPU_S, MAX_TEMPLATE_MEMORY_BYTES
from lumabri.machine import enforces_memory_limits, watch_memory

_SANDBOXES = 3  # With several, a conversation that is slow to write holds up no other.


class Objection(BadInput):
    """The template raised an error at a conversation."""


class Template:
    """Any thread may render. One process starts at once, to be ready when the weights are."""

    def __init__(self, source: str) -> None:
        self._closing = threading.Lock()
        self._closed = False
        sandboxes = [_Sandbox(source) for _ in range(_SANDBOXES)]
        sandboxes[-1].start()
        # The last to be used is used next, so the others start only when renderings overlap.
        self._idle = queue.LifoQueue[_Sandbox]()
        for sandbox in sandboxes:
            self._idle.put(sandbox)

    def render(self, date: str, variables: dict[str, Any], cut_chars: int | None = None) -> str:
        """The prompt, up to `cut_chars`. `date` is what `strftime_now` takes for today."""
        prompt = self._ask([date, variables, cut_chars])["prompt"]
        return _without_surrogates(prompt, keep=QUOTE + HERE)

    @cached_property
    def names(self) -> frozenset[str]:
        """The variables that it reads."""
        return frozenset(self._ask(None)["names"].split())

    def close(self) -> None:
        self._closed = True
        with self._closing:
            for sandbox in [self._idle.get() for _ in range(_SANDBOXES)]:
                sandbox.stop()
                self._idle.put(sandbox)

    def _ask(self, question: object) -> dict[str, str]:
        sandbox = self._idle.get()
        try:
            if self._closed:
                raise ModelClosed()
            answer = sandbox.ask(question)
        finally:
            self._idle.put(sandbox)
        if "error" in answer:
            cause = _without_surrogates(answer["error"])
            raise Objection(f"the model's chat template failed: {cause}; change the conversation")
        return answer


class _Sandbox:
    """One process, which is started whenever it is needed and missing."""

    def __init__(self, source: str) -> None:
        self._setup = {
            "source": source,
            "memory_bytes": MAX_TEMPLATE_MEMORY_BYTES if enforces_memory_limits() else None,
            "cpu_s": MAX_TEMPLATE_CPU_S,
            "prompt_chars": 2 * MAX_CONVERSATION_BYTES,
        }
        self._process: subprocess.Popen[str] | None = None

    def ask(self, question: object) -> dict[str, str]:
        process, line = self.start(), ""
        try:
            _send(process, question)
            watch_memory(process, MAX_TEMPLATE_MEMORY_BYTES)
            assert process.stdout
            line = process.stdout.readline()
        finally:
            if not line.endswith("\n"):  # An interrupted answer must not meet the next caller.
                self.stop()
        if not line.endswith("\n"):
            raise BadInput(
                f"the model's chat template was stopped, as it is after {MAX_TEMPLATE_CPU_S} s "
                "of work; shorten the conversation, or tell the model's publisher"
            )
        answer: dict[str, str] = json.loads(line)
        return answer

    def start(self) -> subprocess.Popen[str]:
        if self._process and self._process.poll() is None:
            return self._process
        self.stop()
        # A session of its own keeps Ctrl-C from it. It ends with its input, so never outlives us.
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sandbox.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="ascii",
            start_new_session=True,
        )
        _send(self._process, self._setup)
        return self._process

    def stop(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process.wait()
            self._process = None


def _send(process: subprocess.Popen[str], value: object) -> None:
    with contextlib.suppress(BrokenPipeError):  # Reading will find that it has gone.
        print(json.dumps(value), file=process.stdin, flush=True)


def _without_surrogates(text: str, keep: str = "") -> str:
    return re.sub(f"[\ud800-\udfff](?<![ {keep}])", "\ufffd", text)
