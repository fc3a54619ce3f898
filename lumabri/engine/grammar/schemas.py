"""A client's JSON Schema, cut down to the keywords that constrain, and held to our limits."""

import json
import math
from typing import Any
from urllib.parse import unquote

from lumabri.errors import BadInput
from lumabri.limits import (
    MAX_PATTERN_CHARS,
    MAX_SCHEMA_CHARS,
    MAX_SCHEMA_COUNT,
    MAX_SCHEMA_DEPTH,
    MAX_SCHEMA_PARTS,
    MAX_SCHEMA_PROPERTIES,
)

Schema = dict[str, Any]
"""A schema from `Schemas.tidy`. Each `$ref` in it is `#/$defs/` and a key of its own `$defs`."""

FORMATS = (
    *("date-time", "date", "time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uri", "uuid"),
)

_MAPS = ("properties", "patternProperties")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalItems", "additionalProperties")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_VALUES = (*_COUNTS, *_BOUNDS, "type", "const", "enum", "required", "pattern", "format")

# JSON Schema's other assertions. Any further keyword is an annotation, which constrains nothing.
_UNENFORCEABLE = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems"),
    *("unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    *("$dynamicRef", "$recursiveRef"),
)
_ALWAYS_TRUE = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    ("unevaluatedItems", True),
    ("unevaluatedProperties", True),
)


class Unenforceable(BadInput):
    """No grammar can promise this schema. The message names the keyword."""


def definition(schema: Schema, root: Schema) -> Schema:
    """What the `$ref` of a part of a tidy schema refers to."""
    target: Schema = root["$defs"][schema["$ref"].removeprefix("#/$defs/")]
    return target


class Schemas:
    """Tidies the schemas of one request, which share its limits."""

    def __init__(self) -> None:
        self._parts = self._chars = 0

    def tidy(self, schema: Any, root: Any = None, *, strict: bool = True) -> Schema:
        """A schema that stands alone. With `root`, `schema` is a part of it.

        Unless `strict`, a keyword that cannot be enforced is left out.
        """
        copy = _Copy(self, schema if root is None else root, strict)
        tidied = copy.part(schema, "#", 1)
        tidied = tidied if isinstance(tidied, dict) else {"allOf": [tidied]}
        return tidied | ({"$defs": copy.definitions} if copy.definitions else {})

    def spend(self, keyword: str, parts: int, chars: int) -> None:
        self._parts += parts
        self._chars += chars
        if self._parts > MAX_SCHEMA_PARTS or self._chars > MAX_SCHEMA_CHARS:
            raise Unenforceable(
                f"with {keyword}, the schemas have over {MAX_SCHEMA_PARTS} parts or "
                f"{MAX_SCHEMA_CHARS} characters; make them smaller"
            )


class _Copy:
    """One walk over a schema, and over all that it refers to."""

    def __init__(self, schemas: Schemas, root: Any, strict: bool) -> None:
        self.definitions: dict[str, Any] = {}
        self._schemas, self._root, self._strict = schemas, root, strict
        self._keys: dict[str, str] = {}  # Each `$ref` has a key in `definitions`,
        self._heights: dict[str, int] = {}  # and so many levels, once it has been walked.
        self._deepest = 0

    def part(self, schema: Any, path: str, depth: int) -> Schema | bool:
        self._reach(path, depth)
        self._schemas.spend(path[-200:], 1, 0)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise Unenforceable(f"{path[-200:]} is not a schema; give an object")
        part: Schema = {}
        for keyword, value in schema.items():
            where = f"{keyword} at {path[-200:]}"
            if keyword == "$ref":
                part[keyword] = self._refer(value, where, depth)
            elif keyword in (*_MAPS, *_LISTS, *_SINGLES):
                part[keyword] = self._below(keyword, value, f"{path}/{keyword}", depth + 1)
            elif _cannot_enforce(keyword, value):
                if self._strict:
                    what = f"the format {value!r:.40}" if keyword == "format" else "it"
                    raise Unenforceable(f"{where} cannot be enforced; leave {what} out")
            elif keyword in _VALUES:
                part[keyword] = self._value(keyword, value, where)
        return part

    def _reach(self, path: str, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_SCHEMA_DEPTH:
            raise Unenforceable(f"{path[-200:]} is nested over {MAX_SCHEMA_DEPTH} deep; flatten it")

    def _below(self, keyword: str, value: Any, path: str, depth: int) -> Any:
        if keyword in _MAPS:
            if not isinstance(value, dict):
                raise Unenforceable(f"{path[-200:]} is not an object; map names to schemas")
            self._value("required", list(value), path[-200:])
            for pattern in value if keyword == "patternProperties" else ():
                self._value("pattern", pattern, path[-200:])
            return {key: self.part(item, f"{path}/{key}", depth) for key, item in value.items()}
        if isinstance(value, list) and keyword in (*_LISTS, "items"):
            return [self.part(item, f"{path}/{at}", depth) for at, item in enumerate(value)]
        if keyword in _LISTS:
            raise Unenforceable(f"{path[-200:]} is not a list; give a list of schemas")
        return self.part(value, path, depth)

    def _value(self, keyword: str, value: Any, where: str) -> Any:
        if wanted := _wanted_instead(keyword, value):
            raise Unenforceable(f"{where} is {value!r:.40}; give {wanted}")
        try:
            text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except ValueError:
            raise Unenforceable(f"{where} holds a number that JSON lacks; leave it out") from None
        parts = _count_values(value) if keyword in ("enum", "const") else 0
        self._schemas.spend(where, parts, len(text))
        return value

    def _refer(self, reference: Any, where: str, depth: int) -> str:
        target = self._look_up(reference, where)
        if reference not in self._keys:
            key = self._keys[reference] = str(len(self._keys))
            deepest, self._deepest = self._deepest, depth
            part = self.part(target, reference, depth + 1)
            self.definitions[key] = part if isinstance(part, dict) else {"allOf": [part]}
            self._heights[reference] = self._deepest - depth
            self._deepest = max(deepest, self._deepest)
        self._reach(where, depth + self._heights.get(reference, 0))
        return f"#/$defs/{self._keys[reference]}"

    def _look_up(self, reference: Any, where: str) -> Any:
        refusal = Unenforceable(
            f"{where} is {reference!r:.80}, which is no part of this schema; "
            'point within it, like "#/$defs/Name"'
        )
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            raise refusal
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                raise refusal from None
        return target


def _cannot_enforce(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return value not in FORMATS
    return keyword in _UNENFORCEABLE and (keyword, value) not in _ALWAYS_TRUE


def _wanted_instead(keyword: str, value: Any) -> str | None:
    """What the keyword should have been, if it is not that."""
    if keyword in _COUNTS:
        most = MAX_SCHEMA_COUNT
        fits = type(value) is int and 0 <= value <= most
        return None if fits else f"a whole number from 0 to {most}"
    if keyword in _BOUNDS:
        fits = isinstance(value, int | float) and -math.inf < value < math.inf
        return None if fits else "a number"
    if keyword == "pattern":
        fits = isinstance(value, str) and len(value) <= MAX_PATTERN_CHARS
        return None if fits else f"a pattern of up to {MAX_PATTERN_CHARS} characters"
    if keyword == "required":
        fits = isinstance(value, list) and len(value) <= MAX_SCHEMA_PROPERTIES
        fits = fits and all(isinstance(name, str) for name in value)
        return None if fits else f"up to {MAX_SCHEMA_PROPERTIES} names"
    if keyword == "type":
        kinds = value if isinstance(value, list) else [value]
        known = ("object", "array", "string", "number", "integer", "boolean", "null")
        return None if all(kind in known for kind in kinds) else f"one of: {', '.join(known)}"
    return "a list" if keyword == "enum" and not isinstance(value, list) else None


def _count_values(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_count_values, items))
