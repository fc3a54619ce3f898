"""Keeps a control token apart from text that only spells one.

Prompts and replies are worked on as strings, where the two would look alike. Lone
surrogates tell them apart; no valid text can hold one, so nobody outside can forge them.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix

QUOTE = "\udc00"
"""In a prompt, it follows the first character of text that spells a control token."""

CUT = "\udc01"
"""In a prompt, it ends a run of text that is encoded on its own."""

MARK = "\udc02"
"""In a reply, it comes before a real control token."""

HERE = "\udc03"
"""It is put into a message, to find that place again in what the template writes."""


def _longest_of(spellings: list[str], forks_left: int = 8) -> str:
    """A pattern for spellings in descending order, which puts each before its own beginnings.

    It is a tree. A flat list would try a thousand control tokens at every `<` of a client's text.
    """
    shared = commonprefix(spellings)  # noqa: RUF071
    rests = [spelling[len(shared) :] for spelling in spellings]
    if len(rests) == 1 or not forks_left:
        branches = list(map(re.escape, rests))
    else:
        by_first = groupby(rests, key=lambda rest: rest[:1])
        branches = [_longest_of(list(group), forks_left - 1) for _, group in by_first]
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"


class Controls:
    """A vocabulary's control tokens: those that give a conversation its structure."""

    def __init__(self, spellings: Iterable[str], hidden: Iterable[str]) -> None:
        self._hidden = frozenset(hidden)
        ordered = sorted(spellings, reverse=True)
        self._any = _longest_of(ordered) if ordered else "(?!)"
        self._token = re.compile(f"({self._any})")

    def quote(self, text: str) -> str:
        """`text` as it goes into a prompt, where it cannot end a turn or forge one."""
        if not self._token.search(text):
            return text
        return re.sub(f"(?s)(?={self._any}).", rf"\g<0>{QUOTE}", text)

    def split(self, prompt: str) -> list[str]:
        """Text and control tokens by turns, beginning and ending with text."""
        return self._token.split(prompt)

    def mark(self, markup: str) -> str:
        """`markup` as it looks in a reply, when the model writes it with control tokens."""
        return self._token.sub(rf"{MARK}\1", markup)

    def quote_unmarked(self, reply: str) -> str:
        """Part of a reply, written the way a prompt is, so that plain patterns can parse it."""
        text, *marked = reply.split(MARK)
        split = (self._token.split(part, maxsplit=1) for part in marked)
        return self.quote(text) + "".join(token + self.quote(rest) for _, token, rest in split)

    def show(self, reply: str) -> str:
        """Part of a reply as the user sees it, without the tokens that the tokenizer hides."""
        text, *marked = reply.split(MARK)
        for part in marked:
            token = self._token.match(part)
            text += part[token.end() :] if token and token[0] in self._hidden else part
        return text
