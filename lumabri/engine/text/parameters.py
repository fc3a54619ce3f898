"""The type of an argument, in formats that write a string as it is and anything else as JSON."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from lumabri.engine.text.loose_json import PYTHON_CONSTANTS, read_whole

Schemas = Mapping[str, Any]
"""The JSON Schema of each offered tool's arguments, by the tool's name."""


def typed(text: str, schemas: Schemas, tool: str, key: str) -> Any:
    """The value that `text` stands for, which only the parameter's schema can tell."""
    root = schemas.get(tool)
    kinds = set[str]()
    for schema in _alternatives(_schemas_of(key, root), root):
        kinds |= _kinds(schema, text)
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    if "boolean" in kinds and text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    # Only a value that cannot be a string is mended. Qwen's template writes Python's constants.
    return parsed(text, read_whole) if kinds else parsed(PYTHON_CONSTANTS.get(text, text))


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


def _schemas_of(key: str, root: Any) -> list[Any]:
    objects = list(_alternatives([root], root))
    named = [_properties(schema)[key] for schema in objects if key in _properties(schema)]
    return named or [schema.get("additionalProperties") for schema in objects]


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _alternatives(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """The schemas, and all that they refer to or combine. Each comes once, even in a circle."""
    waiting, seen = list(schemas), set[int]()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting.append(_follow(schema.get("$ref"), root))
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


def _kinds(schema: dict[str, Any], text: str) -> set[str]:
    nullable = {"null"} if schema.get("nullable") is True else set()
    match schema:
        case {"type": str(kind)}:
            return {kind.lower()} | nullable  # Gemini's clients write the types in capitals.
        case {"type": list(kinds)}:
            return set(map(str, kinds)) | nullable
        case {"const": str()}:
            return {"string"}
        case {"enum": list(values)}:
            has_only_strings = all(isinstance(value, str | None) for value in values)
            strings = {"string"} if has_only_strings or text in values else set()
            return strings | ({"null"} if None in values else nullable)
    return set()
