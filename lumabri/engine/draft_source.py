"""Opens the model that the `draft` setting names, and checks that it suits the main one."""

from contextlib import ExitStack, closing

from lumabri.engine.generate.drafts.drafter import DraftSource
from lumabri.engine.generate.drafts.model import DraftModel
from lumabri.engine.pack import Pack
from lumabri.engine.packing import ensure_pack, model_name
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.vocabulary import Vocabulary
from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.telemetry import Progress


def open_draft_source(
    main: Pack,
    vocabulary: Vocabulary,
    context: int,
    settings: Settings,
    progress: Progress,
    stack: ExitStack,
) -> DraftSource | None:
    """There is none if guesses come from lookup alone. `stack` closes it."""
    if settings.draft_mode != "model":
        return None
    folder = ensure_pack(settings.draft, None, settings.home, progress)
    pack = Pack(stack.enter_context(closing(Folder(folder, settings.home, progress=progress))))
    with closing(ChatFormat(pack.store, pack.family_name, pack.config)) as text:
        tokens = range(min(main.vocab_size, pack.vocab_size))
        _check_vocabulary(model_name(settings.draft), text.vocabulary, vocabulary, tokens)
    experts = stack.enter_context(closing(LocalExperts(pack)))
    return DraftModel(pack, LocalLayers(pack, experts), context, main.vocab_size)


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
