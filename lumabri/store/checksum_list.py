"""A pack's checksum list: what each of its blocks was when the pack was made.

The list is a dotfile, so it is never published, and has no part in the model's root.
docs/packs.md describes the format.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import BadInput, LumabriError
from lumabri.store.checksums import CHECKSUM_BYTES, checksum
from lumabri.store.hash_memos import stamp_of
from lumabri.trust.manifest import BLOCK_BYTES, digest

LIST_FILE = ".checksums"
DAMAGE_MARK = ".damaged"
"""An empty file in a stored pack, which asks the next start to mend it."""
UNCONFIRMED_FILE = ".unconfirmed-v1"
"""In a stored pack that was listed without its checkpoint: the files taken as they were."""

_HEADER = b"lumabri checksums 1\n"
_STAMPS_SUFFIX = ".stamps"


class FileChecksums(NamedTuple):
    size: int
    checksums: bytes  # of each block, back to back


class Damaged(LumabriError):
    """A file on this disk is not what was stored. The message has no path, as peers may see it."""


def is_stored(pack: Path, home: Path) -> bool:
    """Whether Lumabri keeps the pack. Any other is its user's, and is only read."""
    return pack.resolve().is_relative_to((home / "packs").resolve())


def damage_to(pack: Path, home: Path, what: str) -> Damaged:
    remedy = (
        "start again with its checkpoint or hub id, which repacks the file"
        if is_stored(pack, home)
        else "pack the model again, or restore the file from a copy"
    )
    return Damaged(
        f"the pack {pack.resolve().name} is damaged: {what}; {remedy} (if you changed it on "
        "purpose, run `lumabri pack --accept-changes` on the pack's folder)"
    )


def list_path(pack: Path, home: Path) -> Path:
    """Where the pack's list is, or would go: in the pack, unless a user's pack came without one."""
    if os.path.lexists(pack / LIST_FILE) or is_stored(pack, home):
        return pack / LIST_FILE
    return home / "checksums" / "v1" / digest(os.fsencode(pack.resolve())).hex()


def has_list(pack: Path, home: Path) -> bool:
    """A list that is kept apart may be another pack's, once all the weights have been replaced."""
    path = list_path(pack, home)
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        return False
    if path.parent == pack:
        return True
    with disk_errors(pack):
        stamps_path = path.with_suffix(_STAMPS_SUFFIX)
        stamps = stamps_path.read_bytes().splitlines(keepends=True) if stamps_path.exists() else []
        return any(stamp_of(file.stat()) in stamps for file in pack.iterdir() if file.is_file())


def write_stamps(path: Path, weights: Iterable[Path]) -> None:
    """Note which files the list at `path`, which is kept apart from its pack, was made from."""
    with disk_errors(path):
        write_whole(path.with_suffix(_STAMPS_SUFFIX), [stamp_of(file.stat()) for file in weights])


def read_list(pack: Path, home: Path) -> dict[str, FileChecksums]:
    """Empty for a folder that has none."""
    return read_last_list(pack, home) if has_list(pack, home) else {}


def read_last_list(pack: Path, home: Path) -> dict[str, FileChecksums]:
    """The list that was last made for this place, whatever has been put there since."""
    with disk_errors(pack):
        data = list_path(pack, home).read_bytes()
    end = len(data) - CHECKSUM_BYTES
    if checksum(memoryview(data)[:end]) != data[end:]:
        raise damage_to(pack, home, "its list of checksums has changed")
    if not data.startswith(_HEADER):
        raise BadInput("this pack was made by a newer Lumabri; upgrade to use it")
    files, at = {}, len(_HEADER)
    try:
        while at < end:
            start = data.index(b"\n", at) + 1
            size, name = data[at : start - 1].decode().split(" ", 1)
            at = start + -(-abs(int(size)) // BLOCK_BYTES) * CHECKSUM_BYTES
            files[name] = FileChecksums(int(size), data[start:at])
    except ValueError:
        raise damage_to(pack, home, "its list of checksums is malformed") from None
    return files


def write_list(path: Path, files: Mapping[str, FileChecksums]) -> None:
    entries = (f"{f.size} {name}\n".encode() + f.checksums for name, f in sorted(files.items()))
    data = _HEADER + b"".join(entries)
    with disk_errors(path):
        write_whole(path, [data, checksum(data)])
