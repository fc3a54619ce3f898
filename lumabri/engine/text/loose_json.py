"""JSON as models write it when they slip: what can only have meant one thing is mended."""

import json
import re
from typing import Any

_DECODER = json.JSONDecoder(strict=False)  # It takes line breaks and tabs inside strings.
_PIECE = re.compile(r"""\s*("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][{},:]|[\w.+-]+)""", re.DOTALL)
_CLOSERS = {"{": "}", "[": "]"}
_ESCAPE_OR_QUOTE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|.)|\"""", re.DOTALL)
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def read_value(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. Raises `ValueError` if there is none.

    It mends Python's quotes and constants, keys without quotes, unknown escapes, a comma too many,
    and brackets that were never closed. A string that was never closed is not guessed at.
    """
    try:
        return _DECODER.raw_decode(text, start)
    except ValueError:
        mended, end = _mend(text, start)
        return _DECODER.decode(mended), end


def read_whole(text: str) -> Any:
    """As `read_value`, for a text that holds nothing else but closing brackets too many."""
    value, end = read_value(text := text.strip())
    if text[end:].strip("}] \n" if isinstance(value, dict | list) else ""):
        raise ValueError("there is more after the value")
    return value


def _mend(text: str, position: int) -> tuple[str, int]:
    pieces: list[str] = []
    awaited: list[str] = []  # These close the brackets that are open.

    def close() -> str:
        if pieces[-1] == ",":
            pieces.pop()
        pieces.append(awaited.pop())
        return pieces[-1]

    while (awaited or not pieces) and (found := _PIECE.match(text, position)):
        piece, position = found[1], found.end()
        if piece in awaited:
            while close() != piece:
                pass
        elif piece[0] in "\"'":
            pieces.append(f'"{_ESCAPE_OR_QUOTE.sub(_escaped, piece[1:-1])}"')
        elif piece == ":" and pieces and pieces[-1].isidentifier():
            pieces[-1:] = [f'"{pieces[-1]}"', piece]
        else:
            pieces.append(PYTHON_CONSTANTS.get(piece, piece))
            awaited += _CLOSERS.get(piece, "")
    if awaited and text[position:].lstrip()[:1] not in ("", "<", "`"):
        raise ValueError("the value breaks off")
    while awaited:
        close()
    return " ".join(pieces), position


def _escaped(found: re.Match[str]) -> str:
    piece = found[0]
    if piece in ('"', "\\'"):
        return '\\"' if piece == '"' else "'"
    return piece if len(piece) > 2 or piece[1] in '"\\/bfnrt' else "\\" + piece
