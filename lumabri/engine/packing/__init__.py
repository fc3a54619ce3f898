"""From a Hugging Face checkpoint to a pack. Packing is deterministic, streams, and resumes."""

import json
import logging
import os
import re
from pathlib import Path

from lumabri.engine.pack.layout import DESCRIPTION_FILE, PACK_VERSION, QUANTS
from lumabri.engine.packing.shards import FolderShards, Shards
from lumabri.errors import BadInput
from lumabri.settings import typed_path
from lumabri.store.checksum_list import DAMAGE_MARK, UNCONFIRMED_FILE, has_list, list_path
from lumabri.telemetry import Progress, no_progress

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_SCHEME = "hf://"

log = logging.getLogger(__name__)


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is meant for our engine. Any other can be served as plain files."""
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors*"))


def model_name(folder: Path) -> str:
    """The folder's own, unless it is a revision in the hub's cache."""
    if folder.match("models--*/snapshots/*"):
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


def ensure_pack(
    source: str,
    quant: str | None,
    home: Path,
    progress: Progress = no_progress,
    *,
    out: Path | None = None,
    discard: bool = False,
    check: bool = False,
) -> Path:
    """The folder of the pack for a checkpoint's folder or hub id, made on first use.

    A pack is its own pack. One made from a hub id opens again without the network.

    A pack that exists is given checksums if it has none. It is read through and mended if `check`
    is set, or if damage has been found in it.
    """
    folder = typed_path(source)
    if (folder / DESCRIPTION_FILE).is_file() and out is None:
        _check_quant(folder, quant)
        _keep_up(folder, home, progress, check)
        return folder
    quant = (quant or "q8").lower()
    if quant not in QUANTS:
        raise BadInput(f"there is no format {quant!r}; use one of: {', '.join(QUANTS)}")
    if out is None:
        out = home / "packs" / f"v{PACK_VERSION}" / f"{_label(source)}-{quant}"
        if out.exists():
            _keep_up(out, home, progress, check, source, quant)
            return out

    # Imported here, so that a start with a pack at hand does not pay for them.
    from lumabri.engine.packing.packer import pack
    from lumabri.engine.packing.writer import working_on

    shards, existed = open_shards(source, progress, discard), (out / DESCRIPTION_FILE).exists()
    with working_on(out):
        if existed or not (out / DESCRIPTION_FILE).exists():  # else a neighbour made it meanwhile
            pack(shards, quant, out, progress)
    return out


def accept_changes(source: str, home: Path, progress: Progress = no_progress) -> Path:
    """Take a pack's files as they are now to be the right ones."""
    from lumabri.engine.packing.upkeep import Upkeep

    if not ((pack := typed_path(source)) / DESCRIPTION_FILE).is_file():
        raise BadInput(f"{source} is not a pack; give the folder that has its {DESCRIPTION_FILE}")
    Upkeep(pack, home, progress).accept_changes()
    return pack


def open_shards(source: str, progress: Progress = no_progress, discard: bool = False) -> Shards:
    if repo := _hub_id(source):
        from lumabri.engine.packing.hub import HubShards

        if repo == source:
            log.warning("%s is no folder here, so it is taken for a Hugging Face model", source)
        return HubShards(repo, progress, discard)
    return _open_folder(source)


def _keep_up(
    pack: Path, home: Path, progress: Progress, check: bool, source: str = "", quant: str = ""
) -> None:
    """`source` and `quant` say how a stored pack was made."""
    unlisted = not has_list(pack, home) and _is_writable(list_path(pack, home))
    check = check or bool(source and (pack / DAMAGE_MARK).exists())
    mark = pack / UNCONFIRMED_FILE
    unconfirmed = bool(source) and mark.exists() and _is_writable(mark)
    if not (unlisted or unconfirmed or check):
        return

    from lumabri.engine.packing.upkeep import Upkeep

    def upkeep() -> Upkeep:
        return Upkeep(pack, home, progress, quant, lambda: _checkpoint_of(pack, source))

    if unlisted:
        upkeep().add_checksums()
    if unconfirmed and upkeep().confirm():
        check = True
    if check or (unlisted and source):
        upkeep().mend()


def _checkpoint_of(pack: Path, source: str) -> Path | None:
    """A folder is as it was when it was packed, or the pack would have had another label."""
    if not (repo := _hub_id(source)):
        return typed_path(source) if source else None

    from lumabri.engine.packing.hub import cached_revision

    return cached_revision(repo, min((f.stat().st_mtime_ns for f in pack.iterdir()), default=0))


def _is_writable(path: Path) -> bool:
    return os.access(next(filter(os.path.exists, path.absolute().parents)), os.W_OK)


def _open_folder(source: str) -> FolderShards:
    if not (folder := typed_path(source)).is_dir():
        raise BadInput(f"there is no folder {source}; give a model's folder, or a hub id: org/name")
    if (folder / DESCRIPTION_FILE).is_file():
        raise BadInput(f"{source} is a pack already; use or copy it as it is, or give a checkpoint")
    return FolderShards(folder)


def _label(source: str) -> str:
    """What the stored pack of a checkpoint is called, less its quant."""
    if repo := _hub_id(source):
        return repo.replace("/", "--")
    shards, name = _open_folder(source), typed_path(source).resolve().name[:80]
    return f"{name}-{shards.version[:12]}"


def _hub_id(source: str) -> str | None:
    """The hub's model that `source` names, or `None` for a path. If it may be either, refuse."""
    if source.lower().startswith(_HUB_SCHEME):
        if not _HUB_ID.fullmatch(repo := source[len(_HUB_SCHEME) :]):
            raise BadInput(f"{source} is not a model on the hub; write {_HUB_SCHEME}ORG/NAME")
        return repo
    if not _HUB_ID.fullmatch(source) or os.path.lexists(source):
        return None
    if os.path.lexists(parent := Path(source).parent):
        raise BadInput(
            f"there is no {source}, though there is a folder {parent}; correct the path, "
            f"or write {_HUB_SCHEME}{source} to download the hub's model of that name"
        )
    return source


def _check_quant(folder: Path, quant: str | None) -> None:
    try:
        packed = json.loads((folder / DESCRIPTION_FILE).read_bytes())["quant"]
    except (OSError, ValueError, KeyError, TypeError):
        return  # opening the pack says what is wrong with it
    if quant and packed != quant.lower():
        raise BadInput(
            f"{folder} is already packed as {packed}; leave out --quant, or give its checkpoint"
        )
