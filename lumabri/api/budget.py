"""The memory that replies may take together, and the queue of those that wait for some.

A reply starts only if there is room for the longest that it may become, so none is ever stopped
for lack of memory. The pages that exist already are counted where they are made, in
`kernels.pages`. That covers the cache of prefixes, and counts a shared prefix once.
"""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from lumabri.api.errors import ApiError
from lumabri.engine.model import Model
from lumabri.engine.seams import EXACT_REWIND
from lumabri.errors import BadInput
from lumabri.kernels.pages import page_bytes_in_use
from lumabri.machine import spare_ram_bytes
from lumabri.settings import Settings
from lumabri.telemetry import Notice

log = logging.getLogger(__name__)

_CACHED_CONVERSATIONS = 4  # The scheduler keeps this many, with one context between them.
_UNREAD_LOGIT_ROWS = 2 * EXACT_REWIND
_UNCHECKED_LOGIT_ROWS = 256  # These wait for the checks of peers' results, in all replies.
_TOKEN_BYTES = 300  # A token's id, in several lists, and its text.
_LOGPROB_BYTES = 1000  # One alternative to a token, as an event and then in the response.
_RETRY_S = 0.02  # Room also appears when a prompt proves shared, or the cache drops one.


@dataclass(eq=False)
class Reservation:
    """One reply's share of the budget."""

    most_bytes: int
    max_new: int  # The reply must be no longer than this.
    length: int = 0  # The positions that its state is known to hold. Its owner keeps it current.


class MemoryBudget:
    """First come, first served. Only `reserve` and `longest` may be called off the loop."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._size = model, model.state_size()
        self._caches = self._size.caches(self._size.layers)
        self._bounded_caches = [cache for cache in self._caches if cache.most_steps]
        self._growing_caches = [cache for cache in self._caches if not cache.most_steps]
        unchecked_rows = _UNCHECKED_LOGIT_ROWS if model.swarm else 0
        self._unchecked_bytes = unchecked_rows * self._size.logit_row_bytes
        self._tape_row_bytes = 0
        self._follow_route()
        self._running: set[Reservation] = set()
        self._waiting: dict[Reservation, Callable[[], None]] = {}
        self._retry: asyncio.TimerHandle | None = None
        self._notice = Notice(log)

        full_bytes = self._alone_bytes(model.context)
        if settings.api_gb is None:
            # The other half is for weights, unless one full context needs it.
            spare_bytes = spare_ram_bytes(replace(settings, ram_gb=None))
            self.size_bytes = max(spare_bytes // 2, min(spare_bytes, full_bytes))
        else:
            self.size_bytes = int(settings.api_gb * 1e9)
        remedy = f"set LUMABRI_API_GB to {full_bytes * 1.01 / 1e9:.3g} for the whole context"
        if self.longest() < 2:
            raise BadInput(f"{self._describe()} is too small for any request; {remedy}")
        if self.longest() < model.context:
            log.warning("%s holds %d tokens; %s", self._describe(), self.longest(), remedy)

    def longest(self, logprobs: int | None = None) -> int:
        """The most tokens, of a prompt and its reply together, that could ever fit."""
        lengths = range(1, self._model.context + 1)
        return bisect_left(
            lengths, True, key=lambda n: self._alone_bytes(n, logprobs) > self.size_bytes
        )

    def reserve(self, prompt: int, max_new: int | None, logprobs: int | None) -> Reservation:
        """For a prompt of this many tokens. Without `max_new`, the reply may be as long as fits."""
        self._follow_route()
        longest = self.longest(logprobs)
        length = min(self._model.context, prompt + max_new) if max_new else max(longest, prompt + 1)
        if length > longest:
            raise ApiError(
                400,
                f"the prompt and its reply may take {length} tokens, and {self._describe()} holds "
                f"{longest}; shorten the prompt, lower max_tokens, or raise LUMABRI_API_GB",
                "context_length_exceeded",
            )
        return Reservation(self._reply_bytes(length, length - prompt, logprobs), length - prompt)

    def enqueue(self, reservation: Reservation, start: Callable[[], None]) -> None:
        """Call `start` once there is room, which may be now."""
        self._waiting[reservation] = start
        self._admit()

    def release(self, reservation: Reservation) -> None:
        """Whether it runs, waits, or has been released already."""
        self._running.discard(reservation)
        self._waiting.pop(reservation, None)
        self._admit()

    def describe(self) -> dict[str, int]:
        return {
            "budget_bytes": self.size_bytes,
            "taken_bytes": self._taken_bytes(),
            "waiting": len(self._waiting),
        }

    def _admit(self) -> None:
        if self._retry:
            self._retry.cancel()
        for reservation in list(self._waiting):
            # Alone, any reservation fits, or it would not have been made.
            if self._running and self._taken_bytes() + reservation.most_bytes > self.size_bytes:
                break
            self._running.add(reservation)
            self._waiting.pop(reservation)()
        if self._waiting:
            self._notice.say(
                f"requests wait their turn in {self._describe()}; to run more at once, "
                "lower their max_tokens or raise LUMABRI_API_GB"
            )
            self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self._admit)

    def _taken_bytes(self) -> int:
        """What is in use, and what the running replies may add to it."""
        promised = sum(
            reservation.most_bytes - self._paged_bytes(reservation) for reservation in self._running
        )
        # Cached conversations also hold recurrences and tapes, which are not in pages.
        bounded = sum(cache.most_bytes(self._model.context) for cache in self._bounded_caches)
        cached = _CACHED_CONVERSATIONS * bounded + self._model.context * self._tape_row_bytes
        return page_bytes_in_use() + promised + cached + self._unchecked_bytes

    def _paged_bytes(self, reservation: Reservation) -> int:
        """What has become pages, of a reservation. Layers on a peer may yet come back here."""
        length = 0 if self._tape_row_bytes else reservation.length
        return sum(cache.settled_bytes(length) for cache in self._caches)

    def _alone_bytes(self, length: int, logprobs: int | None = None) -> int:
        """One reply, beside a cache that is full of conversations as long as it."""
        each = min(length, -(-self._model.context // _CACHED_CONVERSATIONS))
        # However the context is divided between them, each may end in a page that is part full.
        growing = sum(cache.most_bytes(each) + cache.step_bytes for cache in self._growing_caches)
        bounded = sum(cache.most_bytes(length) for cache in self._bounded_caches)
        cached = growing + bounded + each * self._tape_row_bytes
        shared = _CACHED_CONVERSATIONS * cached + self._unchecked_bytes
        return self._reply_bytes(length, length, logprobs) + shared

    def _reply_bytes(self, length: int, new: int, logprobs: int | None) -> int:
        state = sum(cache.most_bytes(length) for cache in self._caches)
        rows = length * (self._tape_row_bytes + _TOKEN_BYTES)
        logits = min(new, _UNREAD_LOGIT_ROWS) * self._size.logit_row_bytes
        scores = 0 if logprobs is None else new * (1 + logprobs) * _LOGPROB_BYTES
        return state + rows + logits + scores

    def _follow_route(self) -> None:
        """A chatter keeps the rows that enter and leave each span, to replay or check them."""
        route = self._model.swarm.view().route if self._model.swarm else ()
        spans = [leg for leg in route if leg.peer is not None]
        edges = {edge for leg in spans for edge in (leg.first, leg.last + 1)}
        self._tape_row_bytes = sum(map(self._size.carry_row_bytes, edges))

    def _describe(self) -> str:
        return f"the API's memory budget of {self.size_bytes / 1e9:.3g} GB"
