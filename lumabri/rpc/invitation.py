"""One line that says where a swarm is and whom to trust there.

    lumabri://HOST:PORT/TRACKER_KEY[+ORIGIN_KEY]/OPERATOR_KEY[/TOKEN]

Keys are in hex, or `-` when there is none. An origin's key is there only if the tracker is
another peer. No character in the line means anything to a shell.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from lumabri.errors import BadInput
from lumabri.limits import MAX_TRACKERS
from lumabri.rpc.address import Address
from lumabri.settings import read_lines, typed_path

LABEL = "invitation:"  # what a server prints before its own, and so what gets copied with it

_SCHEME = "lumabri://"
_KEY = "([0-9a-f]{64}|-)"
_INVITATION = re.compile(
    rf"{_SCHEME}([^/]+)/{_KEY}(?:\+([0-9a-f]{{64}}))?/{_KEY}(?:/([^/]+))?/?", re.IGNORECASE
)
_ANY_BYTES = "surrogateescape"  # a token comes from the environment, and need not be UTF-8


@dataclass(frozen=True)
class Invitation:
    """A bare address is an invitation that vouches for nothing."""

    address: Address
    pin: bytes | None = None
    operator_key: bytes | None = None
    token: str | None = field(default=None, repr=False)
    origin_key: bytes | None = None

    @property
    def inviter(self) -> bytes | None:
        """The key of the peer that made the invitation, and which it vouches for."""
        return self.origin_key or self.pin

    def line(self) -> str:
        """The whole invitation, token included."""
        pin, operator_key = (key.hex() if key else "-" for key in (self.pin, self.operator_key))
        peer_keys = f"{pin}+{self.origin_key.hex()}" if self.origin_key else pin
        token = [quote(self.token, safe="", errors=_ANY_BYTES)] if self.token else []
        return _SCHEME + "/".join([str(self.address), peer_keys, operator_key, *token])

    @classmethod
    def parse(cls, text: str) -> "Invitation":
        text = text.strip("<>\"'`")  # as mail and chat programs wrap it
        if not text.lower().startswith(_SCHEME):
            if "/" in text:
                raise BadInput(
                    f"that is not an address or an invitation; write HOST:PORT, {_SCHEME}..., "
                    "or @FILE for a file of them"
                )
            return cls(Address.parse(text))
        if not (match := _INVITATION.fullmatch(text)):
            raise BadInput("the invitation is cut short or mistyped; copy the whole line again")
        address, *keys, token = match.groups()
        pin, origin_key, operator_key = (
            None if k in (None, "-") else bytes.fromhex(k) for k in keys
        )
        token = token and unquote(token, errors=_ANY_BYTES)
        return cls(Address.parse(address), pin, operator_key, token, origin_key)


def parse_trackers(text: str | None) -> tuple[Invitation, ...]:
    """Read a list of addresses and invitations. `@FILE` stands for those in a file."""
    text = (text or "").strip()
    listed = _read_file(typed_path(text[1:])) if text[:1] == "@" else _read_line(text)
    trackers: dict[Address, Invitation] = {}
    for invitation in listed:
        if trackers.setdefault(invitation.address, invitation) != invitation:
            raise BadInput(f"{invitation.address} is listed twice, in different ways; keep one")
    if not trackers:
        raise BadInput("no tracker is given; pass an invitation or HOST:PORT with --tracker")
    if len(trackers) > MAX_TRACKERS:
        raise BadInput(f"{len(trackers)} trackers are listed; keep at most {MAX_TRACKERS}")
    if len({tracker.token for tracker in trackers.values()} - {None}) > 1:
        raise BadInput("the invitations hold different tokens; list the trackers of one swarm")
    return tuple(trackers.values())


def _read_file(path: Path) -> list[Invitation]:
    invitations = []
    for number, line in read_lines(path):
        try:
            invitations += _read_line(line)
        except BadInput as error:
            raise BadInput(f"{path}, line {number}: {error}") from None
    if not invitations:
        raise BadInput(f"{path} lists no tracker; put an invitation or HOST:PORT in it")
    return invitations


def _read_line(text: str) -> list[Invitation]:
    words = text.replace(",", " ").split()
    return [Invitation.parse(word) for word in words if word != LABEL]
