"""Opens what the `draft` setting asks for: the model's own head, or a second model."""

import logging
from contextlib import ExitStack, closing

from lumabri.engine.generate.drafts.drafter import DraftSource
from lumabri.engine.generate.drafts.head import DraftHead
from lumabri.engine.generate.drafts.model import DraftModel
from lumabri.engine.head_fetch import HeadFetch
from lumabri.engine.pack import Pack
from lumabri.engine.packing import ensure_pack, model_name
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Products
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.vocabulary import Vocabulary
from lumabri.errors import BadInput, LumabriError
from lumabri.machine import available_ram_bytes, spare_ram_bytes
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.store.mirror import Mirror
from lumabri.telemetry import Progress

log = logging.getLogger(__name__)


def open_draft_source(
    main: Pack,
    products: Products | None,
    vocabulary: Vocabulary,
    context: int,
    settings: Settings,
    progress: Progress,
    stack: ExitStack,
) -> DraftSource | None:
    """There is none if guesses come from lookup alone. `stack` closes it."""
    if settings.draft_mode == "auto" and main.head:
        return _open_head(main, products, context, settings, stack)
    if settings.draft_mode != "model":
        return None
    folder = ensure_pack(settings.draft, None, settings.home, progress)
    pack = Pack(stack.enter_context(closing(Folder(folder, settings.home, progress=progress))))
    with closing(ChatFormat(pack.store, pack.family_name, pack.config)) as text:
        tokens = range(min(main.vocab_size, pack.vocab_size))
        _check_vocabulary(model_name(settings.draft), text.vocabulary, vocabulary, tokens)
    experts = stack.enter_context(closing(LocalExperts(pack)))
    return DraftModel(pack, LocalLayers(pack, experts), context, main.vocab_size)


def _open_head(
    pack: Pack, products: Products | None, context: int, settings: Settings, stack: ExitStack
) -> DraftHead | None:
    """A head may take half of the spare RAM."""
    assert pack.head
    experts = LocalExperts(pack, layout=pack.head.experts) if pack.head.experts else None
    files, store, head = (
        pack.head_extents(),
        pack.store,
        DraftHead(pack, experts, context, products),
    )
    size_bytes = sum(file.size for file in files)
    if 2 * size_bytes > spare_ram_bytes(settings):
        log.info("the draft head is not used: its %.1f GB do not fit in RAM", size_bytes / 1e9)
        return None
    if isinstance(store, Mirror):
        fetch = stack.enter_context(closing(HeadFetch(store, files, head.load)))
        if not fetch.fits_on_disk(settings.cache_gb):
            log.info("the draft head is not used: its %.1f GB do not fit on disk", size_bytes / 1e9)
            return None
        fetch.start()
        return head
    ram_bytes = available_ram_bytes() if settings.ram_bytes is None else settings.ram_bytes
    if sum(store.sizes.values()) > ram_bytes:
        log.info("the draft head is not used: the model's experts need all the RAM that there is")
        return None
    try:
        head.load()
    except LumabriError as error:
        log.warning("the draft head is not used: %s", error)
        return None
    return head


def _check_vocabulary(name: str, its: Vocabulary, ours: Vocabulary, tokens: range) -> None:
    """Models of one series may differ in their padding, and in a few control tokens."""
    controls = its.spellings.keys() | ours.spellings.keys()
    for token in tokens:
        if token not in controls and its.piece(token) != ours.piece(token):
            draft, main = (v.piece(token).decode(errors="replace") for v in (its, ours))
            raise BadInput(
                f"the draft model {name} has another vocabulary: its token {token} is "
                f"{draft!r:.40}, not {main!r:.40}; choose a model of the same series for --draft"
            )
