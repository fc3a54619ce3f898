"""Which of the hub's commits a pack was made from.

It is kept in a dotfile, which has no part in the model's root. So the same weights have the same
root, wherever they came from.
"""

import json
from pathlib import Path
from typing import NamedTuple

from lumabri.disk import write_whole

_FILE = ".source"
_VERSION = 1


class Provenance(NamedTuple):
    hub_id: str
    commit: str
    files_digest: str  # of the commit's files that can go into a pack; empty if it was not known


def write_provenance(pack: Path, provenance: Provenance) -> None:
    write_whole(pack / _FILE, json.dumps({"version": _VERSION, **provenance._asdict()}).encode())


def read_provenance(pack: Path) -> Provenance | None:
    """`None` for a pack that was made from a folder, or whose record is missing or unreadable."""
    try:
        record = json.loads((pack / _FILE).read_bytes())
        found = Provenance(*(str(record[field]) for field in Provenance._fields))
        return found if record["version"] == _VERSION else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
