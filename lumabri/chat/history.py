"""What was typed at the prompt in earlier chats."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from lumabri.disk import disk_errors, make_private
from lumabri.errors import LumabriError
from lumabri.limits import MAX_HISTORY_BYTES

log = logging.getLogger(__name__)

# prompt_toolkit writes each line of an entry after a plus sign, and a comment between entries.
_ENTRY = re.compile(r"(?:^\+.*\n)++", re.MULTILINE)


def open_history(path: Path) -> History:
    """A chat needs no history, so a home that cannot be written to does not stop one."""
    try:
        return RecentHistory(path)
    except LumabriError as error:
        log.warning("what you type is not kept for later chats: %s", error)
        return InMemoryHistory()


class RecentHistory(FileHistory):
    """The file only grows, so just its end is recalled. Only its owner can read it."""

    def __init__(self, path: Path) -> None:
        with disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            if path.is_file():  # People link it to /dev/null, to keep no history.
                make_private(path)
        super().__init__(path)
        self._path = path

    def load_history_strings(self) -> Iterable[str]:
        """The entries, newest first."""
        with self._path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_HISTORY_BYTES))
            text = file.read(MAX_HISTORY_BYTES).decode("utf-8-sig", "replace")
        entries = _ENTRY.findall(f"{text}\n".replace("\r\n", "\n"))
        return [entry[1:-1].replace("\n+", "\n") for entry in reversed(entries)]
