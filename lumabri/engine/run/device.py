"""Opens this machine's workers: the processor, or a GPU with the processor behind it."""

import logging
from contextlib import ExitStack, closing

from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import QUANTS
from lumabri.engine.run.device_experts import DeviceExperts
from lumabri.engine.run.device_products import DeviceProducts
from lumabri.engine.run.expert_ram import RamBudget
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import Workers
from lumabri.engine.run.vram_budget import divide_vram, spare_vram_bytes
from lumabri.kernels.cuda import check_format, open_card
from lumabri.settings import Settings

log = logging.getLogger(__name__)


class OwnWorkers(Workers):
    """This machine's, which their opener closes."""

    experts: LocalExperts | DeviceExperts
    products: DeviceProducts | None

    def close(self) -> None:
        if self.products:
            self.products.close()
        self.experts.close()


def open_workers(
    pack: Pack, settings: Settings, ram_bytes: RamBudget, dense_bytes: int | None = None
) -> OwnWorkers:
    """Both seams, on the device that the settings name. `ram_bytes` is the experts' budget.

    A machine that has set RAM aside for only some dense weights gives that as `dense_bytes`. What
    those leave when they move to VRAM goes to the experts.
    """
    for_dense, for_experts = divide_vram(pack, settings, dense_bytes)
    if settings.device == "cpu":
        return OwnWorkers(LocalExperts(pack, ram_bytes))

    card, expert_bytes = open_card(), pack.experts.shape.size_bytes
    check_format(pack.experts.shape.format)
    if dense_bytes is not None and isinstance(ram_bytes, int):
        ram_bytes += for_dense
    with ExitStack() as on_failure:
        products = None
        if for_dense:
            products = on_failure.enter_context(closing(DeviceProducts(pack, card, for_dense)))
        if products and for_experts < expert_bytes:
            workers = OwnWorkers(LocalExperts(pack, ram_bytes), products)
        else:
            workers = OwnWorkers(DeviceExperts(pack, card, for_experts, ram_bytes), products)
        on_failure.pop_all()
    log.warning(
        "--device cuda is experimental; the %s passed the known-answer test, and has room for "
        "%.2f GB of dense weights and %d experts",
        card.name,
        for_dense / 1e9,
        for_experts // expert_bytes,
    )
    return workers


def check_device(settings: Settings, quant: str | None) -> None:
    """Packing and fetching may take hours, so refuse before them what would fail after."""
    if settings.device == "cuda" and (formats := QUANTS.get((quant or "").lower())):
        _, of_experts = formats
        check_format(of_experts)
    spare_vram_bytes(settings)
