"""Writes a grammar in llguidance's dialect of Lark.

Its lexer is greedy, and never goes back. So free text and the markup that ends it must be one
lexeme, or the text would swallow the markup. A control token can be no part of a lexeme.
"""

import json
import re
from collections.abc import Iterable

from lumabri.engine.grammar.schemas import Schema, Unenforceable
from lumabri.engine.text.vocabulary import Vocabulary

ANY_TEXT = "/(?s:.*)/"

# White space is bounded, since a model that has lost its way would write it for ever.
INDENTED = r" |\n[ \t]{0,32}"
ONE_LINE = " "

# Otherwise the mask would allow only one way to split a fixed text into tokens.
_OPTIONS = '%llguidance {"no_forcing": true}'

# These are llguidance's messages that do not name their keyword, or advise one of its options.
_FAULTS = {
    "oneOf constraints": "oneOf has branches that one value might both fit, so use anyOf",
    "schema too large": "allOf, or keywords beside anyOf or $ref, give too many combinations",
    "circular references": "a $ref that leads back to itself has other keywords beside it",
    "if regex is empty": "a pattern is too complex for the keywords beside it",
    "regex for": "minimum or maximum is too extreme",
    "multiple of": "multipleOf is not a number above zero with few digits",
    "min/maxProperties": "minProperties or maxProperties stands beside optional properties",
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def json_value(schema: Schema, space: str = INDENTED) -> str:
    options = {"x-guidance": {"whitespace_pattern": space}}
    return f"%json {json.dumps(schema | options, ensure_ascii=False)}"


def find_fault(source: str) -> str | None:
    """Why llguidance cannot compile a grammar that names no control token, if it cannot."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {source}")
    return plain_fault(messages[0]) if failed else None


def plain_fault(message: str) -> str:
    """One of llguidance's messages, without its quotation of our grammar."""
    cause = re.split(r"\n\s*\d+ \||\n<|\n\s*while processing", message)[0]
    cause = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", cause)
    return " ".join(cause.split())[:300]


def check_enforceable(schema: Schema) -> None:
    if fault := find_fault(json_value(schema)):
        fault = next((ours for theirs, ours in _FAULTS.items() if theirs in fault), fault)
        fault = fault.replace("regex parse error:", "a pattern cannot be enforced:")
        raise Unenforceable(f"{fault}; simplify the schema")


class Lark:
    """Its methods give expressions, and it keeps the definitions that they need."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._controls, self._control_ids = vocabulary.controls, vocabulary.control_ids
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        lines = (f"{name}: {body}" for (_, body), name in self._names.items())
        return "\n".join([_OPTIONS, f"start: {start}", *lines, ""])

    def rule(self, *parts: str) -> str:
        return self._define("rule", " ".join(parts))

    def lexeme(self, *parts: str) -> str:
        return self._define("LEXEME", " ".join(parts))

    def is_plain(self, markup: str) -> bool:
        """Whether the model spells all of it as text."""
        return len(self._controls.split(markup)) == 1

    def markup(self, markup: str) -> str:
        """Fixed text, with a control token wherever it spells one."""
        parts = enumerate(self._controls.split(markup))
        return " ".join(
            f"<[{self._control_ids[part]}]>" if index % 2 else literal(part)
            for index, part in parts
            if part
        )

    def tag(self, before: str, name: str, after: str) -> str:
        """Markup around a client's text, which stays text whatever it spells."""
        *opening, left = self._controls.split(before)
        right, *closing = self._controls.split(after)
        parts = self.markup("".join(opening)), literal(left + name + right)
        return " ".join([*parts, self.markup("".join(closing))])

    def without(self, text: str, needles: Iterable[str]) -> str:
        """The lexeme `text`, where it has none of the needles. Text never has a control token."""
        if not (plain := [literal(needle) for needle in needles if self.is_plain(needle)]):
            return text
        return self.lexeme(f"{text} & ~({ANY_TEXT} {either(plain)} {ANY_TEXT})")

    def until(self, text: str, markup: str) -> str:
        """The lexeme `text`, and then the markup."""
        plain, *rest = self._controls.split(markup)
        text = self.without(text, [markup.strip()])
        ended = self.lexeme(text, literal(plain)) if plain else text
        return f"{ended} {self.markup(''.join(rest))}"

    def _define(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")
