"""The models that a chat can talk to: one of ours, or an external Colibri engine."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Protocol

from lumabri.chat.privacy import PrivacyNotice
from lumabri.engine.text.events import Answer, Event, Reasoning
from lumabri.engine.text.messages import Message
from lumabri.telemetry import Progress

if TYPE_CHECKING:
    from lumabri.engine.model import Model
    from lumabri.engine.receipt import Receipt
    from lumabri.engine.reply import Summary
    from lumabri.mount.colibri import Engine
    from lumabri.swarm.connect import Swarm


@dataclass(frozen=True)
class FinishedReply:
    """A reply that has ended, and how it went."""

    message: Message
    finish_reason: str
    tokens: int
    tok_s: float
    record: Mapping[str, object]  # `--json` prints this.
    summary: "Summary | None" = None  # An external engine has neither of these.
    receipt: "Receipt | None" = None


@dataclass(frozen=True)
class PendingReply:
    """A reply under way, for a `ReplyThread` to read. Any thread may `cancel` it."""

    events: Callable[[], Iterator[Event]]
    cancel: Callable[[], None]
    close: Callable[[], None]
    summary: Callable[[], FinishedReply]
    dropped: int = 0  # How many old messages did not fit in the context.
    # What follows the events so far, and may be taken back.
    unchecked_text: Callable[[], str] = str


class ChatModel(Protocol):
    name: str
    description: str
    swarm: "Swarm | None"

    def begin_reply(self, messages: list[Message]) -> PendingReply: ...


class LumabriModel:
    """`options` are those of `Model.chat`."""

    def __init__(
        self, model: "Model", options: Mapping[str, Any], progress: Progress, privacy: PrivacyNotice
    ) -> None:
        self._privacy = privacy
        privacy.update(model.swarm)
        self._model, self._options, self._progress = model, options, progress
        self.name, self.swarm = model.name, model.swarm
        place = "on a swarm" if model.swarm else "on this machine"
        self.description = f"{model.quant} · {model.context:,} tokens of context · {place}"

    def begin_reply(self, messages: list[Message]) -> PendingReply:
        self._privacy.update(self.swarm)
        reply = self._model.chat(
            messages, drop_oldest=True, progress=self._progress, **self._options
        )

        def finish() -> FinishedReply:
            self._privacy.update(self.swarm)  # A member may have joined during the reply.
            summary = reply.summary()
            ending, tokens = summary.finish_reason or "cancelled", len(summary.token_ids)
            record = asdict(summary)
            return FinishedReply(
                reply.message,
                ending,
                tokens,
                summary.decode_tok_s,
                record,
                summary,
                reply.receipt(),
            )

        def unchecked_text() -> str:
            # On this machine alone, a token that waits to be read is as good as any.
            return reply.unchecked_text if self.swarm else ""

        return PendingReply(
            reply.events, reply.cancel, reply.close, finish, reply.dropped, unchecked_text
        )


class ColibriModel:
    """`options` are those of `Engine.chat`."""

    swarm: "Swarm | None" = None

    def __init__(self, engine: "Engine", options: Mapping[str, Any]) -> None:
        self._engine, self._options = engine, options
        self.name = engine.name
        self.description = f"on the engine {engine.binary.name}"
        self._reported_bytes = 0  # So the first reply's count includes the loading.

    def begin_reply(self, messages: list[Message]) -> PendingReply:
        reply = self._engine.chat(messages, **self._options)
        said: list[Answer | Reasoning] = []

        def events() -> Iterator[Event]:
            for event in reply.events():
                said.append(event)
                yield event

        def finish() -> FinishedReply:
            tokens, tok_s = (reply.stats.tokens, reply.stats.tok_s) if reply.stats else (0, 0.0)
            text, reasoning = (
                "".join(event.text for event in said if isinstance(event, kind))
                for kind in (Answer, Reasoning)
            )
            fetched_bytes = self._engine.tally.read().bytes_fetched - self._reported_bytes
            self._reported_bytes += fetched_bytes
            record = {
                "text": text,
                "reasoning": reasoning,
                "finish_reason": reply.finish_reason,
                "decode_tok_s": tok_s,
                "bytes_fetched": fetched_bytes,
            }
            message = {"role": "assistant", "content": text}
            message |= {"reasoning_content": reasoning} if reasoning else {}
            return FinishedReply(message, reply.finish_reason, tokens, tok_s, record)

        return PendingReply(events, reply.cancel, reply.close, finish)
