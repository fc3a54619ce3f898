"""The model of a chat, which `/model` can change."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Self

from lumabri.chat.models import ChatModel


class CurrentModel:
    """`opener` is given a model's name, or `None` for the one that the chat starts with."""

    model: ChatModel

    def __init__(self, opener: Callable[[str | None], AbstractContextManager[ChatModel]]) -> None:
        self._opener = opener
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self.switch(None)
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def switch(self, name: str | None) -> None:
        """The old model stays if the new one cannot be opened."""
        new = ExitStack()
        self.model = new.enter_context(self._opener(name))
        old, self._held = self._held, new
        old.close()

    def names(self) -> list[str]:
        if self.model.swarm is None:
            return [self.model.name]
        from lumabri.swarm.weights.versions import list_models

        return sorted({self.model.name, *list_models(self.model.swarm.directory)})
