"""Tools for gpt-oss's template, which writes TypeScript and knows only a little of JSON Schema."""

from typing import Any

from lumabri.engine.text.dialect import bare, to_json
from lumabri.engine.text.messages import Tool

_LABELS = {"title", "$schema", "additionalProperties"}


def adapt_tool(tool: Tool) -> Tool:
    """What the template would fail on is mended, and what it would lose goes into a comment."""
    function, parameters = tool["function"], tool["function"].get("parameters")
    comments, adapted = [function.get("description")], {}
    if isinstance(parameters, dict):
        adapted = _writable(parameters)
        adapted["properties"] = {
            name: _parameter(parameters["properties"][name]) for name in adapted["properties"]
        }
        if parameters.get("description") != function.get("description"):
            comments.append(parameters.get("description"))
        if rest := _without(parameters, {"type", "properties", "required", "description"}):
            comments.append(f"JSON Schema: {to_json(rest)}")
    return tool | {
        "function": function | {"description": _comment(comments), "parameters": adapted}
    }


def _parameter(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {}
    rest = {key: value for key, value in schema.items() if key not in ("description", "default")}
    whole = None if _is_shown(rest) else f"JSON Schema: {to_json(rest)}"
    adapted = _writable(schema) | {"description": _comment([schema.get("description"), whole])}
    if "default" in adapted and (adapted.get("enum") or adapted["oneOf"]):
        adapted["default"] = bare(adapted["default"])  # Here the template takes it for a string.
    return adapted


def _is_shown(schema: Any) -> bool:
    """Whether the template's TypeScript says all that the schema does."""
    if not isinstance(schema, dict):
        return True
    rest = _without(schema, {"type"})
    match schema.get("type"), rest:
        case "string", {"enum": list()} | {"nullable": bool()}:
            return len(rest) == 1
        case "array", {"items": dict(items)}:
            return rest.keys() <= {"items", "nullable"} and _is_shown(items) and _is_short(items)
        case "object", {"properties": dict(properties)}:
            is_simple = rest.keys() <= {"properties", "required"}
            return is_simple and all(map(_is_shown, properties.values()))
        case None, {"oneOf": list(choices)}:
            remarks = {"description", "default"}
            bare_choices = (_without(c, remarks) for c in choices if isinstance(c, dict))
            return len(rest) == 1 and all(map(_is_shown, bare_choices))
    return not rest


def _is_short(items: dict[str, Any]) -> bool:
    """Of a list's items, the template writes only a type of up to 50 characters."""
    match _without(items, {"type", "required"}):
        case {"properties": dict(properties)} if len(properties) == 1:
            [(name, only)] = properties.items()
            return len(name) <= 20 and isinstance(only, dict) and not _without(only, {"type"})
        case {"items": dict(inner)}:
            return _is_short(inner)
        case rest:
            return not rest


def _without(schema: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    """The keywords that say something of a value, less `keys`."""
    labels = _LABELS - ({"additionalProperties"} if _has_free_keys(schema) else set())
    return {key: value for key, value in schema.items() if key not in keys and key not in labels}


def _has_free_keys(schema: dict[str, Any]) -> bool:
    return isinstance(schema.get("additionalProperties"), dict)


def _writable(schema: Any) -> dict[str, Any]:
    """Each keyword that the template reads, with the type that it takes for granted."""
    if not isinstance(schema, dict):
        return {}
    kinds: dict[str, type] = {
        "properties": dict,
        "items": dict,
        "required": list,
        "oneOf": list,
        "enum": list,
    }
    kept: dict[str, Any] = {
        key: v for key, v in schema.items() if isinstance(v, kinds.get(key, object))
    }
    kept["properties"] = {name: _writable(v) for name, v in kept.get("properties", {}).items()}
    kept["oneOf"] = list(map(_writable, kept.get("oneOf", ())))
    kept["items"] = _writable(kept["items"]) if kept.get("items") else None
    kept["description"] = _comment([kept.get("description")])
    return kept


def _comment(lines: list[Any]) -> str:
    return "\n// ".join(bare(line) for line in lines if line)
