"""Which files of a folder belong to its model, and so may be published."""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path

from lumabri.errors import BadInput
from lumabri.limits import KIB, MAX_FILES
from lumabri.trust.manifest import is_plain_path

log = logging.getLogger(__name__)

_KEY_SUFFIXES = (".key", ".pem")
_SECRET = re.compile(
    rb"^(\xef\xbb\xbf)?\s*[0-9a-fA-F]{128}\s*(#.*)?$|PRIVATE KEY-----", re.MULTILINE
)
_LARGEST_KEY_BYTES = 16 * KIB


def list_files(folder: Path, home: Path, only: Collection[str] = ()) -> dict[str, Path]:
    """Map each file's name in the model to its real path. `only` names them, if not all belong.

    Left out are dotfiles, secret keys, Lumabri's own home, and links that lead elsewhere.
    """
    folder, home = folder.resolve(), home.resolve()
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder; give the folder that holds the model")
    if folder == home:
        raise BadInput(f"{folder} is Lumabri's own home; keep the model in a folder of its own")
    allowed = [folder, *_hub_blobs(folder)]
    private = home if home.is_relative_to(folder) else None
    files: dict[str, Path] = {}
    walk = [(str(folder), list[str](), [*only])] if only else os.walk(folder, onerror=_reraise)
    for parent, folders, names in walk:
        here = Path(parent)
        links = [name for name in folders if (here / name).is_symlink()]
        folders[:] = [name for name in folders if name[0] != "." and here / name != home]
        for path in (here / name for name in names + links if name[0] != "."):
            name, real = path.relative_to(folder).as_posix(), Path(os.path.realpath(path))
            if objection := _objection(name, real, allowed, private):
                log.warning("leaving out %r: %s", name, objection)
            else:
                files[name] = real
        if len(files) > MAX_FILES:
            raise BadInput(f"{folder} has over {MAX_FILES} files; give the model's own folder")
    return dict(sorted(files.items()))


def _objection(name: str, real: Path, allowed: list[Path], private: Path | None) -> str | None:
    if not is_plain_path(name):
        return "its name is too long, or has a backslash or control character"
    if (private and real.is_relative_to(private)) or not any(
        real.is_relative_to(base) and is_plain_path(real.relative_to(base).as_posix())
        for base in allowed
    ):
        return "it links to something outside the model"
    if not real.is_file():
        return "it is not a regular file"
    if any(n.lower().endswith(_KEY_SUFFIXES) for n in (name, real.name)) or (
        real.stat().st_size <= _LARGEST_KEY_BYTES and _SECRET.search(real.read_bytes())
    ):
        return "it looks like a secret key"
    return None


def _hub_blobs(folder: Path) -> list[Path]:
    """A snapshot in Hugging Face's cache links to its repository's blobs, or the whole cache's."""
    for place in (folder, *folder.parents):
        repository = place.parent.parent
        if place.parent.name == "snapshots":
            return [repository / "blobs", repository.parent / "blobs"]
    return []


def _reraise(error: OSError) -> None:
    raise error
