"""Every user of a machine can read a process's command line, so a token must not stay there."""

import ctypes
import os
import re
import sys

from lumabri.machine import command_line_address

_TOKEN = re.compile(rb"lumabri://(?:[^/\s,\0]+/){3}([^/\s,\0]+)", re.IGNORECASE)


def hide_tokens() -> None:
    """Overwrite the token of each invitation in what `ps` shows. `sys.argv` is a copy."""
    if not (start := command_line_address()):
        return
    size_bytes = sum(len(os.fsencode(word)) + 1 for word in sys.orig_argv)
    for match in _TOKEN.finditer(ctypes.string_at(start, size_bytes)):
        ctypes.memset(start + match.start(1), ord("*"), len(match[1]))
