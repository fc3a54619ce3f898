"""The voice of a chat, which `/model` can change."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Self

from lumabri.chat.voice import Voice


class Speaker:
    """`opener` is given a model's name, or `None` for the one that the chat starts with."""

    voice: Voice

    def __init__(self, opener: Callable[[str | None], AbstractContextManager[Voice]]) -> None:
        self._opener = opener
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self.switch(None)
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def switch(self, name: str | None) -> None:
        """The old voice stays if the new one cannot be opened."""
        new = ExitStack()
        self.voice = new.enter_context(self._opener(name))
        old, self._held = self._held, new
        old.close()

    def names(self) -> list[str]:
        if self.voice.swarm is None:
            return [self.voice.name]
        from lumabri.swarm.weights.versions import list_models

        return sorted({self.voice.name, *list_models(self.voice.swarm.directory)})
