"""The keyboard while something other than the prompt has the screen."""

import signal
import sys
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager

HOW_TO_LEAVE = "Ctrl-D or /quit leaves the chat."
INTERRUPTED = 128 + signal.SIGINT  # A shell knows Ctrl-C by this exit status.

_LOCAL_MODES = 3


@contextmanager
def unechoed() -> Iterator[None]:
    """Keep typed keys from moving the cursor. They can be read at once, or wait for the prompt."""
    if not sys.stdin.isatty():
        yield
        return
    before, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    quiet[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        if sys.stdin.isatty():  # It stops being one when the terminal hangs up.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


@contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C calls `action`; the second ends the program."""

    def first(*_: object) -> None:
        signal.signal(signal.SIGINT, lambda *_: sys.exit(INTERRUPTED))
        action()

    before = signal.signal(signal.SIGINT, first)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
