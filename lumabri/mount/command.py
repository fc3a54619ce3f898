"""Runs a command in the foreground, as if it had been started in our place."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from lumabri.errors import BadInput

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run_command(arguments: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's exit status, as a shell reports it.

    Signals are the command's business. It may well read on after Ctrl-C, so we must outlive it.
    """
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _FROM_KEYBOARD and _is_in_foreground()):
            # A command in the foreground gets the keyboard's signals from the terminal itself.
            child.send_signal(number)

    # What `nohup` made us ignore, the command inherits as ignored.
    heeded = (number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN)
    handlers = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        try:
            # Python's own descriptors close on exec. The others are the user's redirections.
            child = subprocess.Popen(arguments, env=environment, close_fds=False)
        except OSError as error:
            raise BadInput(f"cannot run {arguments[0]}: {error.strerror}; check its path") from None
        for number in early:
            child.send_signal(number)
        status = child.wait()
        return status if status >= 0 else 128 - status
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
