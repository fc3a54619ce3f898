"""The short code that one machine shows and another types."""

import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lumabri.errors import BadInput, LumabriError
from lumabri.limits import MAX_CODE_GUESSES
from lumabri.rpc.status import Overloaded

ANOTHER_CODE = "`lumabri invite --code` on the origin shows another"

_DIGITS = 8


class Code:
    """It admits any number of machines, until it expires or has been guessed at too often."""

    def __init__(self, lifetime_s: float) -> None:
        self.digits = f"{secrets.randbelow(10**_DIGITS):0{_DIGITS}}"
        # The monotonic clock stops while a laptop sleeps, and the other one can be set back.
        self._ends_at = time.monotonic() + lifetime_s, time.time() + lifetime_s
        self._lock = threading.Lock()
        self._wrong = self._undecided = 0

    @property
    def shown(self) -> str:
        return f"{self.digits[:4]} {self.digits[4:]}"

    @property
    def has_expired(self) -> bool:
        return time.monotonic() >= self._ends_at[0] or time.time() >= self._ends_at[1]

    @property
    def is_withdrawn(self) -> bool:
        return self._wrong >= MAX_CODE_GUESSES

    def check_good(self) -> None:
        if self.is_withdrawn:
            raise LumabriError(
                f"the code is withdrawn after {MAX_CODE_GUESSES} wrong guesses; {ANOTHER_CODE}"
            )
        if self.has_expired:
            raise LumabriError(f"the code has expired; {ANOTHER_CODE}")

    @contextmanager
    def guess(self) -> Iterator[None]:
        """One attempt, which is wrong if it raises. Attempts in progress count until they end."""
        with self._lock:
            self.check_good()
            if self._wrong + self._undecided >= MAX_CODE_GUESSES:
                raise Overloaded("other machines are trying the code; try again in a moment")
            self._undecided += 1
        is_wrong = True
        try:
            yield
            is_wrong = False
        finally:
            with self._lock:
                self._undecided -= 1
                self._wrong += is_wrong


def read_code(text: str) -> str:
    """The digits of a code as people type it, with or without spaces and dashes."""
    digits = re.sub(r"[\s.\u2010-\u2015-]", "", text)
    if len(digits) != _DIGITS or not digits.isdecimal():
        raise BadInput(f"a code has {_DIGITS} digits; type the one that the origin shows")
    return f"{int(digits):0{_DIGITS}}"  # Some keyboards have digits of their own.
