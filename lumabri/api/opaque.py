"""Reasoning as a string that a client sends back unread, where an API has a field for one.

It is encoded and not encrypted, since a client may see the reasoning and may write its own.
"""

import base64

_PREFIX = "lumabri1:"


def wrap_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unwrap_reasoning(wrapped: str) -> str | None:
    """None if it is another server's."""
    if not wrapped.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(wrapped.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
