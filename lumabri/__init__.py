"""Run Mixture-of-Experts models on a swarm, with the same bits as on one machine.

Every command imports this module, so it imports the engine only when a model is opened.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from lumabri.errors import BadInput, LumabriError, Tainted, Unavailable
from lumabri.settings import Settings
from lumabri.telemetry import Progress, no_progress

if TYPE_CHECKING:
    from lumabri.engine.model import Model
    from lumabri.engine.pack import Pack

__all__ = ["BadInput", "LumabriError", "Settings", "Tainted", "Unavailable", "connect", "load"]


def load(
    source: str | os.PathLike[str],
    quant: str | None = None,
    *,
    device: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    context: "int | Callable[[Pack], int] | None" = None,
    settings: Settings | None = None,
    progress: Progress = no_progress,
) -> "Model":
    """Open a checkpoint's folder, a hub id or a pack on this machine, packing it on first use."""
    from lumabri import kernels
    from lumabri.engine.model import Model
    from lumabri.engine.pack import Pack
    from lumabri.engine.packing import ensure_pack, model_name
    from lumabri.engine.run.device import check_device, open_workers
    from lumabri.engine.run.expert_ram import divide_ram
    from lumabri.engine.run.layers import LocalLayers
    from lumabri.store.folder import Folder

    settings = settings or Settings.load()
    settings = replace(settings, device=(device or settings.device).lower())
    settings = replace(settings, draft=os.fspath(draft or settings.draft))
    kernels.configure(settings.isa, settings.threads)
    check_device(settings, quant)
    folder = ensure_pack(os.fspath(source), quant, settings.home, progress)
    with ExitStack() as stack:
        pack = Pack(stack.enter_context(closing(Folder(folder, settings.home, progress=progress))))
        if callable(context):  # It may close other models, and so comes before RAM is counted.
            context = context(pack)
        ram = divide_ram(pack, settings)
        experts, products = stack.enter_context(closing(open_workers(pack, settings, ram.budget)))
        layers = stack.enter_context(closing(LocalLayers(pack, experts, products=products)))
        name = model_name(os.fspath(source))
        opened = ExitStack()
        model = Model(
            name,
            pack,
            layers,
            settings,
            context=context,
            release=opened.close,
            progress=progress,
            pass_rows=ram.pass_rows,
            products=products,
        )
        opened.push(stack.pop_all())
        return model


def connect(
    tracker: str | None = None,
    model: str | None = None,
    *,
    experts: str = "auto",
    spans: str | None = None,
    device: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    context: int | None = None,
    settings: Settings | None = None,
    progress: Progress = no_progress,
) -> "Model":
    """Open a swarm's model. `tracker` is an address or an invitation."""
    from lumabri import kernels
    from lumabri.engine.model import Model
    from lumabri.swarm.connect import open_swarm

    settings = settings or Settings.load()
    settings = replace(settings, tracker=tracker or settings.tracker, model=model or settings.model)
    settings = replace(settings, device=(device or settings.device).lower())
    settings = replace(settings, draft=os.fspath(draft or settings.draft))
    kernels.configure(settings.isa, settings.threads)
    swarm = open_swarm(settings, experts=experts, spans=spans, progress=progress)
    return Model.on_swarm(swarm, settings, context, progress)
