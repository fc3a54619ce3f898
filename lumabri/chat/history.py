"""What was typed at the prompt in earlier chats."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit.history import FileHistory

from lumabri.disk import disk_errors
from lumabri.limits import MAX_HISTORY_BYTES

# prompt_toolkit writes each line of an entry after a plus sign, and a comment between entries.
_ENTRY = re.compile(r"(?:^\+.*\n)++", re.MULTILINE)


class RecentHistory(FileHistory):
    """The file only grows, so just its end is recalled. Only its owner can read it."""

    def __init__(self, path: Path) -> None:
        with disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            if path.is_file():  # People link it to /dev/null, to keep no history.
                path.chmod(0o600)
        super().__init__(path)
        self._path = path

    def load_history_strings(self) -> Iterable[str]:
        """The entries, newest first."""
        with self._path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_HISTORY_BYTES))
            text = file.read(MAX_HISTORY_BYTES).decode("utf-8-sig", "replace")
        entries = _ENTRY.findall(f"{text}\n".replace("\r\n", "\n"))
        return [entry[1:-1].replace("\n+", "\n") for entry in reversed(entries)]
