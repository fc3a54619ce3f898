"""The keys that open the API. One key is one user."""

import hashlib
import hmac
import re
from collections.abc import Iterable
from pathlib import Path

from lumabri.errors import BadInput
from lumabri.settings import Settings, read_lines

# Whatever else a line may hold, such as a name or an invisible character, no client would send.
_KEY_LINE = re.compile(r"""(["']?)([!-~]+?)\1""")


class Keys:
    """It is false if it has none. Only digests are kept, so all compare in the same time."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = {hashlib.sha256(key.encode()).digest() for key in keys}

    @classmethod
    def load(cls, settings: Settings) -> "Keys":
        keys = _read_key_file(settings.api_key_file) if settings.api_key_file else []
        return cls([*keys, settings.api_key] if settings.api_key else keys)

    def __bool__(self) -> bool:
        return bool(self._digests)

    def user(self, offered: bytes) -> str | None:
        """A name for the owner of this key, or None if it is not one of ours."""
        digest = hashlib.sha256(offered).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        return digest.hex() if any(matches) else None


def _read_key_file(path: Path) -> list[str]:
    keys = []
    for number, line in read_lines(path):
        if not (match := _KEY_LINE.fullmatch(line)):
            raise BadInput(
                f"{path}, line {number}: a key is ASCII without spaces; "
                "write one on each line, with any name in a # comment after it"
            )
        keys.append(match[2])
    if not keys:
        raise BadInput(f"{path} has no keys; write one on each line")
    return keys
