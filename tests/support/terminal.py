"""Programs in a real pseudo-terminal, and the screen that a person would see."""

import os
import signal
import sys
import time

import pexpect
import psutil
import pyte

from tests.support.swarm import NO_MULTICAST

PATIENCE_S = 120
PROMPT = ">>> Send a message"


def is_alive(process):
    """An orphan stays a zombie where nothing reaps it, as in a container."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Screen(pyte.HistoryScreen):
    def __init__(self, columns, rows):
        super().__init__(columns, rows, history=100_000)
        self.feed = pyte.Stream(self).feed

    def all_lines(self):
        """Everything that scrolled away and everything in view, down to the last written line."""
        rows = [*self.history.top, *(self.buffer[y] for y in range(self.lines))]
        lines = ["".join(row[x].data for x in range(self.columns)).rstrip() for row in rows]
        return "\n".join(lines).rstrip().split("\n")


class Terminal:
    """`lumabri ARGUMENTS`, typed at. A variable that is `None` is left unset."""

    def __init__(
        self,
        *arguments,
        module="lumabri",
        python=(sys.executable,),
        columns=100,
        rows=30,
        **variables,
    ):
        self.screen, self.raw = Screen(columns, rows), ""
        # A worker of pytest's inherits these from readline, and they would override the true size.
        inherited = {k: v for k, v in os.environ.items() if k not in ("LINES", "COLUMNS")}
        env = inherited | {"TERM": "xterm-256color", "LUMABRI_THREADS": "1"} | NO_MULTICAST
        self.child = pexpect.spawn(
            python[0],
            [*python[1:], "-m", module, *map(str, arguments)],
            env={name: value for name, value in (env | variables).items() if value is not None},
            dimensions=(rows, columns),
            encoding="utf-8",
        )
        self.child.delaybeforesend = None
        self.screen.write_process_input = self.child.send  # answers "where is the cursor?"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.kill(signal.SIGKILL)
        self.child.wait()
        self.child.close()

    @property
    def text(self):
        return "\n".join(self.screen.all_lines())

    def _read(self):
        """Take in what the program wrote. False once it has gone."""
        try:
            data = self.child.read_nonblocking(65536, timeout=0.05)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self.screen.feed(data)
        return True

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert self._read(), f"the program ended with:\n{self.text}"
            assert time.monotonic() < deadline, f"still waiting at:\n{self.text}"

    def wait_for(self, text):
        self.wait_until(lambda: text in self.text)

    def wait_for_prompt(self, after=-1):
        """Wait for an empty prompt below line `after`."""
        self.wait_until(
            lambda: any(line.startswith(PROMPT) for line in self.screen.all_lines()[after + 1 :])
        )

    def type(self, keys):
        self.child.send(keys)

    def answer(self, question, text):
        """Wait for a question of the guided start, and reply to it."""
        self.wait_until(lambda: self.screen.all_lines()[-1].startswith(question))
        row = len(self.screen.all_lines())
        self.type(f"{text}\r")
        self.wait_until(lambda: len(self.screen.all_lines()) > row)

    def enter(self, keys):
        """Type at the prompt, press Enter, and return what appears before the next prompt."""
        self.wait_for_prompt()
        row = len(self.screen.history.top) + self.screen.cursor.y
        self.type(f"{keys}\r")
        self.wait_for_prompt(after=row)
        return "\n".join(self.screen.all_lines()[row + 1 : -1]).strip()

    def servers(self):
        children = psutil.Process(self.child.pid).children()
        return [child for child in children if is_alive(child) and "serve" in child.cmdline()]

    def exit_status(self):
        deadline = time.monotonic() + PATIENCE_S
        while self._read():
            assert time.monotonic() < deadline, f"still running at:\n{self.text}"
        return self.child.wait()
