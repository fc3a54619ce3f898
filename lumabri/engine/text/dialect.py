"""What Lumabri must know of a conversation format, beyond its template."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from lumabri.engine.text.loose_json import read_value, read_whole
from lumabri.engine.text.messages import Conversation
from lumabri.engine.text.parameters import Schemas, typed

__all__ = ["Call", "Dialect", "Part", "Schemas", "typed"]

SPACES = r"(?<!\s)\s*+"
"""A whole run of white space. After a lazy group, a plain one would take quadratic time."""

# This may stand around calls in JSON: a fence, a separator, a bracket or a tag too many.
_AROUND_JSON = re.compile(r"(?:[\s,;\]}]|```(?:json)?|</?tool_call>)*")


class Part(Enum):
    """Where a reply is."""

    ANSWER = auto()
    REASONING = auto()
    CALLS = auto()
    UNSURE = auto()  # calls that began inside reasoning, and are reasoning if that is closed later
    HEADER = auto()  # markup between the others, which nobody sees


Turns = Mapping[Part, Mapping[str, Part]]
"""For each part, the markers that end it, and the part that each of them begins."""

Call = tuple[str, Any]
"""A tool's name and arguments."""


def think_tags(calls_open: str | None = None, calls_close: str | None = None) -> Turns:
    """The commonest shape: `<think>`…`</think>`, the answer, and calls between two markers."""
    from_answer = {"<think>": Part.REASONING, "</think>": Part.ANSWER}
    return {
        Part.ANSWER: from_answer | ({calls_open: Part.CALLS} if calls_open else {}),
        Part.REASONING: {"</think>": Part.ANSWER, "<think>": Part.REASONING},
        Part.CALLS: {calls_close: Part.ANSWER} if calls_close else {},
    }


@dataclass(frozen=True)
class Dialect:
    signature: str = ""
    """Text by which a template of this dialect is known."""

    turns: Turns = field(default_factory=think_tags)

    read_calls: Callable[[str, Schemas], Iterable[Call | str]] | None = None
    """Parses a `Part.CALLS` into calls and any answer after them, or raises `ValueError`.

    Without it, tools are refused.
    """

    bare_call: str = ""
    """How a call begins inside its opening marker, which a model may forget."""

    slips: Mapping[str, str] = field(default_factory=dict)
    """Markup that the model is known to write by mistake, and the markup that it means."""

    adapt: Callable[[Conversation], Conversation] = lambda conversation: conversation
    """Rewrites a conversation for a template that has its own idea of messages."""

    mend: Callable[[str], str] = lambda prompt: prompt
    """Finishes, in the template's prompt, what `adapt` could not say in messages."""

    write: Callable[[Conversation], str] | None = None
    """Writes the prompt, for publishers that give no template."""

    stops: tuple[str, ...] = ()
    """Tokens that end a reply, whether or not the model's configuration lists them."""

    efforts: tuple[str, ...] = ()


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def bare(value: Any) -> str:
    """An argument as the tag formats write it: a string as it is, anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)


def read_json_calls(text: str, schemas: Schemas) -> Iterator[Call | str]:
    """`{"name": …, "arguments": {…}}`, several of those, or a list of them."""
    end = _skip_around_json(text, 0)
    if not text.startswith(("{", "["), end):
        raise ValueError("there is no call")
    while text.startswith(("{", "["), position := _skip_around_json(text, end)):
        calls, end = read_value(text, position)
        yield from map(_json_call, calls if isinstance(calls, list) else [calls])
    yield text[position:]


def json_arguments(given: Any) -> Any:
    """A model may leave them out, or write them as JSON inside a string."""
    for _ in range(2):
        if isinstance(given, str):
            given = read_whole(given.strip() or "{}")
    return {} if given is None else given


def _skip_around_json(text: str, position: int) -> int:
    around = _AROUND_JSON.match(text, position)
    assert around
    return around.end()


def _json_call(call: Any) -> Call:
    match call:
        case {"function": dict(inner)}:
            return _json_call(inner)
        case {"name": str(name), **rest} | {"function": str(name), **rest}:
            for key in ("arguments", "args", "parameters", "input"):
                if key in rest:
                    return name, json_arguments(rest[key])
            # What stands beside the name can only be the arguments.
            return name, {k: v for k, v in rest.items() if (k, v) != ("type", "function")}
    raise ValueError("a call has no name")


def elements(pattern: str, text: str) -> list[tuple[str, ...]]:
    """The groups of each match. Anything but white space between the matches is an error."""
    found, position, element = [], 0, re.compile(rf"\s*{pattern}\s*", re.DOTALL)
    while position < len(text) and not text.isspace():
        if not (match := element.match(text, position)):
            raise ValueError("malformed markup")
        found.append(match.groups())
        position = match.end()
    return found
