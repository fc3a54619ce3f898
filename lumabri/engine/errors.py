"""The errors that several parts of the engine raise."""

from lumabri.errors import BadInput, LumabriError


class ContextFull(BadInput):
    """The prompt leaves no room for a reply."""

    def __init__(self, length: str, context: int) -> None:
        super().__init__(
            f"the prompt has {length}, and the context holds {context} tokens; "
            "shorten the prompt, or ask for a longer context with --ctx"
        )


class ModelClosed(LumabriError):
    def __init__(self) -> None:
        super().__init__("the model is closed; load it again")
