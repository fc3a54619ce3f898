"""The errors that a user can act on."""

import re

# Whatever follows the address goes, so that a mistyped invitation is covered too. As a path, an
# invitation has lost one of its first two slashes.
_INVITATION = re.compile(r"""(lumabri:/+[^/\s]+/)\S*[^\s'"`).,:;]""", re.IGNORECASE)


def without_tokens(message: str) -> str:
    """The message with each invitation cut short. People paste errors where anyone can read."""
    return _INVITATION.sub(r"\1...", message)


class LumabriError(Exception):
    """A failure whose message names the cause and the remedy.

    Commands print the message without a traceback. Any other exception is a bug.
    """

    def __str__(self) -> str:
        return without_tokens(super().__str__())


class BadInput(LumabriError):
    """The request itself is wrong, so repeating it cannot help."""


class Unavailable(LumabriError):
    """Something that the request needs cannot be reached now."""


class Misnamed(Unavailable):
    """Nothing has the name or port that was given, so waiting is unlikely to help."""


class Tainted(LumabriError):
    """A result that was taken on trust proved wrong, so tokens already given may be wrong too."""
