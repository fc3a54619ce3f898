"""Finished responses, kept in memory so that a later request of the same key may build on them."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lumabri.api.errors import ApiError
from lumabri.limits import MAX_PENDING_RESPONSE_BYTES, MAX_STORED_RESPONSE_BYTES

_OVERHEAD_BYTES = 512  # This is about what Python spends on an entry, or on an item of one.


@dataclass(frozen=True)
class StoredResponse:
    """It is kept as JSON, whose size is known. Each has its whole history, and needs no other."""

    body: bytes
    history: bytes  # These are the chat's messages before the reply, less the instructions.
    output: tuple[bytes, ...]

    @property
    def size_bytes(self) -> int:
        parts = (self.body, self.history, *self.output)
        return sum(len(part) + _OVERHEAD_BYTES for part in parts)


class ResponseStore:
    """When it is full, the user who holds most loses the response that was used longest ago.

    Any thread may use it.
    """

    def __init__(self, most_bytes: int = MAX_STORED_RESPONSE_BYTES) -> None:
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._responses: dict[str, dict[str, StoredResponse]] = {}  # by user, and then by id
        self._sizes_bytes: Counter[str] = Counter()
        self._pending_bytes: dict[Access, int] = {}

    @contextmanager
    def access(self, user: str) -> Iterator["Access"]:
        """For as long as one request lasts."""
        access = Access(self, user)
        with self._lock:
            self._pending_bytes[access] = 0
        try:
            yield access
        finally:
            with self._lock:
                del self._pending_bytes[access]

    def hold(self, access: "Access", size_bytes: int) -> None:
        """Count what a request keeps until its response is written."""
        with self._lock:
            others = sum(size for each, size in self._pending_bytes.items() if each is not access)
            if others and others + size_bytes > MAX_PENDING_RESPONSE_BYTES:
                message = "too many large requests are running or waiting; try again shortly"
                raise ApiError(429, message, "rate_limit_exceeded")
            if access in self._pending_bytes:
                self._pending_bytes[access] = size_bytes

    def get(self, user: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            own = self._responses.get(user, {})
            if found := own.pop(response_id, None):
                own[response_id] = found
            return found

    def put(self, user: str, response_id: str, response: StoredResponse) -> None:
        with self._lock:
            self._responses.setdefault(user, {})[response_id] = response
            self._sizes_bytes[user] += response.size_bytes
            while self._sizes_bytes.total() > self._most_bytes:
                [(largest, _)] = self._sizes_bytes.most_common(1)
                self._remove(largest, next(iter(self._responses[largest])))

    def delete(self, user: str, response_id: str) -> bool:
        with self._lock:
            if is_found := response_id in self._responses.get(user, {}):
                self._remove(user, response_id)
            return is_found

    def _remove(self, user: str, response_id: str) -> None:
        self._sizes_bytes[user] -= self._responses[user].pop(response_id).size_bytes


@dataclass(frozen=True, eq=False)
class Access:
    """One request's use of the store."""

    store: ResponseStore
    user: str


def not_stored(
    name: str, status: int, code: str | None = None, param: str | None = None
) -> ApiError:
    """Another key's response looks the same as one that never was."""
    cause = "it is unknown, was deleted, or has made way for newer ones"
    message = f"{name[:100]!r} is not stored: {cause}; send the whole conversation as input"
    return ApiError(status, message, code, param)
