"""Bringing a swarm's draft head to the chatter, while replies go on without it."""

import logging
import math
import shutil
from collections import deque
from collections.abc import Callable, Sequence

from lumabri.errors import LumabriError, Unavailable
from lumabri.routine import Routine
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.trust.manifest import BLOCK_BYTES

log = logging.getLogger(__name__)

_STEP_BYTES = 8 * BLOCK_BYTES  # That is one call, so the mirror's other streams stay free.
_RETRY_S = 10.0
_CLOSING_S = 1.0  # A step that waits for a silent peer ends only when the mirror closes.


class HeadFetch:
    """Fetches and checks `files`, and then calls `load`, on a thread of its own."""

    def __init__(self, mirror: Mirror, files: Sequence[Extent], load: Callable[[], None]) -> None:
        self._mirror, self._load = mirror, load
        self._due = deque(
            Extent(file, offset, min(_STEP_BYTES, size - offset))
            for file, _, size in files
            for offset in range(0, size, _STEP_BYTES)
        )
        self._routine = Routine("head fetch")

    def fits_on_disk(self, cap_gb: float | None) -> bool:
        """It may take half of what is free, or of the cache's cap."""
        missing_bytes = sum(step.size for step in self._due if not self._mirror.has(step))
        free_bytes = shutil.disk_usage(self._mirror.folder).free
        return 2 * missing_bytes <= min(free_bytes, math.inf if cap_gb is None else cap_gb * 1e9)

    def start(self) -> None:
        self._routine.start(self._step)

    def close(self) -> None:
        self._routine.stop(wait=True, timeout_s=_CLOSING_S)

    def _step(self) -> float:
        try:
            if self._due:
                self._mirror.fetch_quietly(self._due[0])
                self._mirror.check(self._due[0])
                self._due.popleft()
                return 0
            self._load()
        except Unavailable as error:
            log.info("the draft head cannot be fetched yet: %s", error)
            return _RETRY_S
        except LumabriError as error:
            if not self._routine.stopped:
                log.warning("the draft head is not used: %s", error)
        self._routine.stop()
        return 0
