"""Qwen: each call in `<tool_call>` tags, as JSON in Qwen3 and as nested tags from Qwen3.5 on.

MiMo has the same tags. Qwen puts a line break on each side of a value, and MiMo's is `exact`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lumabri.engine.text.dialect import Call, Dialect, read_json_calls, think_tags
from lumabri.engine.text.parameters import Schemas, parameter_names, typed

_OPEN, _CLOSE = r"<\s*parameter\s*=", r"<\s*/\s*parameter\s*>"
_FUNCTION = re.compile(
    r"""\s*(?:<tool_call>\s*)?<function=["']?([^<>"']+)["']?(?:>|(?=</function>))"""
)
_PARAMETER = re.compile(rf"""\s*{_OPEN}\s*("?)([^>]+)\1>\n?""")
_FUNCTION_END = re.compile(r"\s*(?:</function>|(?=<function=|<tool_call>)|\Z)")
_NEXT_TAG = rf"{_OPEN}|</function>|<function=|<tool_call>"
# The first of these that is found ends a value. So one may hold tags, or lack its own.
_VALUE_ENDS = (
    # Stray words may follow a closing tag that has a line to itself.
    re.compile(rf"\n{_CLOSE}\n[^<]*(?={_NEXT_TAG})|\n?(?:{_CLOSE}\s*)+(?={_NEXT_TAG}|\Z)"),
    re.compile(rf"\n?(?:{_CLOSE}|(?=</function>)|\Z)"),
)


def _read_calls(text: str, schemas: Schemas, exact: bool = False) -> Iterator[Call | str]:
    """Either generation of Qwen may slip into the other's format."""
    if not _FUNCTION.match(text):
        yield from read_json_calls(text, schemas)
        return
    position = 0
    while function := _FUNCTION.match(text, position):
        name, position, arguments = function[1].strip(), function.end(), {}
        awaited = parameter_names(schemas, name)
        while parameter := _PARAMETER.match(text, position):
            awaited.discard(key := parameter[2].strip())
            start = parameter.end() - (exact and parameter[0].endswith("\n"))
            value, position = _read_value(text, start, awaited, exact)
            arguments[key] = typed(value, schemas, name, key)
        if not (end := _FUNCTION_END.match(text, position)):
            raise ValueError("malformed markup")
        position = end.end()
        yield name, arguments
    yield text[position:].lstrip("\n")


def _read_value(text: str, start: int, awaited: set[str], exact: bool) -> tuple[str, int]:
    """The value, and where its markup ends. The tool's `awaited` parameters have not come yet."""
    end = next(filter(None, (pattern.search(text, start) for pattern in _VALUE_ENDS)))
    value = text[start : end.start() + (exact and end[0].startswith("\n"))]
    for inner in re.finditer(r"\n(<parameter=([^>]+)>)", value):
        if inner[2] in awaited and text.find(inner[1], end.end()) < 0:
            return value[: inner.start()], start + inner.start()
    return value, end.end()


_TURNS = think_tags("<tool_call>", "</tool_call>")

JSON_DIALECT = Dialect("arguments within <tool_call></tool_call>", _TURNS, _read_calls)
XML_DIALECT = Dialect("<function=", _TURNS, _read_calls, bare_call="<function=")
DIALECT_3_8 = replace(
    XML_DIALECT, signature="Reasoning effort is set to", efforts=("low", "medium", "xhigh")
)
MIMO_DIALECT = replace(
    XML_DIALECT,
    signature="between parameter tags is preserved exactly as-is",
    read_calls=partial(_read_calls, exact=True),
)
