"""This machine's peer key. A peer is its key, whatever its address."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.trust.keys import SecretKey


def load_identity(settings: Settings) -> SecretKey:
    return SecretKey.load_or_create(_path(settings))


@contextmanager
def sole_use_of_identity(settings: Settings) -> Iterator[None]:
    """Two servers with one key would take each other's lease at every heartbeat."""
    with (path := _path(settings)).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(
                f"another server is running as the peer in {path}; "
                "stop it, or give this one its own LUMABRI_HOME"
            ) from None
        yield


def is_serving(settings: Settings) -> bool:
    """Whether a server is running with this home's key."""
    if not _path(settings).exists():
        return False
    try:
        with sole_use_of_identity(settings):
            return False
    except BadInput:
        return True


def short(key: bytes) -> str:
    """Enough of a key to tell peers apart in a message. Never enough to trust one."""
    return key.hex()[:8]


def _path(settings: Settings) -> Path:
    return settings.peer_key or settings.home / "peer.key"
