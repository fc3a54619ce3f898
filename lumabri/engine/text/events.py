"""What a reply is made of."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Answer:
    """More of the text that is meant for the user."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """More of what the model says to itself."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """One whole call of a tool that the conversation offered."""

    name: str
    arguments: str  # a JSON object
    id: str = ""

    def to_openai(self) -> dict[str, object]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Logprob(NamedTuple):
    """How likely the model found a token, before temperature, penalties and bias."""

    id: int
    piece: bytes  # the token's text, which may end inside a character
    logprob: float


@dataclass(frozen=True)
class Scored:
    """A generated token and its likeliest rivals. It comes before the text that it completes."""

    token: Logprob
    top: tuple[Logprob, ...]


@dataclass(frozen=True)
class Echo:
    """One token of the prompt, with the text that it completes."""

    id: int
    piece: bytes
    text: str
    score: Scored | None  # The first has none, since nothing comes before it.


Event = Answer | Reasoning | ToolCall | Scored | Echo
