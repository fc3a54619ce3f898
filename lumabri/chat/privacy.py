"""What encryption cannot hide, said once for each swarm."""

import logging
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from lumabri.disk import disk_errors, write_whole

_log = logging.getLogger(__name__)


def warn_once(home: Path, trackers: Iterable[str]) -> None:
    """An empty file in `home/warned` stands for each tracker that has had its warning."""
    marks = [home / "warned" / quote(tracker, safe="")[-255:] for tracker in trackers]
    if not all(mark.exists() for mark in marks):
        _log.warning("Peers that compute for you can read this conversation.")
        with disk_errors(home):
            for mark in marks:
                write_whole(mark, b"")
