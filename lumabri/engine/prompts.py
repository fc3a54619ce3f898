"""From messages or text to a prompt. What cannot fit is refused before it has cost much."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lumabri.engine.errors import ContextFull
from lumabri.engine.generate.generation import list_ids
from lumabri.engine.generate.sampler import check_whole
from lumabri.engine.grammar.demand import show_schema
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.history import leading_systems
from lumabri.engine.text.messages import (
    Conversation,
    Message,
    Unsupported,
    check_date,
    check_messages,
    check_text,
    check_tools,
)
from lumabri.engine.text.template_options import with_options
from lumabri.limits import MAX_CHARS_PER_TOKEN, MAX_MESSAGE_CHARS_PER_TOKEN

Objects = Sequence[Mapping[str, Any]]

_SLICE_CHARS = 1 << 15


@dataclass(frozen=True)
class Prompt:
    """What a reply is asked with."""

    ids: list[int]
    text: str | None = None  # This is what the template wrote, and None for raw text.
    date: str | None = None
    dropped: int = 0
    tools: list[dict[str, Any]] = field(default_factory=list)
    begun: Message = field(default_factory=dict)  # The reply continues this message.
    grammar: str | None = None  # The reply must follow it,
    grammar_options: dict[str, Any] = field(default_factory=dict)  # as these asked.


class Prompts:
    """Makes one model's prompts. Any thread may use it."""

    def __init__(self, text_format: ChatFormat, context: int, date: str | None) -> None:
        self._format, self._context, self._date = text_format, context, date
        self.abilities = text_format.abilities

    def conversation(
        self,
        messages: Objects,
        tools: Objects | None,
        date: str | None,
        thinking: bool | str | None,
        continue_final: bool = False,
        template_options: Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
    ) -> Conversation:
        conversation = Conversation(
            check_messages(messages),
            check_tools(tools or []),
            check_date(date or self._date),
            thinking=None if isinstance(thinking, str) else thinking,
            effort=thinking if isinstance(thinking, str) else None,
        )
        conversation = show_schema(with_options(conversation, template_options), response_format)
        # DeepSeek's and Mistral's APIs mark such a message as `prefix`, and Moonshot's `partial`.
        if continue_final or messages[-1].get("prefix") or messages[-1].get("partial"):
            return _continuing(conversation)
        return conversation

    def chat(self, conversation: Conversation, max_new: int | None, fit: int | None) -> Prompt:
        """With `fit`, old turns go if so many tokens would leave the reply little room."""
        check_whole("max_new", max_new := max_new or 512)
        if fit is None:
            return self._write(conversation, self._context - 1)
        try:
            return self._write(conversation, fit - max(1, min(max_new, fit // 4)))
        except ContextFull:
            return self._shorten(conversation, fit // 2)

    def raw(self, prompt: str | Iterable[int]) -> Prompt:
        longest = self._context - 1
        if isinstance(prompt, str):
            self._check_text(prompt := check_text(prompt), longest)
            prompt = self._format.vocabulary.encode_document(prompt)
        return Prompt(self._check_ids(list_ids(prompt), longest))

    def _write(self, conversation: Conversation, longest: int) -> Prompt:
        """A prompt of at most `longest` tokens. Each check is cheap beside the step after it."""
        # A message or a tool is at least one token.
        parts = (*conversation.messages, *conversation.tools, *conversation.options.values())
        sizes = list(map(_count_chars, parts))
        least = sum(max(1, size // MAX_MESSAGE_CHARS_PER_TOKEN) for size in sizes)
        if least > self._context:
            length = f"{sum(sizes)} characters in {len(parts)} messages and tools"
            raise ContextFull(length, self._context)
        text = self._format.write(conversation, cut_chars=self._most_chars(longest) + 1)
        self._check_text(text, longest)
        ids = self._check_ids(self._format.vocabulary.encode_prompt(text), longest)
        begun = conversation.messages[-1] if conversation.continues else {}
        return Prompt(ids, text, conversation.date, tools=conversation.tools, begun=begun)

    def _shorten(self, conversation: Conversation, target: int) -> Prompt:
        """Drop whole turns. `target` is well below what fits, since each drop costs a prefill."""
        messages = conversation.messages
        kept = leading_systems(messages)
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"] or [kept]

        def write_from(start: int, longest: int) -> Prompt:
            rest = messages[:kept] + messages[start:]
            return self._write(replace(conversation, messages=rest), longest)

        def fits(start: int) -> bool:
            try:
                write_from(start, target)
            except ContextFull:
                return False
            return True

        start = starts[bisect_left(starts[:-1], True, key=fits)]
        return replace(write_from(start, self._context - 1), dropped=start - kept)

    def _most_chars(self, longest: int) -> int:
        return (longest + 1) * MAX_CHARS_PER_TOKEN

    def _check_text(self, text: str, longest: int) -> None:
        """Refuse what is far too long, without the memory and time of tokenizing all of it."""
        if len(text) > self._most_chars(longest):
            raise ContextFull(f"over {self._most_chars(longest)} characters", self._context)
        if len(text) <= max(_SLICE_CHARS, 2 * longest):
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(self._format.vocabulary.encode_prompt(text[start : start + _SLICE_CHARS]))
            if count > 2 * longest:  # A cut adds a few tokens, and never doubles them.
                raise ContextFull(f"over {longest} tokens", self._context)

    def _check_ids(self, ids: list[int], longest: int) -> list[int]:
        if len(ids) > longest:
            raise ContextFull(f"{len(ids)} tokens", self._context)
        return ids


def _continuing(conversation: Conversation) -> Conversation:
    *earlier, last = conversation.messages
    if last["role"] != "assistant" or "tool_calls" in last:
        raise Unsupported(
            "continue_final",
            "only an assistant's message without tool calls can be continued; end with one",
        )
    if last["content"] or "reasoning_content" in last:
        return replace(conversation, continues=True)
    return replace(conversation, messages=earlier or [{"role": "user", "content": ""}])


def _count_chars(value: Any) -> int:
    """About the length of its JSON, without the copy that writing that would make."""
    if isinstance(value, dict):
        return 2 + sum(len(key) + 4 + _count_chars(item) for key, item in value.items())
    if isinstance(value, list):
        return 2 + sum(map(_count_chars, value))
    return len(str(value)) + 2
