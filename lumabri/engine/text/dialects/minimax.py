"""MiniMax-M2: calls as `invoke` and `parameter` tags, whose values do not say their types."""

from collections.abc import Iterator

from lumabri.engine.text.dialect import SPACES, Call, Dialect, elements, json_arguments, think_tags
from lumabri.engine.text.parameters import Schemas, typed

# A closing tag counts only before the next element or the end, so a value may spell one.
_INVOKE = r"""<invoke name=["']?([^"'>]+)["']?>(.*?)(?:</invoke>(?=\s*(?:<invoke |\Z))|\Z)"""
_PARAMETER = (
    r"""<parameter name=["']?([^">]+?)["']?>(.*?)"""
    rf"(?:</parameter>(?=\s*(?:<parameter name=|\Z))|\n(?=<parameter name=)|{SPACES}\Z)"
)


def _read_calls(text: str, schemas: Schemas) -> Iterator[Call]:
    for name, body in elements(_INVOKE, text):
        if body.lstrip().startswith("{"):
            yield name, json_arguments(body)
        else:
            found = elements(_PARAMETER, body)
            yield name, {key: typed(value, schemas, name, key) for key, value in found}


DIALECT = Dialect(
    signature="<minimax:tool_call>",
    turns=think_tags("<minimax:tool_call>", "</minimax:tool_call>"),
    read_calls=_read_calls,
    bare_call="<invoke name=",
    stops=("[e~[",),
)
