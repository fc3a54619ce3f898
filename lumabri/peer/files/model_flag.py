"""What `--model` stands for: a folder to publish, and a name to publish it under."""

import re

from lumabri import kernels
from lumabri.engine.packing import ensure_pack, is_checkpoint, model_name
from lumabri.errors import BadInput
from lumabri.limits import MAX_MODEL_NAME_BYTES
from lumabri.settings import Settings, typed_path
from lumabri.store.folder import Folder
from lumabri.telemetry import Progress, no_progress


def model_folder(
    source: str,
    quant: str | None,
    settings: Settings,
    progress: Progress = no_progress,
    as_files: bool = False,
) -> Folder:
    """What `--model` publishes: the pack of a checkpoint or hub id, or else the folder itself."""
    path = typed_path(source)
    if not as_files and (quant or not path.is_dir() or is_checkpoint(path)):
        kernels.configure(settings.isa, settings.threads)
        try:
            path = ensure_pack(source, quant, settings.home, progress)
        except BadInput as error:
            if not is_checkpoint(path):
                raise
            raise BadInput(f"{error} (or serve it to other engines, with --as-files)") from None
    return Folder(path, settings.home, progress)


def default_name(source: str) -> str:
    """The last part of the folder's path or of the hub id."""
    path = typed_path(source).absolute()
    name = model_name(path.resolve() if path.name == ".." else path)
    name = re.sub(r"[^\w.+:@-]+", "-", name, flags=re.ASCII).lstrip(".+:@-")
    return name[:MAX_MODEL_NAME_BYTES] or "model"
