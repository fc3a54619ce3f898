"""The most memory that one model's conversations can take."""

from bisect import bisect_left
from collections.abc import Iterable

from lumabri.engine.generate.reply_job import SCORED_ROWS
from lumabri.engine.seams import EXACT_REWIND
from lumabri.engine.state_size import StateSize

_CACHED_CONVERSATIONS = 4  # The scheduler keeps this many, with one context between them.
_UNREAD_LOGIT_ROWS = 2 * EXACT_REWIND
_UNCHECKED_LOGIT_ROWS = 256  # These wait for the checks of peers' results, in all replies.
_UNCHECKED_SCORED_ROWS = 1024  # A prompt that is scored runs so far ahead of its checks.
_TOKEN_BYTES = 300  # A token's id, in several lists, and its text.
_LOGPROB_BYTES = 1000  # One alternative to a token, as an event and then in the response.


class Footprint:
    """Any thread may use it."""

    def __init__(self, size: StateSize, context: int, *, on_swarm: bool) -> None:
        self._size, self.context = size, context
        self._caches = size.caches(size.layers)
        self._bounded_caches = [cache for cache in self._caches if cache.most_steps]
        self._growing_caches = [cache for cache in self._caches if not cache.most_steps]
        self._unchecked_bytes = _UNCHECKED_LOGIT_ROWS * size.logit_row_bytes if on_swarm else 0
        # One pass's logits are being read while the next's are made.
        self._scored_rows = 3 * SCORED_ROWS + (_UNCHECKED_SCORED_ROWS if on_swarm else 0)
        self.follow_spans([size.layers] if on_swarm else [])  # A route may come to differ.

    def follow_spans(self, spans: Iterable[range]) -> None:
        """A chatter keeps the rows that enter and leave each span, to replay or check them."""
        edges = {edge for span in spans for edge in (span.start, span.stop)}
        self._tape_row_bytes = sum(map(self._size.carry_row_bytes, edges))

    def longest(self, budget_bytes: int, logprobs: int | None = None) -> int:
        """The most tokens, of a prompt and its reply together, that could ever fit."""
        lengths = range(1, self.context + 1)
        return bisect_left(
            lengths, True, key=lambda n: self.alone_bytes(n, logprobs) > budget_bytes
        )

    def alone_bytes(self, length: int, logprobs: int | None = None) -> int:
        """One reply, beside a cache that is full of conversations as long as it."""
        scores = self.score_bytes(length, logprobs)
        return self.reply_bytes(length, length) + scores + self.cache_bytes(length)

    def cache_bytes(self, length: int) -> int:
        """What replies share, when the cache is full of conversations so long."""
        each = min(length, -(-self.context // _CACHED_CONVERSATIONS))
        # However the context is divided between them, each may end in a page that is part full.
        growing = sum(cache.most_bytes(each) + cache.step_bytes for cache in self._growing_caches)
        bounded = sum(cache.most_bytes(length) for cache in self._bounded_caches)
        cached = growing + bounded + each * self._tape_row_bytes
        return _CACHED_CONVERSATIONS * cached + self._unchecked_bytes

    def reply_bytes(self, length: int, new: int) -> int:
        state = sum(cache.most_bytes(length) for cache in self._caches)
        rows = length * (self._tape_row_bytes + _TOKEN_BYTES)
        logits = min(new, _UNREAD_LOGIT_ROWS) * self._size.logit_row_bytes
        return state + rows + logits

    def token_bytes(self, count: int) -> int:
        return count * _TOKEN_BYTES

    def score_bytes(self, count: int, logprobs: int | None) -> int:
        return 0 if logprobs is None else count * (1 + logprobs) * _LOGPROB_BYTES

    def scoring_bytes(self, prompt: int) -> int:
        """The logits that exist at once while a prompt of so many tokens is scored."""
        return min(2 * prompt, self._scored_rows) * self._size.logit_row_bytes

    def paged_bytes(self, length: int) -> int:
        """What has become pages, of a reply so long. Layers on a peer may yet come back here."""
        length = 0 if self._tape_row_bytes else length
        return sum(cache.settled_bytes(length) for cache in self._caches)

    def shared_bytes(self) -> int:
        """What no reply owns and is not in pages, such as cached recurrences and tapes."""
        bounded = sum(cache.most_bytes(self.context) for cache in self._bounded_caches)
        cached = _CACHED_CONVERSATIONS * bounded + self.context * self._tape_row_bytes
        return cached + self._unchecked_bytes
