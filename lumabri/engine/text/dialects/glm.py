"""GLM, from 4.5 on: a call is a bare name, then keys and values in tags of their own."""

from collections.abc import Iterator
from dataclasses import replace

from lumabri.engine.text.dialect import (
    SPACES,
    Call,
    Dialect,
    elements,
    json_arguments,
    read_json_calls,
    think_tags,
)
from lumabri.engine.text.parameters import Schemas, typed

_VALUE_END = rf"(?:</arg_value>\s*)+|{SPACES}(?=<arg_key>)|\Z"
_PAIR = rf"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)(?:{_VALUE_END})"


def _read_calls(text: str, schemas: Schemas) -> Iterator[Call | str]:
    if text.lstrip().startswith(("{", "[", "`")):
        yield from read_json_calls(text, schemas)
        return
    # The next call may begin although this one was not closed.
    for name, body in elements(r"([^\s<{]+)\s*(.*?)(?:(?<=</arg_value>)\s*<tool_call>|\Z)", text):
        if body.startswith("{"):
            yield name, json_arguments(body)
            continue
        pairs = [(key.strip(), value) for key, value in elements(_PAIR, body)]
        yield name, {key: typed(value, schemas, name, key) for key, value in pairs}


DIALECT = Dialect(
    signature="<arg_key>",
    turns=think_tags("<tool_call>", "</tool_call>"),
    read_calls=_read_calls,
    stops=("<|user|>", "<|observation|>"),
)

# These templates take any effort that they do not know for `max`.
DIALECT_5_2 = replace(DIALECT, signature="<|system|>Reasoning Effort:", efforts=("high", "max"))
DIALECT_5_3 = replace(
    DIALECT, signature="reasoning_effort in ['low', 'high']", efforts=("low", "high", "max")
)
