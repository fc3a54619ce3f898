"""Key rings: the operator keys that a client trusts, oldest first."""

from lumabri.errors import BadInput
from lumabri.limits import MAX_RING_KEYS
from lumabri.trust.keys import read_publics

Ring = tuple[bytes, ...]


def read_ring(spec: str | None) -> Ring:
    """Read `--pubkey`: a key, a comma list of keys, or a file of them. `None` is no keys."""
    if spec is None:
        return ()
    # A key that is listed twice keeps its later place.
    newest_first = dict.fromkeys(reversed(read_publics(spec, "--pubkey")))
    if not 1 <= len(newest_first) <= MAX_RING_KEYS:
        raise BadInput(
            f"--pubkey has {len(newest_first)} keys; list from 1 to {MAX_RING_KEYS}, newest last"
        )
    return tuple(reversed(newest_first))
