"""The errors that a user can act on."""


class LumabriError(Exception):
    """A failure whose message names the cause and the remedy.

    Commands print the message without a traceback. Any other exception is a bug.
    """


class BadInput(LumabriError):
    """The request itself is wrong, so repeating it cannot help."""


class Unavailable(LumabriError):
    """Something that the request needs cannot be reached now."""


class Misnamed(Unavailable):
    """Nothing has the name or port that was given, so waiting is unlikely to help."""


class Tainted(LumabriError):
    """A result that was taken on trust proved wrong, so tokens already given may be wrong too."""
