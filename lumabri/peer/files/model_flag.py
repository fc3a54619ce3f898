"""What `--model` stands for: a folder to publish, and a name to publish it under."""

import re

from lumabri import kernels
from lumabri.engine.pack.layout import DESCRIPTION_FILE
from lumabri.engine.packing import ensure_pack, is_checkpoint, model_name
from lumabri.engine.packing.gguf.parts import is_gguf
from lumabri.engine.packing.shards import FolderShards
from lumabri.errors import BadInput
from lumabri.limits import MAX_MODEL_NAME_BYTES
from lumabri.settings import Settings, typed_path
from lumabri.store.checksum_list import Damaged
from lumabri.store.folder import Folder
from lumabri.telemetry import Progress, no_progress


def model_folder(
    source: str,
    quant: str | None,
    settings: Settings,
    progress: Progress = no_progress,
    as_files: bool = False,
) -> Folder:
    """What `--model` publishes: the pack of a checkpoint, GGUF file or hub id, or else a folder."""
    path = typed_path(source)
    is_for_engine = is_checkpoint(path) or (path / DESCRIPTION_FILE).is_file()
    if as_files and path.is_file() and is_gguf(path.name):
        return Folder(path.parent, settings.home, progress, only=FolderShards(path).sizes)
    if as_files or not (quant or not path.is_dir() or is_for_engine):
        return Folder(path, settings.home, progress)
    kernels.configure(settings.isa, settings.threads)
    try:
        return _hashed_pack(source, quant, settings, progress)
    except Damaged:  # A stored pack is now marked as damaged, so this time it is mended first.
        return _hashed_pack(source, quant, settings, progress)


def _hashed_pack(source: str, quant: str | None, settings: Settings, progress: Progress) -> Folder:
    try:
        path = ensure_pack(source, quant, settings.home, progress)
    except BadInput as error:
        if not (is_checkpoint(path := typed_path(source)) or (is_gguf(source) and path.is_file())):
            raise
        raise BadInput(f"{error} (or serve it to other engines, with --as-files)") from None
    folder = Folder(path, settings.home, progress)
    _ = folder.root
    return folder


def default_name(source: str) -> str:
    """The last part of the folder's path or of the hub id."""
    name = re.sub(r"[^\w.+:@-]+", "-", model_name(source), flags=re.ASCII).lstrip(".+:@-")
    return name[:MAX_MODEL_NAME_BYTES] or "model"
