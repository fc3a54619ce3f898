"""Tools in the TypeScript on which Kimi K2.5 was trained."""

import json
from typing import Any

from lumabri.engine.text.messages import Tool

_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}
# The keywords that go into a comment, for each type.
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def as_typescript(tools: list[Tool]) -> str | None:
    """None if a schema is beyond this notation. Moonshot's code then gives up on it too."""
    try:
        functions = "\n".join(_function(tool["function"]) for tool in tools)
    except (LookupError, TypeError, AttributeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


def _function(function: dict[str, Any]) -> str:
    parameters, text = function.get("parameters") or {}, ""
    definitions = parameters.get("$defs") or {}
    notation = _Notation(set(definitions))
    for name, schema in sorted(definitions.items()):
        text += f"{_comment(schema, '')}interface {name} {notation.type(schema, '')}\n"
    signature = f"type {function['name']} = (_: {notation.object(parameters, '')}) => any;"
    return text + _comment(function, "") + signature


def _comment(schema: dict[str, Any], indent: str) -> str:
    lines = schema["description"].split("\n") if schema.get("description") else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _remarks(schema: Any, indent: str) -> str:
    """The comments that stand before a value."""
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _BOUNDS.get(schema["type"], ()) if is_plain else ()
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema, indent) + (f"{indent}// {bounds}\n" if bounds else "")


class _Notation:
    def __init__(self, defined: set[str]) -> None:
        self._names = {f"#/$defs/{name}": name for name in defined}

    def type(self, schema: Any, indent: str) -> str:
        match schema:
            case bool():
                return "any" if schema else "null"
            case {"$ref": reference}:
                return self._names[reference]
            case {"anyOf": choices}:
                return " | ".join(self.type(choice, indent) for choice in choices)
            case {"enum": values}:
                return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in values)
            case {"type": list(kinds)}:
                return " | ".join(_NAMES.get(kind, str(kind)) for kind in kinds)
            case {"type": "object"}:
                return self.object(schema, indent)
            case {"type": "array"}:
                return self._array(schema.get("items") or True, indent)
        return "any" if schema == {} else str(_NAMES.get(schema["type"], schema["type"]))

    def object(self, schema: dict[str, Any], indent: str) -> str:
        """Required properties come first, and each kind is in the order of the alphabet."""
        properties, inner, fields = schema.get("properties", {}), indent + "  ", []
        for is_optional, name in sorted(
            (n not in schema.get("required", ()), n) for n in properties
        ):
            part = properties[name]
            text = _remarks(part, inner)
            if isinstance(part, dict) and (default := part.get("default")) is not None:
                shown = json.dumps(default, ensure_ascii=False, sort_keys=True)
                text += f"{inner}// Default: {default if isinstance(default, bool) else shown}\n"
            fields.append(f"{text}{inner}{name}{'?' * is_optional}: {self.type(part, inner)}")
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self.type(others, inner)
            fields.append(f"{inner}[k: string]: {kind}")
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + "  "
        if remarks := _remarks(items, inner):
            return f"Array<\n{remarks}{inner}{self.type(items, inner)}\n{indent}>"
        return f"Array<{self.type(items, indent)}>"
