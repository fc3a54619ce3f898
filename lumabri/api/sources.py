"""Where the API's models come from: folders on this machine, or a swarm."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Protocol

import lumabri
from lumabri import kernels
from lumabri.engine.model import Model
from lumabri.engine.pack import Pack
from lumabri.engine.packing import model_name
from lumabri.errors import BadInput, Unavailable
from lumabri.settings import Settings, typed_path
from lumabri.swarm.connect import open_swarm
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.versions import Trust, list_models
from lumabri.telemetry import Progress

_NAMED = re.compile(r"(\w[\w.:/-]{0,127})=(.+)", re.ASCII)


class Source(Protocol):
    """Any thread may call its methods, and they may wait."""

    is_swarm: bool
    experts_run_here: bool

    def first_names(self) -> list[str]:
        """The models to open at the start. The first is for requests that name none."""

    def names(self) -> list[str]: ...

    def open(self, name: str, choose_context: Callable[[Pack], int]) -> Model: ...

    def close(self) -> None: ...


class LocalSource:
    """Each of `flags` is what `lumabri.load` takes, after `NAME=` if it is to have that name."""

    is_swarm, experts_run_here = False, True

    def __init__(
        self, flags: Sequence[str], quant: str | None, settings: Settings, progress: Progress
    ) -> None:
        self._quant, self._settings, self._progress = quant, settings, progress
        self._places: dict[str, str] = {}
        for name, place in map(_name_and_place, flags):
            if self._places.setdefault(name, place) != place:
                raise BadInput(f"two models are called {name}; name one with --local NAME={place}")

    def first_names(self) -> list[str]:
        """All, so that a wrong folder shows at once, and no request waits for packing."""
        return self.names()

    def names(self) -> list[str]:
        return list(self._places)

    def open(self, name: str, choose_context: Callable[[Pack], int]) -> Model:
        model = lumabri.load(
            self._places[name],
            self._quant,
            context=choose_context,
            settings=self._settings,
            progress=self._progress,
        )
        model.name = name
        return model

    def close(self) -> None:
        """Each model is closed by whoever opened it."""


class SwarmSource:
    """The model in `settings`, or else all on offer. They share a directory of peers, and bans."""

    is_swarm = True

    def __init__(
        self, settings: Settings, experts: str, spans: str | None, progress: Progress
    ) -> None:
        self.experts_run_here = experts == "local"
        self._settings, self._progress = settings, progress
        self._experts, self._spans = experts, spans
        kernels.configure(settings.isa, settings.threads)
        self._directory = Directory(settings)

    def first_names(self) -> list[str]:
        """The model that a chat would take. If it would have to ask which, none."""
        if self._settings.model:
            return self.names()
        try:
            return [Trust(self._directory, self._settings).choose(None).name]
        except (BadInput, Unavailable):
            if not self.names():
                raise
            return []

    def names(self) -> list[str]:
        return [self._settings.model] if self._settings.model else list_models(self._directory)

    def open(self, name: str, choose_context: Callable[[Pack], int]) -> Model:
        settings, choose_once = replace(self._settings, model=name), cache(choose_context)
        swarm = open_swarm(
            settings,
            experts=self._experts,
            spans=self._spans,
            progress=self._progress,
            directory=self._directory,
            make_room=choose_once,
        )
        return Model.on_swarm(swarm, settings, choose_once(swarm.pack), self._progress)

    def close(self) -> None:
        self._directory.close()


def _name_and_place(flag: str) -> tuple[str, str]:
    if (named := _NAMED.fullmatch(flag)) and not typed_path(flag).exists():
        return named[1], named[2]
    return model_name(flag), flag
