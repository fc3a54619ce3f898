"""The peers that an operator vouches for, as `lumabri vouch` keeps them in the origin's home."""

from dataclasses import dataclass
from pathlib import Path

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import BadInput
from lumabri.limits import MAX_VOUCHED_PEERS
from lumabri.settings import read_versioned_lines
from lumabri.trust.keys import parse_public

_HEADER = "# Written by `lumabri vouch`. Each line is a peer's key, or `all` for every member."
_FORMAT = 1
_ALL = "all"


@dataclass(frozen=True)
class Vouched:
    peers: frozenset[bytes] = frozenset()
    all_members: bool = False

    def __post_init__(self) -> None:
        if len(self.peers) > MAX_VOUCHED_PEERS:
            raise BadInput(
                f"an origin vouches for at most {MAX_VOUCHED_PEERS} peers by key; "
                "list fewer, or use `lumabri vouch --all`"
            )

    @classmethod
    def load(cls, home: Path) -> "Vouched":
        if not (path := _path(home)).exists():
            return cls()
        lines = [(number, line.lower()) for number, line in read_versioned_lines(path, _FORMAT)]
        keys = [(number, line) for number, line in lines if line != _ALL]
        peers = frozenset(parse_public(line, f"{path}, line {number}") for number, line in keys)
        return cls(peers, any(line == _ALL for _, line in lines))

    def save(self, home: Path) -> None:
        """The list is no secret, and root may write it for a service that runs as another user."""
        lines = [_HEADER, f"format {_FORMAT}", *self.lines()]
        with disk_errors(path := _path(home)):
            write_whole(path, "".join(f"{line}\n" for line in lines).encode())

    def lines(self) -> list[str]:
        return [_ALL] * self.all_members + sorted(key.hex() for key in self.peers)


def _path(home: Path) -> Path:
    return home / "vouched_peers"
