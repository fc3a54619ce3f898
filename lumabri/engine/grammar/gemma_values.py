"""Values in Gemma 4's notation, which is JSON with bare keys and a token for quotation marks.

llguidance constrains only real JSON, so lists and objects are spelled out here. Those whose schemas
say more than this can follow are written as JSON, which the reader takes too.
"""

import json
import re
from contextlib import suppress

from lumabri.engine.grammar.arguments import Argument, Arguments
from lumabri.engine.grammar.lark import Lark, either
from lumabri.engine.grammar.schemas import Schema, SchemaLimits, Unenforceable, definition
from lumabri.engine.text.dialects.gemma import QUOTATION_MARK

_DEEPEST = 4  # Values inside more lists and objects than this are JSON.
_LONGEST_COUNTED = 64  # So are lists whose length has a larger bound.
_SCALARS = ("number", "boolean", "null")
_OF_A_PLAIN_LIST = {"$defs", "type", "items", "minItems", "maxItems"}
_BARE_KEY = re.compile(r"[\w.$-]+")


class GemmaValues:
    def __init__(self, lark: Lark) -> None:
        self._lark, self._mark = lark, lark.markup(QUOTATION_MARK)
        self._limits = SchemaLimits()  # Once these are spent, the remaining values are JSON.
        self._written: dict[tuple[str, int], str] = {}

    def members(self, arguments: Arguments, depth: int = 0) -> str:
        """What stands between an object's braces. Gemma's template sorts the keys."""

        def member(argument: Argument, key: str) -> str:
            if argument.key and not _BARE_KEY.fullmatch(argument.key):
                key = f"{self._mark} {key} {self._mark}"
            return f'{key} ":" {self._value(argument, depth)}'

        return arguments.write_list(member, '","', order=str.lower)

    def _value(self, argument: Argument, depth: int) -> str:
        known = json.dumps(argument.schema), depth
        if known not in self._written:
            choices = [f"{self._mark} {argument.string} {self._mark}"] if argument.string else []
            if kinds := [kind for kind in _SCALARS if argument.allows(kind)]:
                choices.append(self._lark.rule(argument.only(*kinds)))
            for kind in ("array", "object"):
                if argument.allows(kind):
                    choices.append(self._container(argument, kind, depth + 1))
            self._written[known] = self._lark.rule(either(choices))
        return self._written[known]

    def _container(self, argument: Argument, kind: str, depth: int) -> str:
        whole = argument.schema
        with suppress(Unenforceable):
            if depth <= _DEEPEST:
                schema = _only_branch(whole, kind) | {"$defs": whole.get("$defs", {})}
                arguments = Arguments(self._lark, self._limits, schema, strict=True)
                if kind == "object":
                    return f'"{{" {self.members(arguments, depth)} "}}"'
                return f'"[" {self._items(schema, arguments, depth)} "]"'
        return self._lark.rule(argument.only(kind))

    def _items(self, schema: Schema, arguments: Arguments, depth: int) -> str:
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        is_plain = schema.keys() <= _OF_A_PLAIN_LIST and max(fewest, most or 0) <= _LONGEST_COUNTED
        item = arguments.argument(None, schema.get("items", True))
        if not (is_plain and item) or most == 0:
            raise Unenforceable("the list is not plain")
        value = self._value(item, depth)
        counts = f"{{{max(fewest - 1, 0)},{most - 1 if most else ''}}}"
        more = f'("," {value}){counts}' if most != 1 else ""
        return f"({value} {more}){'' if fewest else '?'}"


def _only_branch(whole: Schema, kind: str) -> Schema:
    """Look through references, and through a choice in which one branch can be of this kind."""
    schema = whole
    for _ in range(_DEEPEST):
        keywords = schema.keys() - {"$defs"}
        if keywords == {"$ref"}:
            branches = [definition(schema, whole)]
        elif keywords == {"anyOf"}:
            branches = [branch for branch in schema["anyOf"] if _may_be(branch, kind)]
        else:
            break
        if len(branches) != 1 or not isinstance(branches[0], dict):
            raise Unenforceable("there is no one branch")
        schema = branches[0]
    return schema


def _may_be(schema: Schema | bool, kind: str) -> bool:
    return schema if isinstance(schema, bool) else kind in schema.get("type", kind)
