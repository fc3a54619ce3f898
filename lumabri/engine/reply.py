"""One reply of a model, as it streams and after it has ended."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

from lumabri import kernels
from lumabri.engine.generate.generation import Generation, Token
from lumabri.engine.generate.room import Room
from lumabri.engine.prompts import Prompt
from lumabri.engine.receipt import Receipt
from lumabri.engine.text.controls import MARK
from lumabri.engine.text.events import Answer, Echo, Event, Logprob, Reasoning, Scored, ToolCall
from lumabri.engine.text.reader import Reader
from lumabri.engine.text.vocabulary import Decoder
from lumabri.telemetry import Counts

if TYPE_CHECKING:
    from lumabri.engine.model import Model


@dataclass(frozen=True, kw_only=True)
class Summary(Counts):
    """What `--json` prints. Replies that overlap in time share their `Counts`."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, object]]
    finish_reason: str | None
    stop_string: str | None
    reasoning_tokens: int
    prompt_ids: list[int]
    token_ids: list[int]
    logits_sha256: str
    model: str
    quant: str
    model_root: str
    seed: int
    date: str | None
    options: dict[str, Any]
    tools: list[dict[str, Any]]
    reused: int
    dropped: int
    guesses: int
    guesses_accepted: int
    prefill_s: float
    decode_s: float
    prefill_tok_s: float
    decode_tok_s: float


class Reply:
    """Iterate over it for the answer's text, or over `events()` for everything.

    One thread reads it, once. Its attributes always describe what has been read so far.
    After a failure, reading it or taking its `message` raises the same error again.
    """

    def __init__(
        self,
        generation: Generation,
        reader: Reader,
        prompt: Prompt,
        *,
        seed: int,
        options: dict[str, Any],
        logprobs: int | None,
        echo: bool,
        scores_prompt: bool,
        counts_before: Counts,
        model: "Model",
    ) -> None:
        self.prompt_ids, self.date, self.dropped = prompt.ids, prompt.date, prompt.dropped
        self.seed = seed
        self.text = self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: str | None = None
        self._generation, self._reader, self._logprobs = generation, reader, logprobs
        self._model, self._tally = model, model.tally
        self._options, self._tools, self._begun = options, prompt.tools, prompt.begun
        self._reasoning_tokens = 0
        self._echo, self._scores_prompt = echo, scores_prompt
        self._counts_before = counts_before
        self._counts_after: Counts | None = None
        self._error: Exception | None = None
        self._events = self._run()

    def __iter__(self) -> Iterator[str]:
        return (event.text for event in self.events() if isinstance(event, Answer))

    def events(self) -> Iterator[Event]:
        self._check_sound()
        return self._events

    def read(self) -> str:
        """Wait for the end, and return the whole answer."""
        for _ in self.events():
            pass
        return self.text

    def keep_within(self, room: Room) -> None:
        """For a server with a budget of memory. Call it before reading."""
        self._generation.keep_within(room)

    def cancel(self) -> None:
        """Make the reply end soon, as "cancelled". Any thread may call it."""
        self._generation.cancel()

    def close(self) -> None:
        """Stop now, keeping what has been read."""
        self._generation.close()
        self._events = iter(())
        self.finish_reason = self.finish_reason or "cancelled"
        self._counts_after = self._counts_after or self._tally.read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def token_ids(self) -> list[int]:
        """The generated ids, with the stop token if one ended the reply."""
        return list(self._generation.token_ids)

    @property
    def unchecked_text(self) -> str:
        """What has been drawn beyond the text so far, and may be taken back. For any thread."""
        vocabulary = self._reader.vocabulary
        decoder = Decoder(vocabulary, continues=True)
        text = "".join(map(decoder.step, self._generation.unchecked_ids))
        # Its first token may finish a character that the last checked token began.
        return vocabulary.controls.show(text).lstrip("\ufffd")

    @property
    def reused(self) -> int:
        """How many of the prompt's tokens did not have to be computed again."""
        return self._generation.reused

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation, with any beginning that it had."""
        self._check_sound()
        content = self._begun.get("content", "") + self.text
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning := self._begun.get("reasoning_content", "") + self.reasoning:
            message["reasoning_content"] = reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_openai() for call in self.tool_calls]
        return message

    def summary(self) -> Summary:
        generation, token_ids = self._generation, self.token_ids
        return Summary(
            **asdict((self._counts_after or self._tally.read()) - self._counts_before),
            text=self.text,
            reasoning=self.reasoning,
            tool_calls=[call.to_openai() for call in self.tool_calls],
            finish_reason=self.finish_reason,
            stop_string=self._reader.stop_string,
            reasoning_tokens=self._reasoning_tokens,
            prompt_ids=list(map(int, self.prompt_ids)),
            token_ids=token_ids,
            logits_sha256=generation.logits_sha256,
            model=self._model.name,
            quant=self._model.quant,
            model_root=self._model.root,
            seed=self.seed,
            date=self.date,
            options=self._options,
            tools=self._tools,
            reused=self.reused,
            dropped=self.dropped,
            guesses=generation.guesses[0],
            guesses_accepted=generation.guesses[1],
            prefill_s=generation.prefill_s,
            decode_s=generation.decode_s,
            prefill_tok_s=_rate(len(self.prompt_ids) - self.reused, generation.prefill_s),
            # The first token belongs to the prefill.
            decode_tok_s=_rate(len(token_ids) - 1, generation.decode_s),
        )

    def receipt(self) -> Receipt:
        """What it takes to check the reply so far. Save it, or give it to `Model.verify`."""
        self._check_sound()
        summary = self.summary()
        return Receipt(**{f.name: getattr(summary, f.name) for f in fields(Receipt)})

    def _check_sound(self) -> None:
        if self._error:
            raise self._error

    def _run(self) -> Iterator[Event]:
        try:
            if self._echo:
                yield from self._echo_prompt()
            for token in self._generation:
                if self._logprobs is not None:
                    yield self._score(token, self._logprobs)
                self._reasoning_tokens += self._reader.is_reasoning
                yield from map(self._note, self._reader.step(token.id))
                if self._reader.stopped:
                    self._generation.cancel()  # Unlike `close`, this waits for open checks.
            yield from map(self._note, self._reader.finish())
            reason = "stop" if self._reader.stopped else self._generation.finish_reason
            self.finish_reason = "tool_calls" if self.tool_calls and reason == "stop" else reason
        except Exception as error:
            self._error, self.finish_reason = error, "error"
            raise
        finally:
            self.close()

    def _echo_prompt(self) -> Iterator[Echo]:
        vocabulary, ids = self._reader.vocabulary, list(map(int, self.prompt_ids))
        decoder, last = Decoder(vocabulary), len(ids) - 1
        tokens = self._generation.prompt_tokens(last)
        for position, token_id in enumerate(ids):
            score = None
            if position and self._scores_prompt:
                if (token := next(tokens, None)) is None:
                    return  # The reply has been cancelled.
                score = None if self._logprobs is None else self._score(token, self._logprobs)
            text = decoder.step(token_id) + (decoder.flush() if position == last else "")
            # The tokenizer's own opening token was no part of the text.
            is_opening = not position and vocabulary.encode_document("")[:1] == [token_id]
            text = "" if is_opening else text.replace(MARK, "")
            yield Echo(token_id, vocabulary.piece(token_id), text, score)

    def _note(self, event: Event) -> Event:
        match event:
            case Answer(text):
                self.text += text
            case Reasoning(text):
                self.reasoning += text
            case ToolCall():
                # Unique within a conversation, and as reproducible as the rest of the reply.
                place = repr((self.prompt_ids, len(self.tool_calls), event)).encode()
                event = replace(event, id=f"call_{hashlib.sha256(place).hexdigest()[:24]}")
                self.tool_calls.append(event)
        return event

    def _score(self, token: Token, rivals: int) -> Scored:
        logprobs = kernels.log_softmax(token.logits)
        best = kernels.top_k(token.logits, rivals).tolist() if rivals else []
        chosen, *top = (
            Logprob(i, self._reader.vocabulary.piece(i), float(logprobs[i]))
            for i in [token.id, *best]
        )
        return Scored(chosen, tuple(top))


def _rate(tokens: int, seconds: float) -> float:
    return max(tokens, 0) / seconds if seconds else 0.0
