"""A client's JSON Schema, cut down to the keywords that constrain, and held to our limits."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from lumabri.engine.text.messages import Unsupported
from lumabri.errors import BadInput
from lumabri.limits import (
    MAX_PATTERN_CHARS,
    MAX_PATTERN_PROPERTIES,
    MAX_SCHEMA_CHARS,
    MAX_SCHEMA_COUNT,
    MAX_SCHEMA_DEPTH,
    MAX_SCHEMA_PARTS,
    MAX_SCHEMA_PROPERTIES,
)

Schema = dict[str, Any]
"""It is from `SchemaLimits.tidy`. Each `$ref` in it is `#/$defs/` and a key of its own `$defs`."""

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
_COMBINERS = ("$ref", "anyOf", "oneOf", "allOf", "enum", "const")
_OF_CONTENTS = (*_MAPS, *_SINGLES, "prefixItems", "required", "minProperties")

_LARGEST_BOUND = 2**53 - 1
_BUDGETS = {
    "parts": MAX_SCHEMA_PARTS,
    "characters": MAX_SCHEMA_CHARS,
    "characters of patterns": MAX_PATTERN_CHARS,
    "patternProperties": MAX_PATTERN_PROPERTIES,
}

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


@contextmanager
def refusing(option: str, what: str) -> Iterator[None]:
    """Says which option of `Model.chat` had the schema that cannot be enforced."""
    try:
        yield
    except Unenforceable as error:
        raise Unsupported(option, f"in {what}, {error}") from None


def definition(schema: Schema, root: Schema) -> Schema:
    """What the `$ref` of a part of a tidy schema refers to."""
    target: Schema = root["$defs"][schema["$ref"].removeprefix("#/$defs/")]
    return target


class SchemaLimits:
    """What one request has spent of the limits. Each schema that it tidies counts."""

    def __init__(self) -> None:
        self._spent = Counter[str]()

    def tidy(self, schema: Any, root: Any = None, *, strict: bool = True) -> Schema:
        """A schema that stands alone, and allows no value that the given one refuses.

        Unless `strict`, a keyword that cannot be enforced is left out instead.
        With `root`, `schema` is a part of that tidy schema.
        """
        copy = _Copy(self, schema if root is None else root, strict)
        tidied = _as_object(copy.part(schema, _Place("#", 1, may_close=root is None)))
        return tidied | ({"$defs": copy.definitions} if copy.definitions else {})

    def spend(self, where: str, what: str, amount: int) -> None:
        self._spent[what] += amount
        if self._spent[what] > _BUDGETS[what]:
            raise Unenforceable(f"{where} is past the limit of {_BUDGETS[what]} {what}; use fewer")


class _Place(NamedTuple):
    path: str
    depth: int
    may_close: bool  # No other schema describes the same value, and may list further properties.
    tag: str | None = None  # This property tells the branches of a union apart.

    def below(self, step: object) -> "_Place":
        return _Place(f"{self.path}/{step}"[-200:], self.depth, self.may_close)


class _Copy:
    """One walk over a schema, and over all that it refers to."""

    def __init__(self, limits: SchemaLimits, root: Any, strict: bool) -> None:
        self.definitions: dict[str, Any] = {}
        self._limits, self._root, self._strict = limits, root, strict
        self._keys: dict[object, str] = {}  # Each use of a `$ref` has a key in `definitions`,
        self._heights: dict[str, int] = {}  # and so many levels, once it has been walked.
        self._deepest = 0

    def part(self, schema: Any, place: _Place) -> Schema | bool:
        self._reach(place.path, place.depth)
        self._limits.spend(place.path, "parts", 1)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise Unenforceable(f"{place.path} is not a schema; give an object")
        describers = sum(keyword in schema for keyword in _COMBINERS)
        describers += any(keyword in schema for keyword in _OF_CONTENTS)
        if describers > 1 or "patternProperties" in schema:
            place = place._replace(may_close=False)
        part: Schema = {}
        for keyword, value in schema.items():
            where = f"{keyword} at {place.path}"
            if keyword == "$ref":
                part[keyword] = self._refer(value, where, place)
            elif keyword == "oneOf" and "anyOf" not in schema:
                part |= self._one_of(value, place)
            elif keyword in (*_MAPS, *_LISTS, *_SINGLES):
                part[keyword] = self._below(keyword, value, place)
            elif _cannot_enforce(keyword, value):
                if self._strict:
                    what = f"the format {value!r:.40}" if keyword == "format" else "it"
                    raise Unenforceable(f"{where} cannot be enforced; leave {what} out")
            elif keyword in _VALUES:
                part[keyword] = self._value(keyword, value, where)
        if place.tag in part.get("properties", ()):
            part["required"] = list(dict.fromkeys([*part.get("required", []), place.tag]))
        return _closed(part) if place.may_close else part

    def _reach(self, where: str, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_SCHEMA_DEPTH:
            raise Unenforceable(f"{where} is nested over {MAX_SCHEMA_DEPTH} deep; flatten it")

    def _below(self, keyword: str, value: Any, above: _Place, tag: str | None = None) -> Any:
        is_alone = keyword not in ("oneOf", "allOf") or (isinstance(value, list) and len(value) < 2)
        may_close = above.may_close and is_alone
        place = above.below(keyword)._replace(depth=above.depth + 1, may_close=may_close)
        if keyword in _MAPS:
            if not isinstance(value, dict) or len(value) > MAX_SCHEMA_PROPERTIES:
                raise Unenforceable(
                    f"{keyword} at {above.path} is out of bounds; "
                    f"map up to {MAX_SCHEMA_PROPERTIES} names to schemas"
                )
            self._limits.spend(place.path, "characters", sum(map(len, value)))
            for pattern in value if keyword == "patternProperties" else ():
                self._limits.spend(place.path, "patternProperties", 1)
                self._value("pattern", pattern, place.path)
            return {key: self.part(item, place.below(key)) for key, item in value.items()}
        if isinstance(value, list) and keyword in (*_LISTS, "items"):
            items = enumerate(value)
            return [self.part(item, place.below(at)._replace(tag=tag)) for at, item in items]
        if keyword in _LISTS:
            raise Unenforceable(f"{keyword} at {above.path} is not a list; give a list of schemas")
        return self.part(value, place)

    def _one_of(self, branches: Any, place: _Place) -> Schema:
        """llguidance takes a `oneOf` only if it sees, without any `$ref`, that no two overlap."""
        tag = self._find_tag(branches, place.path) if isinstance(branches, list) else None
        keyword = "oneOf" if tag is None and self._strict else "anyOf"
        return {keyword: self._below(keyword, branches, place, tag)}

    def _find_tag(self, branches: list[Any], path: str) -> str | None:
        """A property that every branch, which is an object, fixes to strings of its own."""
        tags: dict[str, list[str]] | None = None
        for branch in branches:
            if isinstance(branch, dict) and "$ref" in branch:
                branch = self._look_up(branch["$ref"], f"$ref at {path}")
            match branch:
                case {"type": "object", "properties": dict(properties)}:
                    self._limits.spend(f"oneOf at {path}", "characters", len(properties))
                    known = properties.keys() if tags is None else tags.keys() & properties
                    fixed = {key: _fixed_strings(properties[key]) for key in sorted(known)}
                    self._limits.spend(path, "characters", sum(map(len, fixed.values())))
                    tags = {key: (tags or {}).get(key, []) + v for key, v in fixed.items() if v}
                case _:
                    return None
        return next((key for key, v in (tags or {}).items() if len(set(v)) == len(v)), None)

    def _value(self, keyword: str, value: Any, where: str) -> Any:
        if wanted := _wanted_instead(keyword, value):
            raise Unenforceable(f"{where} is {value!r:.40}; give {wanted}")
        try:
            text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except ValueError:
            raise Unenforceable(f"{where} holds a number that JSON lacks; leave it out") from None
        self._limits.spend(where, "characters", len(text))
        if keyword == "pattern":
            self._limits.spend(where, "characters of patterns", len(value))
        if keyword in ("enum", "const"):
            self._limits.spend(where, "parts", _count_values(value))
        # Schemas from typed languages give a type's whole range, which llguidance cannot take.
        if keyword in _COUNTS:
            return min(value, MAX_SCHEMA_COUNT)
        if keyword in ("minimum", "exclusiveMinimum"):
            return max(value, -_LARGEST_BOUND)
        return min(value, _LARGEST_BOUND) if keyword in ("maximum", "exclusiveMaximum") else value

    def _refer(self, reference: Any, where: str, place: _Place) -> str:
        target, use = self._look_up(reference, where), (reference, place.may_close, place.tag)
        if use not in self._keys:
            key = self._keys[use] = str(len(self._keys))
            deepest, self._deepest = self._deepest, place.depth
            inside = place._replace(path=reference[-200:], depth=place.depth + 1)
            self.definitions[key] = _as_object(self.part(target, inside))
            self._heights[key] = self._deepest - place.depth
            self._deepest = max(deepest, self._deepest)
        self._reach(where, place.depth + self._heights.get(self._keys[use], 0))
        return f"#/$defs/{self._keys[use]}"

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


def _as_object(schema: Schema | bool) -> Schema:
    return schema if isinstance(schema, dict) else {} if schema else {"allOf": [False]}


def _closed(schema: Schema) -> Schema:
    """An object gets only the properties that it lists, unless it asks for others.

    JSON Schema would allow any, and a small model would then make up its own.
    """
    listed = schema.get("properties")
    if not listed or schema.keys() & {"additionalProperties", "minProperties"}:
        return schema
    is_complete = listed.keys() >= set(schema.get("required", ()))
    return schema | {"additionalProperties": False} if is_complete else schema


def _fixed_strings(schema: Any) -> list[str]:
    match schema:
        case {"const": str(text)}:
            return [text]
        case {"enum": list(values)} if all(isinstance(value, str) for value in values):
            return values
    return []


def _cannot_enforce(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return value not in FORMATS
    return keyword in _UNENFORCEABLE and (keyword, value) not in _ALWAYS_TRUE


def _wanted_instead(keyword: str, value: Any) -> str | None:
    """What the keyword should have been, if it is not that."""
    if keyword in _COUNTS:
        most = MAX_SCHEMA_COUNT if keyword.startswith("min") else math.inf
        fits = type(value) is int and 0 <= value <= most
        return None if fits else f"a whole number from 0 to {MAX_SCHEMA_COUNT}"
    if keyword in _BOUNDS:
        fits = isinstance(value, int | float) and -math.inf < value < math.inf
        return None if fits else "a number"
    if keyword == "pattern":
        return None if isinstance(value, str) else "a string"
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
