"""The types of a call's arguments, which the tool's schema knows better than the model."""

import json
from collections.abc import Callable, Iterator, Mapping
from types import NoneType
from typing import Any
from urllib.parse import unquote

from lumabri.engine.text.loose_json import PYTHON_CONSTANTS, read_whole

Schemas = Mapping[str, Any]
"""The JSON Schema of each offered tool's arguments, by the tool's name."""

_OTHER_NAMES = {"str": "string", "text": "string", "bool": "boolean", "int": "integer"}
_OTHER_NAMES |= {"float": "number", "list": "array", "dict": "object"}
_KINDS_OF_VALUE: dict[type, set[str]] = {
    str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"},
    list: {"array"}, dict: {"object"}, NoneType: {"null"},
}  # fmt: skip
_SWITCHES = {"true": True, "false": False, "1": True, "0": False}
_COMBINERS = {"$ref", "anyOf", "oneOf", "allOf"}
_WRAPPERS = ("arguments", "input")
_OPENING_BRACKETS = {"array": "[", "object": "{"}


def typed(text: str, schemas: Schemas, tool: str, key: str) -> Any:
    """The value that `text` stands for, in a format that writes strings without quotes."""
    root = schemas.get(tool)
    kinds = _all_kinds(_schemas_of(key, root), root, text)
    if "string" not in kinds or ("null" in kinds and text in ("null", "None")):
        return _not_a_string(text, kinds)
    is_bracketed = any(kind in kinds and text[:1] == b for kind, b in _OPENING_BRACKETS.items())
    return parsed(text) if is_bracketed else text


def conformed(arguments: dict[str, Any], schemas: Schemas, tool: str) -> dict[str, Any]:
    """Takes off a needless wrapper, and mends quotes that the schema does not expect or misses."""
    root, names = schemas.get(tool), parameter_names(schemas, tool)
    match list(arguments.items()):
        case [(key, wrapped)] if key in _WRAPPERS and key not in names:
            inner = parsed(wrapped) if isinstance(wrapped, str) else wrapped
            if names and isinstance(inner, dict) and inner.keys() <= names:
                arguments = inner
    return dict(_conformed(arguments, [root], root))


def parsed(text: str, read: Callable[[str], Any] = json.loads) -> Any:
    """The value that `text` spells, or else the text, for the tool to judge."""
    try:
        json.dumps(value := read(text), allow_nan=False)
    except ValueError:
        return text
    return value


def parameter_names(schemas: Schemas, tool: str) -> set[str]:
    root = schemas.get(tool)
    return {name for schema in _alternatives([root], root) for name in _properties(schema)}


def _not_a_string(text: str, kinds: set[str]) -> Any:
    word = text.strip().lower()
    if "boolean" in kinds and word in _SWITCHES:
        return int(word) if word.isdigit() and kinds & {"integer", "number"} else _SWITCHES[word]
    # Only a value that cannot be a string is mended. Qwen's template writes Python's constants.
    return parsed(text, read_whole) if kinds else parsed(PYTHON_CONSTANTS.get(text, text))


def _conformed(value: Any, schemas: list[Any], root: Any) -> Any:
    """Only what none of the schemas could allow is changed, so a valid call stays as it is."""
    # Each of these refers to no other schema. One that names no type allows any.
    choices = [each for each in _alternatives(schemas, root) if not each.keys() & _COMBINERS]
    text = value if isinstance(value, str) else ""
    fitting = [each for each in choices if _allows(_kinds(each, text), value)]
    if isinstance(value, dict) and fitting:
        return {
            key: _conformed(item, [_properties(each).get(key) for each in fitting], root)
            for key, item in value.items()
        }
    if isinstance(value, list) and fitting:
        items = [None if "prefixItems" in each else each.get("items") for each in fitting]
        return [_conformed(item, items, root) for item in value]
    if fitting or not choices:
        return value
    kinds = _all_kinds(choices, root, text)
    if isinstance(value, str) and _allows(kinds, read := _not_a_string(value, kinds)):
        return _conformed(read, schemas, root)
    return str(value) if type(value) is int and "string" in kinds else value


def _kinds_of(value: Any) -> set[str]:
    return next(kinds for each, kinds in _KINDS_OF_VALUE.items() if isinstance(value, each))


def _allows(kinds: set[str], value: Any) -> bool:
    return not kinds or bool(kinds & _kinds_of(value))


def _schemas_of(key: str, root: Any) -> list[Any]:
    objects = list(_alternatives([root], root))
    named = [_properties(schema)[key] for schema in objects if key in _properties(schema)]
    return named or [schema.get("additionalProperties") for schema in objects]


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _alternatives(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """The schemas, and all that they refer to or combine. Each comes once, even in a circle.

    One that is missing, or is no object, comes as the schema that allows anything.
    """
    waiting, seen = list(schemas), set[int]()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict):
            yield {}
            continue
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting += [_follow(schema["$ref"], root)] if "$ref" in schema else []
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += schema[keyword] if isinstance(schema.get(keyword), list) else []


def _follow(reference: Any, root: Any) -> Any:
    """What a JSON pointer into `root` names, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _all_kinds(schemas: list[Any], root: Any, text: str) -> set[str]:
    return {kind for schema in _alternatives(schemas, root) for kind in _kinds(schema, text)}


def _kinds(schema: dict[str, Any], text: str) -> set[str]:
    """The types that one schema names. An `enum` of mixed types has strings only if `text` is."""
    nullable = {"null"} if schema.get("nullable") is True else set()
    match schema:
        case {"type": str() | list() as given}:
            # Gemini's clients write the types in capitals, and some others use Python's names.
            names = (str(name).lower() for name in ([given] if isinstance(given, str) else given))
            return {_OTHER_NAMES.get(name, name) for name in names} | nullable
        case {"const": value}:
            return _kinds_of(value)
        case {"enum": list(values)}:
            others = [value for value in values if not isinstance(value, str)]
            is_string = text in values or all(value is None for value in others)
            return nullable.union({"string"} if is_string else (), *map(_kinds_of, others))
    return set()
