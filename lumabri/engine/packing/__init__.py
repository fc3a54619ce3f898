"""From a Hugging Face checkpoint to a pack. Packing is deterministic, streams, and resumes."""

import json
import logging
import os
import shutil
from pathlib import Path

from lumabri.engine.pack.layout import DESCRIPTION_FILE, PACK_VERSION, QUANTS
from lumabri.engine.packing.gguf.parts import choose, is_gguf, stem_of
from lumabri.engine.packing.hub_id import HubId, find_hub_id
from lumabri.engine.packing.provenance import read_provenance, write_provenance
from lumabri.engine.packing.shards import FolderShards, Shards
from lumabri.errors import BadInput, Unavailable
from lumabri.settings import typed_path
from lumabri.store.checksum_list import DAMAGE_MARK, UNCONFIRMED_FILE, has_list, list_path
from lumabri.telemetry import Progress, no_progress

log = logging.getLogger(__name__)


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is meant for our engine. Any other can be served as plain files."""
    weights = (*folder.glob("model*.safetensors*"), *folder.glob("out-*.safetensors"))
    return (folder / "config.json").is_file() and bool(weights)


def model_name(source: str) -> str:
    """What a model is called, given the folder or the hub id that it is opened from."""
    path = Path(os.path.normpath(typed_path(source).absolute()))
    if not os.path.lexists(path) and (hub_id := HubId.parse(source)):
        name, selector = hub_id.repo.partition("/")[2], hub_id.selector
        return f"{name}:{stem_of(selector)}" if selector else name
    if is_gguf(path.name) and not path.is_dir():
        return stem_of(path.name)
    if path.match("models--*/snapshots/*"):
        return path.parent.parent.name.rpartition("--")[2]
    return path.name


def ensure_pack(
    source: str,
    quant: str | None,
    home: Path,
    progress: Progress = no_progress,
    *,
    out: Path | None = None,
    discard: bool = False,
    check: bool = False,
    update: bool = False,
) -> Path:
    """The folder of the pack for a checkpoint's folder, GGUF file or hub id, made on first use.

    A pack is its own pack. One made from a hub id opens again without the network.

    A pack that exists is given checksums if it has none. It is read through and mended if `check`
    is set, or if damage has been found in it. With `update`, the stored pack of a hub id is first
    replaced, if the hub's model has changed.
    """
    if update and (out or not find_hub_id(source)):
        raise BadInput(
            "only the stored pack of a hub id can be updated, and a folder's follows its files; "
            "give ORG/NAME without --out"
        )
    folder = typed_path(source)
    if (folder / DESCRIPTION_FILE).is_file() and out is None:
        check_quant(folder, quant)
        _keep_up(folder, home, progress, check)
        return folder
    if update and not quant:  # Whichever is stored, so that an update never starts another pack.
        quant = next((name for name in QUANTS if _stored(source, name, home).exists()), None)
    quant = (quant or "q8").lower()
    if quant not in QUANTS:
        raise BadInput(f"there is no format {quant!r}; use one of: {', '.join(QUANTS)}")
    if out is None:
        out = _stored(source, quant, home)
        if out.exists():
            if update and _update(open_shards(source, progress, discard), quant, out, progress):
                return out
            _keep_up(out, home, progress, check, source, quant)
            return out
    _make(open_shards(source, progress, discard), quant, out, progress)
    return out


def accept_changes(source: str, home: Path, progress: Progress = no_progress) -> Path:
    """Take a pack's files as they are now to be the right ones."""
    from lumabri.engine.packing.upkeep import Upkeep

    if not ((pack := typed_path(source)) / DESCRIPTION_FILE).is_file():
        raise BadInput(f"{source} is not a pack; give the folder that has its {DESCRIPTION_FILE}")
    Upkeep(pack, home, progress).accept_changes()
    return pack


def open_shards(source: str, progress: Progress = no_progress, discard: bool = False) -> Shards:
    if hub_id := find_hub_id(source):
        from lumabri.engine.packing.hub import HubShards

        if "://" not in source:
            log.warning("%s is no folder here, so it is taken for a Hugging Face model", source)
        return HubShards(hub_id, progress, discard)
    return _open_folder(source)


def _make(shards: Shards, quant: str, out: Path, progress: Progress) -> None:
    # Imported here, so that a start with a pack at hand does not pay for them.
    from lumabri.engine.packing.packer import pack
    from lumabri.engine.packing.writer import working_on

    existed = (out / DESCRIPTION_FILE).exists()
    with working_on(out):
        if existed or not (out / DESCRIPTION_FILE).exists():  # else a neighbour made it meanwhile
            pack(shards, quant, out, progress)
            if shards.provenance:
                write_provenance(out, shards.provenance)


def _update(shards: Shards, quant: str, out: Path, progress: Progress) -> bool:
    """Returns whether the pack was replaced. The old one stays until the new one is whole."""
    from lumabri.engine.packing.writer import working_on

    if not (latest := shards.provenance) or not latest.files_digest:
        raise Unavailable("an update needs the hub; check the network, and unset HF_HUB_OFFLINE")

    def is_latest(pack: Path) -> bool:
        made = read_provenance(pack)
        return made is not None and made.files_digest == latest.files_digest

    new, old = (out.with_name(f".{out.name}.{age}") for age in ("new", "old"))
    with working_on(out):
        if is_latest(out):
            log.warning("%s is up to date", latest.hub_id)
            return False
        if not is_latest(new):
            shutil.rmtree(new, ignore_errors=True)
            _make(shards, quant, new, progress)
        shutil.rmtree(old, ignore_errors=True)
        out.rename(old)
        new.rename(out)
        shutil.rmtree(old)
    log.warning("%s is now at commit %.12s; restart whatever runs it", latest.hub_id, latest.commit)
    return True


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
    if not (hub_id := find_hub_id(source)):
        return typed_path(source) if source else None

    from lumabri.engine.packing.hub_listing import snapshot_before, snapshot_of

    if made := read_provenance(pack):
        snapshot = snapshot_of(hub_id.repo, made.commit)
        if hub_id.selector:
            return _gguf_in(snapshot, hub_id.selector)
        return snapshot if snapshot.is_dir() else None
    made_ns = min((file.stat().st_mtime_ns for file in pack.iterdir()), default=0)
    return snapshot_before(hub_id.repo, made_ns)


def _gguf_in(snapshot: Path, wish: str) -> Path | None:
    files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
    try:
        return snapshot / choose(files, wish, str(snapshot))[0]
    except BadInput:
        return None


def _is_writable(path: Path) -> bool:
    return os.access(next(filter(os.path.exists, path.absolute().parents)), os.W_OK)


def _open_folder(source: str) -> FolderShards:
    folder = typed_path(source)
    if is_gguf(folder.name) and not folder.is_dir():
        if not folder.is_file():
            raise BadInput(
                f"there is no file {source}; check the path, or for the hub: ORG/NAME:FILE.gguf"
            )
    elif not folder.is_dir():
        raise BadInput(
            f"there is no folder {source}; "
            "give a model's folder, a .gguf file, or a hub id: org/name"
        )
    if (folder / DESCRIPTION_FILE).is_file():
        raise BadInput(f"{source} is a pack already; use or copy it as it is, or give a checkpoint")
    return FolderShards(folder)


def _stored(source: str, quant: str, home: Path) -> Path:
    return home / "packs" / f"v{PACK_VERSION}" / f"{_label(source)}-{quant}"


def _label(source: str) -> str:
    """What the stored pack of a checkpoint is called, less its quant."""
    if hub_id := find_hub_id(source):
        return hub_id.label
    shards, path = _open_folder(source), typed_path(source)
    name = stem_of(path.name) if path.is_file() else path.resolve().name
    return f"{name[:80]}-{shards.version[:12]}"


def check_quant(folder: Path, quant: str | None) -> None:
    try:
        packed = json.loads((folder / DESCRIPTION_FILE).read_bytes())["quant"]
    except (OSError, ValueError, KeyError, TypeError):
        return  # opening the pack says what is wrong with it
    if quant and packed != quant.lower():
        raise BadInput(
            f"{folder} is already packed as {packed}; leave out --quant, or give its checkpoint"
        )
