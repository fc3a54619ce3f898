"""Filling caches of latents: with an entry for each position, or one for each pool of them."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.history import trails
from lumabri.engine.run.batch import Batch
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, Latents, row_sum, softmax

Caches = Iterator[tuple[Latents, int, slice]]
"""As `Batch.conversations` gives them, each with the batch's entries already in it."""


class Entries:
    def __init__(self, w: Weights, dim: int, pool: int = 1) -> None:
        self.dim, self.half, self.pool = dim, w.half_cache, pool
        w.caches.append(self.new_cache().size)

    def new_cache(self) -> Latents:
        return Latents(self.dim, self.half, self.pool)

    def remember(self, x: Floats, batch: Batch) -> Caches:
        for cache, first, rows in batch.conversations(self.new_cache):
            cache.put(x[rows], first)
            yield cache, first, rows


class PooledEntries(Entries):
    """In each channel, an entry is a softmax's average over its pool of positions.

    `bias` is added to the softmax's logits, by place in the pool. With `overlap` there are twice
    the channels, and the first half of a pool's go to the next entry. `finish` gets new entries
    and the positions at which their pools begin.
    """

    def __init__(
        self,
        w: Weights,
        bias: Floats,
        overlap: bool = False,
        finish: Callable[[Floats, NDArray[np.int64]], Floats] = lambda entries, _: entries,
    ) -> None:
        pool, channels = bias.shape
        super().__init__(w, channels // (1 + overlap), pool)
        self.bias, self.overlap, self.finish = bias, overlap, finish
        self.trails = trails(w, (1 + overlap) * pool - 1, 2 * bias[0].nbytes)

    def remember(self, x: Floats, batch: Batch) -> Caches:
        """A row of `x` is a position's channels, and then their logits."""
        caches = batch.conversations(self.new_cache)
        for (trail, first, rows), (cache, *_) in zip(self.trails(batch), caches, strict=True):
            new = np.arange(first // self.pool, (first + rows.stop - rows.start) // self.pool)
            recent = trail.extend(x[rows], first, (first // self.pool - self.overlap) * self.pool)
            if new.size:
                pools = recent[: (new.size + self.overlap) * self.pool]
                entries = self._average(pools.reshape(-1, self.pool, 2, self.bias.shape[1]), new[0])
                cache.put(self.finish(entries, new * self.pool), new[0])
            yield cache, first, rows

    def _average(self, pools: Floats, index: int) -> Floats:
        values, logits = pools[:, :, 0], pools[:, :, 1] + self.bias
        if self.overlap:
            if index == 0:
                logits[0] = -np.inf  # no pool comes before the first
            values, logits = (
                np.concatenate([part[:-1, :, : self.dim], part[1:, :, self.dim :]], axis=1)
                for part in (values, logits)
            )
        return row_sum(softmax(logits.swapaxes(1, 2)) * values.swapaxes(1, 2))
