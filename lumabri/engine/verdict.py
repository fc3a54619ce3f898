"""Checks a receipt against a model: its tokens, its logits, its text and its ending.

The receipt names every token, so all positions can run at once, in batched passes. That is what
makes a check much quicker than the reply, which had to wait for each token in turn.
"""

import hashlib
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

from lumabri import kernels
from lumabri.engine.generate.constraints import Constraint, DeadEnd, TokenIds
from lumabri.engine.generate.generation import Generator
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.grammar.demand import DEMAND_OPTIONS
from lumabri.engine.grammar.grammars import Grammars
from lumabri.engine.options import (
    RECORDED_OPTIONS,
    SAMPLING_OPTIONS,
    check_options,
    check_sampling,
    merge_options,
    record_options,
)
from lumabri.engine.prompts import Prompt
from lumabri.engine.receipt import Json, Receipt
from lumabri.engine.text.controls import QUOTE
from lumabri.engine.text.events import Answer, Event, Reasoning, ToolCall
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.reader import Reader
from lumabri.engine.text.vocabulary import Decoder, Vocabulary
from lumabri.errors import BadInput
from lumabri.kernels import Floats
from lumabri.telemetry import Progress

_ROWS_AT_ONCE = 64  # The logits of this many positions are shared out among the threads.
_FINISHED = ("stop", "length", "tool_calls")


@dataclass(frozen=True)
class WrongToken:
    position: int  # Its index in `token_ids`.
    id: int
    drawn_id: int  # What the model draws there, after the receipt's earlier tokens.


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What checking a receipt found. docs/receipts.md describes the fields."""

    verified: bool
    problems: dict[str, str]
    first_wrong: int | None
    wrong_tokens: list[WrongToken]
    tokens: int
    prompt: str
    text: str
    reasoning: str
    tool_calls: list[Json]
    seed: int
    options: Json
    unrecorded: list[str]
    verify_s: float


def verify(
    receipt: Receipt,
    given: Mapping[str, Any],
    generator: Generator,
    text_format: ChatFormat,
    grammars: Grammars,
    vocab_size: int,
    progress: Progress,
) -> Verdict:
    """`given` has options for a receipt that does not record them."""
    started = time.perf_counter()
    options = merge_options(receipt.options, check_options(given))
    chosen = {name: options[name] for name in SAMPLING_OPTIONS if name in options}
    sampling = check_sampling(text_format.sampling | chosen | {"seed": receipt.seed})
    stop, max_new = options.get("stop", []), options.get("max_new")
    largest = max([*receipt.prompt_ids, *receipt.token_ids, *sampling.logit_bias])
    if largest >= vocab_size or min(sampling.logit_bias, default=0) < 0:
        raise BadInput(f"the receipt has a token that the model lacks; ids are below {vocab_size}")

    prompt = _spell(receipt.prompt_ids, text_format.vocabulary)
    demanded = {name: options[name] for name in DEMAND_OPTIONS if name in options}
    asked = Prompt(receipt.prompt_ids, prompt if receipt.date else None, tools=receipt.tools or [])
    constraint = grammars.compile(grammars.constrain(asked, **demanded)) if demanded else None
    wrong, logits_sha256 = _draw_again(receipt, sampling, constraint, generator, progress)
    reading = _Reading(receipt, text_format, stop, prompt)

    problems = reading.problems(max_new)
    if logits_sha256 != receipt.logits_sha256:
        problems = {"logits_sha256": "the model's logits have another digest"} | problems
    if wrong:
        problems["token_ids"] = _describe(wrong, len(receipt.token_ids), text_format.vocabulary)
    elif not receipt.token_ids:
        problems["token_ids"] = "the receipt has no tokens, so nothing shows that the model ran"
    unrecorded = [name for name in RECORDED_OPTIONS if name not in receipt.options]
    if receipt.tool_calls and receipt.tools is None:
        unrecorded.append("tools")
    if receipt.text is None:
        unrecorded.append("text")
    return Verdict(
        verified=not problems,
        problems=problems,
        first_wrong=wrong[0].position if wrong else None,
        wrong_tokens=wrong,
        tokens=len(receipt.token_ids),
        prompt=prompt.replace(QUOTE, "\\"),
        text=_joined(reading.events, Answer),
        reasoning=_joined(reading.events, Reasoning),
        tool_calls=[{"name": call.name, "arguments": call.arguments} for call in reading.calls],
        seed=receipt.seed,
        options=record_options(sampling, stop, max_new) | demanded,
        unrecorded=unrecorded,
        verify_s=time.perf_counter() - started,
    )


def _draw_again(
    receipt: Receipt,
    sampling: Sampling,
    constraint: Constraint | None,
    generator: Generator,
    progress: Progress,
) -> tuple[list[WrongToken], str]:
    """The tokens that the model would not draw, and the digest of its logits."""
    claimed, prompt_length = receipt.token_ids, len(receipt.prompt_ids)
    ids, digest = receipt.prompt_ids + claimed, hashlib.sha256()
    drawn: list[int] = []

    masks = _allowed_tokens(constraint, claimed)

    def draw(position: int, logits: Floats, allowed: TokenIds | None) -> int:
        return sampling.draw(logits, ids[: prompt_length + position], prompt_length, allowed)

    if claimed:
        progress("Replaying the reply", 0, len(claimed))
        rows = generator.replay(ids[:-1], prompt_length - 1)
        # Drawing from a large vocabulary costs a good part of a batched pass, so it gets every
        # core too.
        with ThreadPoolExecutor(kernels.describe().threads) as threads:
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                draws = threads.map(draw, range(len(drawn), len(claimed)), batch, masks)
                for logits in batch:
                    digest.update(logits.data)
                drawn += draws
                progress("Replaying the reply", len(drawn), len(claimed))
    pairs = enumerate(zip(claimed, drawn, strict=True))
    wrong = [WrongToken(at, token, right) for at, (token, right) in pairs if token != right]
    return wrong, digest.hexdigest()


def _allowed_tokens(constraint: Constraint | None, claimed: list[int]) -> Iterator[TokenIds | None]:
    """What may stand at each position. After a token that may not, which is wrong, anything may."""
    if constraint:
        matcher = constraint.follow([])
        for position, token in enumerate(claimed):
            try:
                allowed = matcher.allowed()
            except DeadEnd as error:
                raise BadInput(f"the receipt goes on at position {position}, but {error}") from None
            yield allowed
            if token not in allowed:
                break
            matcher.advance(token)
    yield from repeat(None)


def _describe(wrong: list[WrongToken], total: int, vocabulary: Vocabulary) -> str:
    def named(token: int) -> str:
        return f"{token} {vocabulary.piece(token).decode(errors='replace')!r}"

    first = wrong[0]
    return (
        f"the model does not draw {len(wrong):,} of the {total:,} tokens; the first is at position "
        f"{first.position}, where the receipt has {named(first.id)} and the model draws "
        f"{named(first.drawn_id)}"
    )


def _spell(ids: list[int], vocabulary: Vocabulary) -> str:
    """The prompt as `ChatFormat.write` gives it, with a name for each id that spells nothing."""
    decoder = Decoder(vocabulary)
    parts = [
        decoder.step(token) if vocabulary.piece(token) else f"{decoder.flush()}<token {token}>"
        for token in ids
    ]
    return vocabulary.controls.quote_unmarked("".join(parts) + decoder.flush())


def _joined(events: Iterable[Event], kind: type[Answer | Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


class _Reading:
    """What a receipt's tokens say, read as the reply itself read them."""

    def __init__(
        self, receipt: Receipt, text_format: ChatFormat, stop: list[str], prompt: str
    ) -> None:
        self._receipt = receipt
        is_chat = receipt.date is not None
        functions = (tool["function"] for tool in receipt.tools or [])
        schemas = {function["name"]: function.get("parameters") for function in functions}
        reader = Reader(text_format, stop, prompt if is_chat else None, schemas)

        self.events: list[Event] = []
        self._events_before_last_token = 0
        self._stopped_at: int | None = None
        for position, token in enumerate(receipt.token_ids):
            self._events_before_last_token = len(self.events)
            self.events += reader.step(token)
            if reader.stopped or token in text_format.stop_ids:
                self._stopped_at = position
                break
        self.events += reader.finish()
        self._has_stopped = reader.stopped or self._stopped_at is not None
        self.calls = [event for event in self.events if isinstance(event, ToolCall)]

    def problems(self, max_new: int | None) -> dict[str, str]:
        """A sentence for each field of the receipt that its tokens contradict."""
        receipt, problems = self._receipt, {}
        if not self._says(receipt.text, Answer):
            problems["text"] = "the receipt's text is not what its tokens say"
        if not self._says(receipt.reasoning, Reasoning):
            problems["reasoning"] = "the receipt's reasoning is not what its tokens say"
        if not self._makes_calls(receipt.tool_calls):
            problems["tool_calls"] = "the receipt's tool calls are not what its tokens say"
        if wrong_ending := self._wrong_ending(max_new):
            problems["finish_reason"] = wrong_ending
        return problems

    def _says(self, claim: str | None, kind: type[Answer | Reasoning]) -> bool:
        whole = _joined(self.events, kind)
        if claim is None or claim == whole:
            return True
        # A reply that was closed early may not have given out all that its last token spelled.
        given_out = _joined(self.events[: self._events_before_last_token], kind)
        is_unfinished = self._receipt.finish_reason not in _FINISHED
        return is_unfinished and whole.startswith(claim) and claim.startswith(given_out)

    def _makes_calls(self, claim: list[Json] | None) -> bool:
        if claim is None:
            return True
        claimed = [(call["function"]["name"], call["function"]["arguments"]) for call in claim]
        made = [(call.name, call.arguments) for call in self.calls]
        if self._receipt.finish_reason not in _FINISHED:
            return claimed == made[: len(claimed)]
        # The API gives only the first call to a client that cannot take several.
        return claimed in (made, made[:1])

    def _wrong_ending(self, max_new: int | None) -> str | None:
        claim, length = self._receipt.finish_reason, len(self._receipt.token_ids)
        if self._stopped_at not in (None, length - 1):
            return f"the reply ends at position {self._stopped_at}, but the receipt goes on"
        if max_new is not None and length > max_new:
            return f"the reply has {length:,} tokens, but max_new is {max_new:,}"
        if self._has_stopped:
            ending = "tool_calls" if self.calls else "stop"
        else:
            ending = "length" if max_new in (None, length) else "cancelled"
        if claim in _FINISHED and claim != ending:
            return f"the receipt's finish_reason is {claim}, but its tokens do not end that way"
        return None
