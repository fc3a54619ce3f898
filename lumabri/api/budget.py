"""The memory that the replies of all models may take together, and the queue for it.

A reply starts with room for its prompt and a little more, and is given more as it fills that. If
none can go on, the youngest gives up its state and waits again, so none ever fails for lack of
memory. The pages that exist already are counted where they are made, in `kernels.pages`. That
covers the cache of prefixes, and counts a shared prefix once.
"""

import asyncio
import logging
import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from lumabri.api.choices import Choices
from lumabri.api.errors import ApiError
from lumabri.api.open_model import OpenModel
from lumabri.engine.context import LEAST_CONTEXT, context_bytes, fitting_context
from lumabri.engine.footprint import Footprint
from lumabri.engine.generate.room import Room
from lumabri.engine.pack import Pack
from lumabri.engine.seams import EXACT_REWIND
from lumabri.engine.state_size import StateSize
from lumabri.errors import BadInput
from lumabri.kernels.pages import page_bytes_in_use
from lumabri.machine import spare_ram_bytes
from lumabri.settings import Settings
from lumabri.telemetry import Notice

log = logging.getLogger(__name__)

_STEP_TOKENS = 512
_MOST_AT_ONCE = 8  # Of one request's replies, so many may share a batch.
_LOOK_S = 0.02  # Nobody says when a reply grows, a prompt proves shared, or the cache drops one.


@dataclass(eq=False)
class Reservation:
    """One request's share of the budget. Its replies must keep within `room` and `whole_length`."""

    model: OpenModel
    choices: Choices
    whole_length: int
    at_once: int  # So many of its replies may run together.
    length: int = 0  # It covers so many tokens, of the prompt and the reply.
    most_bytes: int = 0
    room: Room = field(default_factory=Room)

    @property
    def wants_more(self) -> bool:
        return 0 < self.room.allowed < self.room.filled + _STEP_TOKENS // 2

    @property
    def is_held_back(self) -> bool:
        return 0 < self.room.allowed <= self.room.filled

    def longer(self) -> tuple[int, int]:
        """The next `length` and `most_bytes`. Scores, or replies that run together, get all."""
        length = self.whole_length
        if self.choices.options.get("logprobs") is None and self.at_once == 1:
            length = min(length, max(self.length, self.choices.longest_prompt) + _STEP_TOKENS)
        return length, self.choices.most_bytes(self.model.footprint, length, self.at_once)

    def grow(self) -> None:
        self.length, self.most_bytes = self.longer()
        is_whole = self.length == self.whole_length
        self.room.allowed = math.inf if is_whole else self.length - EXACT_REWIND  # A draft fits.


class MemoryBudget:
    """First come, first served. `enqueue`, `release` and `describe` are for the loop alone."""

    def __init__(self, settings: Settings) -> None:
        self.spare_bytes = spare_ram_bytes(replace(settings, ram_gb=None))
        self._is_fixed = settings.api_gb is not None
        half_bytes = self.spare_bytes // 2  # The other half is for weights.
        self.size_bytes = half_bytes if settings.api_gb is None else int(settings.api_gb * 1e9)
        self._running: list[Reservation] = []  # The oldest is first.
        self._waiting: dict[Reservation, Callable[[], None]] = {}
        self._in_memory: set[OpenModel] = set()  # These may hold conversations.
        self._next_look: asyncio.TimerHandle | None = None
        self._notice = Notice(log)

    def choose_context(self, pack: Pack, asked: int | None, *, on_swarm: bool) -> int:
        """What was asked for, or else the model's own as far as the budget goes."""
        size = StateSize(pack)

        def need_bytes(context: int) -> int:
            return context_bytes(size, context, on_swarm=on_swarm)

        if not self._is_fixed:
            least_bytes = need_bytes(min(asked or LEAST_CONTEXT, pack.max_context))
            self.size_bytes = max(self.size_bytes, min(self.spare_bytes, least_bytes))
        whole = min(asked or pack.max_context, pack.max_context)
        if asked:
            held = Footprint(size, whole, on_swarm=on_swarm).longest(self.size_bytes)
        else:
            held = fitting_context(size, whole, self.size_bytes, on_swarm=on_swarm)
        whole_gb = need_bytes(whole) * 1.01 / 1e9
        remedy = f"set LUMABRI_API_GB to {whole_gb:.3g} for the whole context of {whole}"
        if held < 2:
            raise BadInput(f"{self._describe()} is too small for any request; {remedy}")
        if held < whole:
            log.warning("%s holds %d tokens; %s", self._describe(), held, remedy)
        return asked or held

    def longest(self, model: OpenModel, logprobs: int | None = None) -> int:
        return model.footprint.longest(self.size_bytes, logprobs)

    def reserve(self, model: OpenModel, choices: Choices) -> Reservation:
        """Without `max_new`, a reply may be as long as fits."""
        model.follow_route()
        footprint, context = model.footprint, model.model.context

        def need_bytes(length: int, at_once: int = 1) -> int:
            return choices.most_bytes(footprint, length, at_once) + footprint.cache_bytes(length)

        lengths = range(1, self.longest(model, choices.options.get("logprobs")) + 1)
        longest = bisect_right(lengths, self.size_bytes, key=need_bytes)
        prompt, max_new = choices.longest_prompt, choices.options.get("max_new")
        length = max(longest, prompt + 1) if max_new is None else min(context, prompt + max_new)
        if length > longest:
            fewer = " ask for fewer replies," if len(choices) > 1 else ""
            raise ApiError(
                400,
                f"the prompt and its reply may take {length} tokens, and {self._describe()} holds "
                f"{longest};{fewer} shorten the prompt, lower max_tokens, or raise LUMABRI_API_GB",
                "context_length_exceeded",
            )
        # Replies that run together are given all their room first, so they leave half to others.
        counts = range(2, min(len(choices), _MOST_AT_ONCE) + 1)
        at_once = 1 + bisect_right(counts, self.size_bytes // 2, key=partial(need_bytes, length))
        return Reservation(model, choices, length, at_once)

    def enqueue(self, reservation: Reservation, start: Callable[[], None]) -> None:
        """Call `start` once there is room, which may be now."""
        self._waiting[reservation] = start
        self._share_out()

    def release(self, reservation: Reservation) -> None:
        """Whether it runs, waits, or has been released already."""
        self._running = [each for each in self._running if each is not reservation]
        self._waiting.pop(reservation, None)
        self._share_out()

    def describe(self) -> dict[str, int]:
        return {
            "budget_bytes": self.size_bytes,
            "taken_bytes": self._taken_bytes(),
            "tokens": sum(each.room.filled for each in self._running),
            "waiting": len(self._waiting),
        }

    def _share_out(self) -> None:
        if self._next_look:
            self._next_look.cancel()
        self._in_memory = {model for model in self._in_memory if not model.is_closed}
        self._requeue_set_aside()
        if self._grow_running():
            self._start_waiting()
        if self._waiting:
            self._notice.say(
                f"requests wait their turn in {self._describe()}; "
                "to run more at once, raise LUMABRI_API_GB"
            )
        if self._waiting or any(each.room.allowed < math.inf for each in self._running):
            self._next_look = asyncio.get_running_loop().call_later(_LOOK_S, self._share_out)

    def _requeue_set_aside(self) -> None:
        """One that has given up its state goes to the head of the queue."""
        for reservation in list(self._running):
            if not (reservation.room.allowed or reservation.room.filled):
                self._running.remove(reservation)
                reservation.most_bytes = 0
                self._waiting = {reservation: lambda: None, **self._waiting}

    def _grow_running(self) -> bool:
        """Returns whether all have the room that they want."""
        for reservation in (each for each in self._running if each.wants_more):
            if not self._make_room(reservation):
                if len(self._running) > 1 and all(each.is_held_back for each in self._running):
                    self._running[-1].room.allowed = 0
                return False
            reservation.grow()
        return True

    def _start_waiting(self) -> None:
        while self._waiting and self._make_room(reservation := next(iter(self._waiting))):
            reservation.grow()
            self._running.append(reservation)
            self._waiting.pop(reservation)()

    def _make_room(self, reservation: Reservation) -> bool:
        """Whether it may grow. For that, models at rest forget their cached conversations."""
        self._in_memory.add(reservation.model)
        left_bytes = self.size_bytes - (reservation.longer()[1] - reservation.most_bytes)
        busy = {each.model for each in (*self._running, reservation)}
        for model in self._in_memory - busy:
            if self._taken_bytes() > left_bytes and model.model.forget():
                self._in_memory.remove(model)
        # Alone, any reservation fits, or it would not have been made.
        is_alone = self._running in ([], [reservation]) and self._in_memory == busy
        return is_alone or self._taken_bytes() <= left_bytes

    def _taken_bytes(self) -> int:
        """What is in use, and what the running replies may add to it."""
        promised = sum(
            each.most_bytes - each.model.footprint.paged_bytes(each.room.filled)
            for each in self._running
        )
        shared = sum(model.footprint.shared_bytes() for model in self._in_memory)
        return page_bytes_in_use() + promised + shared

    def _describe(self) -> str:
        return f"the API's memory budget of {self.size_bytes / 1e9:.3g} GB"
