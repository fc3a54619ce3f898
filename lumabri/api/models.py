"""The models behind the API. They open on demand, and close when another needs their memory."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lumabri.api.bodies import Json
from lumabri.api.budget import MemoryBudget
from lumabri.api.errors import ApiError
from lumabri.api.open_model import OpenModel
from lumabri.api.sources import Source
from lumabri.engine.pack import Pack, is_expert_file, is_head_file
from lumabri.errors import LumabriError, Unavailable
from lumabri.limits import MAX_OPEN_MODELS
from lumabri.routine import Routine
from lumabri.settings import Settings
from lumabri.swarm.view import SwarmView
from lumabri.telemetry import Notice

log = logging.getLogger(__name__)

_NAMES_SHOWN = 12


class Models:
    """Any thread may use it. Only `start`, `refresh`, `resolve`, `use` and `close` wait."""

    def __init__(self, source: Source, settings: Settings, context: int | None) -> None:
        self.budget = MemoryBudget(settings)
        self.names: list[str] = []  # These were on offer when the source was last asked.
        self._source, self._settings, self._context = source, settings, context
        self._first_names: list[str] = []
        self._created = int(time.time())
        self._last_cards: dict[str, Json] = {}
        self._opening = threading.Lock()  # One model opens at a time.
        self._changed = threading.Condition()  # It guards `_open`, and each model's `users`.
        self._open: dict[str, OpenModel] = {}  # The least recently used is first.
        self._outdated: list[OpenModel] = []  # These finish their replies, and take no more.
        self._following, self._cannot_follow = Routine("versions"), Notice(log)

    def start(self) -> None:
        self.names = self._first_names = self._source.first_names()
        for name in reversed(self._first_names):
            with self.use(name):
                pass
        if not self.refresh():
            raise Unavailable("the swarm offers no model just now; try again shortly")
        if self._source.is_swarm:
            self._following.start(self._follow_versions)

    def refresh(self) -> list[str]:
        """Ask what is on offer. A model that is open stays listed, since it may still answer."""
        with suppress(Unavailable):
            offered = self._source.names()
            names = [*self._first_names, *offered, *self._open.copy()]
            self.names = list(dict.fromkeys(names)) or self.names
        return self.names

    def match(self, name: str) -> str | None:
        """Our name for the model that a request means. A hub id that ends in ours will do."""
        if not name:
            return next(iter(self._first_names), None)
        return next((ours for ours in (name, name.rpartition("/")[2]) if ours in self.names), None)

    def resolve(self, name: str) -> str:
        """As `match`, but it looks again for a model that is not known, and then refuses."""
        if not self.match(name):
            self.refresh()
        if ours := self.match(name):
            return ours
        shown = ", ".join(self.names[:_NAMES_SHOWN]) + ", …" * (len(self.names) > _NAMES_SHOWN)
        cause = f"the model {name[:100]!r} is not served here" if name else "no model is named"
        raise ApiError(404, f"{cause}; ask for {shown}", "model_not_found", "model")

    def card(self, name: str) -> Json:
        """What takes opening the model to know is null until it has been open."""
        if opened := self._open.get(name):
            return self._card_of(opened)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "lumabri"}
        unknown = dict.fromkeys(("family", "quant", "capabilities", "context_length"))
        return self._last_cards.get(name) or card | unknown

    @property
    def open_names(self) -> list[str]:
        return list(self._open.copy())

    def swarm_views(self) -> list[SwarmView]:
        views = []
        for name in self.open_names:
            with self.use_if_open(name, is_request=False) as opened:
                if opened and opened.model.swarm:
                    views.append(opened.model.swarm.view())
        return views

    @contextmanager
    def use_if_open(self, name: str, *, is_request: bool = True) -> Iterator[OpenModel | None]:
        """It stays open meanwhile."""
        with self._changed:
            if opened := self._open.get(name):
                opened.users += 1
                if is_request:
                    self._open[name] = self._open.pop(name)
        try:
            yield opened
        finally:
            if opened:
                self._let_go(opened)

    @contextmanager
    def use(self, name: str) -> Iterator[OpenModel]:
        with self._opening:
            opened = self._open.get(name) or self._load(name)
            with self._changed:
                self._open[name] = opened
                opened.users += 1
        try:
            yield opened
        finally:
            self._let_go(opened)

    def close(self) -> None:
        self._following.stop()
        for opened in (*self._open.copy().values(), *self._outdated):
            opened.close()
        self._source.close()

    def _follow_versions(self) -> None:
        """Requests go to the old version until the new one is open."""
        for name, opened in self._open.copy().items():
            try:
                if (swarm := opened.model.swarm) and swarm.is_outdated():
                    self._replace(name, opened)
            except LumabriError as error:
                if not self._following.stopped:
                    self._cannot_follow.say(f"cannot open the new version of {name} yet: {error}")
        for opened in [each for each in self._outdated if not each.users]:
            self._outdated.remove(opened)
            opened.close()

    def _replace(self, name: str, old: OpenModel) -> None:
        with self._opening:
            if self._open.get(name) is old:
                new = self._load(name)  # This closes the old one first, if both cannot fit.
                with self._changed:
                    self._outdated += [old] * (self._open.get(name) is old)
                    self._open[name] = new
                log.info("moved to a new version of %s", name)

    def _let_go(self, opened: OpenModel) -> None:
        with self._changed:
            opened.users -= 1
            self._changed.notify_all()

    def _load(self, name: str) -> OpenModel:
        weight_bytes = 0

        def make_room(pack: Pack) -> int:
            nonlocal weight_bytes
            context = self.budget.choose_context(
                pack, self._context, on_swarm=self._source.is_swarm
            )
            weight_bytes = sum(
                size
                for file, size in pack.store.sizes.items()
                if self._source.experts_run_here or not is_expert_file(file)
                if self._settings.draft_mode == "auto" or not is_head_file(file)
            )
            while self._open and self._open_bytes() + weight_bytes > self._weights_room_bytes():
                self._close_one()
            return context

        # A model takes what it finds free of a GPU's memory.
        while len(self._open) >= (1 if self._settings.device == "cuda" else MAX_OPEN_MODELS):
            self._close_one()
        model = self._source.open(name, make_room)
        log.info("opened %s, with a context of %d tokens", name, model.context)
        return OpenModel(model, weight_bytes)

    def _open_bytes(self) -> int:
        return sum(each.weight_bytes for each in (*self._open.copy().values(), *self._outdated))

    def _weights_room_bytes(self) -> int:
        if self._settings.ram_bytes is not None:
            return self._settings.ram_bytes
        return self.budget.spare_bytes - self.budget.size_bytes

    def _close_one(self) -> None:
        """A busy model takes no new request, and answers those that it has."""
        with self._changed:
            name = min(self._open, key=lambda name: self._open[name].users > 0)
            self._last_cards[name] = self._card_of(self._open[name])
            opened = self._open.pop(name)
            self._changed.wait_for(lambda: not opened.users)
        opened.close()
        log.info("closed %s, to make room for another model", name)

    def _card_of(self, opened: OpenModel) -> Json:
        model = opened.model
        card: Json = {"id": model.name, "object": "model", "created": self._created}
        card |= {"owned_by": "lumabri", "family": model.family, "quant": model.quant}
        can = model.prompts.abilities
        has = {"completion": True, "tools": can.call_tools, "thinking": can.reason}
        card["capabilities"] = [name for name in has if has[name]]
        return card | {"context_length": self.budget.longest(opened)}
