"""A tool's arguments, for the formats that write each in a tag of its own and strings unquoted."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lumabri.engine.grammar.lark import (
    ANY_TEXT,
    ONE_LINE,
    Lark,
    either,
    find_fault,
    json_value,
    literal,
)
from lumabri.engine.grammar.schemas import Schema, SchemaLimits, Unenforceable, definition

_DATE = (
    r"([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    r"|(0[13578]|1[02])-31)|([1-9][0-9](0[48]|[2468][048]|[13579][26])|2000)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})?"
_URI_TEXT = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}"]
        + [f"{_GROUPS % left}::{_GROUPS % (5 - left)}" for left in range(6)]
    ),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}

_NOT_STRINGS = ["object", "array", "number", "boolean", "null"]
_OF_A_WHOLE_OBJECT = (
    *("$ref", "anyOf", "oneOf", "allOf", "enum", "const"),
    *("patternProperties", "minProperties", "maxProperties"),
)
# These would end a key's tag early, in one format or another.
_UNWRITABLE = re.compile(r'[<>"&\n]|^\s|\s$|^$')


@dataclass(frozen=True)
class Argument:
    """What one argument may be. Its expressions leave out the markup around it."""

    key: str | None  # None stands for any key that the schema does not list.
    string: str | None  # This lexeme has the strings that it may be, if any, without quotes.
    json: str
    schema: Schema

    def allows(self, *kinds: str) -> bool:
        return _allows(self.schema, list(kinds))

    def only(self, *kinds: str) -> str:
        """The JSON of its values of these types."""
        return json_value(_narrowed(self.schema, list(kinds)), ONE_LINE)


class Arguments:
    """The arguments of one tool, in the order of its schema."""

    def __init__(self, lark: Lark, limits: SchemaLimits, root: Schema, strict: bool) -> None:
        self._lark, self._limits, self._root = lark, limits, root
        self._object = root
        for _ in root.get("$defs", ()):  # Many tools' schemas only name their type.
            if self._object.keys() - {"$defs", "type"} == {"$ref"}:
                self._object = definition(self._object, root)
        if strict and (found := [k for k in _OF_A_WHOLE_OBJECT if k in self._object]):
            raise Unenforceable(
                f"{found[0]} at # cannot be enforced in this model's format for calls; "
                "move it into a property"
            )
        self._is_open = any(keyword in self._object for keyword in _OF_A_WHOLE_OBJECT)

    def write(self, write_one: Callable[[Argument, str], str], gap: str = "") -> str:
        """`write_one` also gets the key as a lexeme. `gap` may follow each argument."""
        parts = self._parts(write_one, self._properties())
        return " ".join(self._lark.rule(part, gap) + times for part, times in parts)

    def write_list(
        self, write_one: Callable[[Argument, str], str], comma: str, order: Callable[[str], str]
    ) -> str:
        """As `write`, with the keys sorted, and a comma between the arguments that are given."""
        properties = dict(sorted(self._properties().items(), key=lambda item: order(item[0])))
        # From the last argument back: what may follow one that is given, and what may come first.
        rest, first, may_be_empty = "", "", True
        for part, times in reversed(self._parts(write_one, properties)):
            part = self._lark.rule(part)
            later = self._lark.rule(f"({comma} {part}){times} {rest}")
            given = f"{part} {later if times == '*' else rest}"
            first = self._lark.rule(either([given, first]) if times and first else given)
            rest, may_be_empty = later, may_be_empty and bool(times)
        return f"{first}?" if first and may_be_empty else first

    def _properties(self) -> dict[str, Any]:
        others = self._object.get("additionalProperties", True)
        listed = self._object.get("properties", {})
        unlisted = (key for key in self._object.get("required", []) if key not in listed)
        return {**listed, **dict.fromkeys(unlisted, others)}

    def _parts(
        self, write_one: Callable[[Argument, str], str], properties: dict[str, Any]
    ) -> list[tuple[str, str]]:
        """Each argument, and how often it comes: once, `?` or `*`."""
        required = self._object.get("required", [])
        others = self._object.get("additionalProperties", True)
        parts = []
        for key, schema in properties.items():
            if _UNWRITABLE.search(key):
                raise Unenforceable(
                    f"properties at # has {key!r:.40}, which this model's format for calls "
                    "cannot write; rename it"
                )
            if argument := self.argument(key, schema):
                parts.append((write_one(argument, literal(key)), "" if key in required else "?"))
            elif key in required:
                raise Unenforceable(f"required at # has {key!r:.40}, which no value fits; drop it")
        invites_others = self._is_open or "additionalProperties" in self._object or not properties
        if invites_others and (argument := self.argument(None, others)):
            taken = f" & ~{either(map(literal, properties))}" if properties else ""
            any_key = self._lark.lexeme(f"/[a-zA-Z0-9_.$-]{{1,128}}/{taken}")
            parts.append((write_one(argument, any_key), "*"))
        return parts

    def argument(self, key: str | None, part: Any) -> Argument | None:
        schema = self._limits.tidy(part, self._root)
        string = _Strings(self._lark, schema).lexeme(schema) if _allows(schema, "string") else None
        if not string and not _allows(schema, _NOT_STRINGS):
            return None
        return Argument(key, string, self._lark.rule(json_value(schema, ONE_LINE)), schema)


def _narrowed(schema: Schema, kinds: str | list[str]) -> Schema:
    return {"type": kinds, "allOf": [schema], "$defs": schema.get("$defs", {})}


def _allows(schema: Schema, kinds: str | list[str]) -> bool:
    return "Unsatisfiable" not in (find_fault(json_value(_narrowed(schema, kinds))) or "")


class _Strings:
    """Finds the strings that a schema allows."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._referred: dict[str, str | None] = {}

    def lexeme(self, schema: Schema | bool) -> str | None:
        if isinstance(schema, bool):
            return ANY_TEXT if schema else None
        demands = [self._demand(keyword, schema) for keyword in schema]
        if None in demands:
            return None
        narrow = [demand for demand in demands if demand and demand != ANY_TEXT]
        return self._lark.lexeme(" & ".join(narrow)) if narrow else ANY_TEXT

    def _demand(self, keyword: str, schema: Schema) -> str | None:
        """The strings that one keyword allows."""
        value = schema[keyword]
        match keyword:
            case "type":
                return ANY_TEXT if "string" in value else None
            case "enum" | "const":
                values = value if keyword == "enum" else [value]
                return _any_of([literal(v) if isinstance(v, str) else None for v in values])
            case "minLength":
                return f"/(?s:.{{{value},}})/"
            case "maxLength":
                return f"/(?s:.{{0,{value}}})/"
            case "pattern":
                return _searched(value)
            case "format":
                return _regex(_FORMATS[value])
            case "anyOf" | "oneOf":  # llguidance has proved that no value fits two of a `oneOf`.
                return _any_of(list(map(self.lexeme, value)))
            case "allOf":
                parts = list(map(self.lexeme, value))
                return None if None in parts else f"({' & '.join(map(str, [ANY_TEXT, *parts]))})"
            case "$ref":
                if value not in self._referred:
                    self._referred[value] = None  # A circle adds no string.
                    self._referred[value] = self.lexeme(definition(schema, self._root))
                return self._referred[value]
        return ANY_TEXT


def _any_of(lexemes: list[str | None]) -> str | None:
    return either(filter(None, lexemes)) if any(lexemes) else None


def _searched(pattern: str) -> str:
    """JSON Schema looks for a pattern anywhere in the string."""
    before = "" if pattern.startswith("^") else ANY_TEXT
    after = "" if re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) else ANY_TEXT
    lexeme = f"({before} {_regex(pattern) if pattern else ''} {after})"
    if fault := find_fault(f"TEXT\nTEXT: {lexeme}"):
        raise Unenforceable(f"the pattern {pattern!r:.40} cannot be enforced ({fault}); change it")
    return lexeme


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"
