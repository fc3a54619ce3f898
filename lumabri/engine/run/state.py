"""What the layers on this machine remember of one conversation."""

import copy

from lumabri.engine.run.batch import BlockCache


class LocalState:
    def __init__(self) -> None:
        self.length = 0
        self.caches: dict[object, BlockCache] = {}

    @property
    def size_bytes(self) -> int:
        """An upper bound: what it shares with its forks counts in full."""
        return sum(cache.size_bytes for cache in self.caches.values())

    def rewind(self, length: int) -> None:
        if length < self.length:
            self.length = self._reach(length)
            for cache in self.caches.values():
                cache.truncate(self.length)

    def fork(self, length: int) -> "LocalState":
        """The two share the pages of the prefix, until one of them writes there."""
        twin = LocalState()
        if self._reach(min(length, self.length)):
            twin.length = self.length
            twin.caches = {block: copy.deepcopy(cache) for block, cache in self.caches.items()}
            twin.rewind(length)
        return twin

    def close(self) -> None:
        self.length, self.caches = 0, {}

    def _reach(self, length: int) -> int:
        """The furthest position that suits every cache."""
        while (least := min((c.reach(length) for c in self.caches.values()), default=0)) < length:
            length = least
        return length
