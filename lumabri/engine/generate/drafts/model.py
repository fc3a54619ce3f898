"""Guessing with a quicker model that has the same vocabulary."""

import threading
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from lumabri.engine.generate.drafts.drafter import LEAST_MODEL_CHANCE, Draw, Odds, Outlook
from lumabri.engine.generate.prefixes import Prefix, Prefixes
from lumabri.engine.pack import Pack
from lumabri.engine.seams import Carry, Feed, Layers, State
from lumabri.errors import BadInput
from lumabri.kernels import Floats

_CATCH_UP_ROWS = 32  # Replies wait while it runs, so it reads a conversation in small steps.
_PRIOR_CHANCE = 0.75


class DraftModel:
    """A `DraftSource`. Its `layers` run on this machine."""

    def __init__(self, pack: Pack, layers: Layers, context: int, vocab_size: int) -> None:
        """`context` and `vocab_size` are those of the model that it guesses for."""
        self.context, self.vocab_size = min(context, pack.max_context), pack.vocab_size
        self._ends, self._layers, self._logit_count = pack.ends(), layers, vocab_size
        self._prefixes, self._lock = Prefixes(layers, self.context), threading.Lock()
        self._recent_s: deque[float] = deque(maxlen=7)
        # The first brings most weights into RAM, so that no reply pays for it. The rest are timed.
        for ids in (range(0, self.vocab_size, self.vocab_size // _CATCH_UP_ROWS + 1), [0], [0]):
            self.logits(layers.open(), ids)

    @property
    def guess_s(self) -> float:
        return min(self._recent_s)

    def begin(self, ids: list[int], cache_key: str | None, draw: Draw) -> "_ModelDrafter":
        with self._lock:
            state = self._prefixes.take(ids, cache_key, ())
        assert state
        return _ModelDrafter(self, Prefix(ids[: state.length], cache_key, state), draw)

    def keep(self, prefix: Prefix) -> None:
        with self._lock:
            self._prefixes.keep(prefix)

    def forget(self) -> None:
        with self._lock:
            self._prefixes.clear()

    def logits(self, state: State, ids: Sequence[int]) -> Floats:
        """Those after the last id. The two models may pad their vocabularies differently."""
        began, embedded = time.perf_counter(), self._ends.embed(np.array(ids, np.int32))
        carry = self._layers.start(embedded, [Feed(state, len(ids))], lambda: None)()
        assert carry
        row = self._ends.logits({name: array[-1:] for name, array in carry.items()})[0]
        if len(ids) == 1:
            self._recent_s.append(time.perf_counter() - began)
        if not np.isfinite(row).all():
            raise BadInput("the draft model produced a non-finite logit")
        padding = max(self._logit_count - len(row), 0)
        return np.concatenate([row[: self._logit_count], np.full(padding, row.min())])


class _ModelDrafter:
    least_chance = LEAST_MODEL_CHANCE

    def __init__(self, model: DraftModel, seen: Prefix, draw: Draw) -> None:
        self._model, self._seen, self._draw = model, seen, draw
        self._agreed = len(seen.ids)  # So many of the ids that it has seen are surely the reply's.
        self._odds, self._has_failed = Odds(), False

    def observe(self, first: int, rows: Carry) -> None: ...

    def outlook(self, ids: Sequence[int], guesses: Sequence[int]) -> Outlook:
        if self._has_failed or len(ids) + len(guesses) > self._model.context:
            return Outlook(0)
        return Outlook(self._odds.chance(_PRIOR_CHANCE), self._model.guess_s)

    def guess(self, ids: Sequence[int], guesses: Sequence[int]) -> int | None:
        text, (seen, _, state) = [*ids, *guesses], self._seen
        most = min(len(seen), len(text) - 1)
        state.rewind(next((i for i in range(self._agreed, most) if seen[i] != text[i]), most))
        due = text[state.length : state.length + _CATCH_UP_ROWS]
        del seen[state.length :]
        try:
            # An id in the other model's padding has no row here, and any will do for a guess.
            logits = self._model.logits(state, [min(i, self._model.vocab_size - 1) for i in due])
        except BadInput:  # A draft that overflows must not end the reply.
            self._has_failed = True
            return None
        seen += due
        self._agreed = min(len(seen), len(ids))
        return self._draw(logits, text) if len(seen) == len(text) else None

    def read_ahead(self, ids: Sequence[int]) -> bool:
        if is_behind := len(self._seen.ids) < len(ids) and self.outlook(ids, ()).chance > 0:
            self.guess(ids, ())
        return is_behind

    def score(self, is_right: bool | None) -> None:
        self._odds.record(is_right)

    def close(self) -> None:
        seen = self._seen
        if self._has_failed or seen.cache_key is None or seen.state.length != len(seen.ids):
            seen.state.close()
        else:
            self._model.keep(seen)
