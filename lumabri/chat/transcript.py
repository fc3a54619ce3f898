"""What has been said in a chat."""

from dataclasses import dataclass, field

from lumabri.chat.models import FinishedReply
from lumabri.engine.text.messages import Message


@dataclass
class Transcript:
    """A question joins `turns` only with its answer, since templates want roles to alternate."""

    system: str | None = None
    turns: list[Message] = field(default_factory=list)
    unanswered: str | None = None
    dropped: int = 0  # The model no longer sees this many `turns`, but `/save` writes them.
    saved: list[Message] | None = None  # The messages as they were last saved or loaded.

    @classmethod
    def of(cls, messages: list[Message]) -> "Transcript":
        system = next((m["content"] for m in messages if m["role"] == "system"), None)
        turns = [message for message in messages if message["role"] != "system"]
        unanswered = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else None
        return cls(system, turns, unanswered, saved=messages)

    def messages(self, start: int = 0) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        last = [] if self.unanswered is None else [{"role": "user", "content": self.unanswered}]
        return [*system, *self.turns[start:], *last]

    def ask(self, question: str) -> list[Message]:
        """The messages for the model. The question replaces one that got no answer."""
        self.unanswered = question
        return self.messages(self.dropped)

    def answer(self, reply: FinishedReply) -> None:
        if reply.message["content"] or reply.finish_reason != "cancelled":
            self.dropped += reply.summary.dropped if reply.summary else 0
            self.turns += [{"role": "user", "content": self.unanswered}, reply.message]
            self.unanswered = None

    def take_back(self) -> str | None:
        """The last question, with its answer forgotten."""
        while self.unanswered is None and any(turn["role"] == "user" for turn in self.turns):
            message = self.turns.pop()
            if message["role"] == "user":
                self.unanswered = message["content"]
        return self.unanswered
