"""A model's text side, put together from the files that its publisher ships."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.text.controls import HERE
from lumabri.engine.text.dialects import choose_dialect
from lumabri.engine.text.history import write_whole
from lumabri.engine.text.messages import (
    Conversation,
    Unsupported,
    check_date,
    check_text,
    map_strings,
)
from lumabri.engine.text.template import Template
from lumabri.engine.text.template_options import EFFORT_NAMES, SWITCH_NAMES, check_read
from lumabri.engine.text.vocabulary import JsonVocabulary, Vocabulary
from lumabri.errors import BadInput
from lumabri.limits import MAX_HEADER_BYTES, MAX_TOKENIZER_BYTES
from lumabri.store.source import ByteSource, Extent

__all__ = ["ChatFormat", "Unsupported", "read_json"]

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_OWN_NAMES = {"messages", "tools", "add_generation_prompt", *_TOKEN_NAMES}

# Not `clear_thinking` or `preserve_thinking`, which are about earlier turns.
_SWITCH = re.compile(r"\benable_thinking\b|\bthinking is defined")


@dataclass(frozen=True)
class Abilities:
    """What a conversation may ask of a model."""

    call_tools: bool
    reason: bool
    stop_reasoning: bool
    efforts: tuple[str, ...]


class ChatFormat:
    """Writes prompts, and knows the publisher's stop tokens and sampling."""

    def __init__(self, files: ByteSource, family: str, config: Mapping[str, Any]) -> None:
        settings = read_json(files, "tokenizer_config.json")
        generation = read_json(files, "generation_config.json")
        self.sampling = _usable_sampling(generation)
        self._family = family
        self._named_tokens = _named_tokens(files, settings)
        source = _template_source(files, settings)
        self.dialect = choose_dialect(family, source)
        self._source = source or ""
        self._template = None if source is None else Template(source)
        try:
            self.vocabulary = _read_vocabulary(files, settings)
        except BaseException:
            self.close()
            raise

        ids = self.vocabulary.control_ids
        spellings = (self._named_tokens.get("eos_token", ""), *self.dialect.stops)
        stops = {ids[spelling] for spelling in spellings if spelling in ids}
        match _end_token_ids(generation, config):
            case int(token):
                stops.add(token)
            case list(tokens):
                stops.update(token for token in tokens if isinstance(token, int))
        self.stop_ids = frozenset(stops)

    def write(self, conversation: Conversation, cut_chars: int | None = None) -> str:
        """The prompt that asks for the assistant's next message, for `encode_prompt`.

        A caller that would refuse a prompt of `cut_chars` can have a longer one cut there.
        """
        conversation = self._honour_thinking(conversation)
        uses_tools = conversation.tools or any("tool_calls" in m for m in conversation.messages)
        if uses_tools and not self.dialect.read_calls:
            raise Unsupported(
                "tools",
                f"tools are not supported for this {self._family} model, whose format for them "
                "is untested; leave out tools and tool_calls",
            )
        if conversation.options:
            check_read(conversation, self._template.names - _OWN_NAMES if self._template else ())
        texts = [conversation.messages, conversation.tools, conversation.options]
        messages, tools, options = map_strings(texts, self.vocabulary.controls.quote)
        conversation = replace(conversation, messages=messages, tools=tools, options=options)
        if conversation.continues:
            return self._write_unfinished(conversation, cut_chars)
        return write_whole(conversation, self._render, cut_chars)

    def ends_in_text(self, prompt: str) -> bool:
        """Whether a reply goes on from words that the prompt has begun, and so keeps its space."""
        return self.vocabulary.strips_first_space and not prompt.endswith(self._after_question)

    def close(self) -> None:
        if self._template:
            self._template.close()

    @cached_property
    def _after_question(self) -> str:
        """What the template writes between a user's message and the reply."""
        question = Conversation([{"role": "user", "content": HERE}], [], check_date(None))
        with suppress(BadInput):
            return self._render(question).partition(HERE)[2]
        return ""

    def _write_unfinished(self, conversation: Conversation, cut_chars: int | None) -> str:
        """Up to the end of the last message's text, or of its reasoning if it has no text yet."""
        *earlier, last = conversation.messages
        key = "content" if last["content"] else "reasoning_content"
        messages = [*earlier, last | {key: last[key] + HERE}]
        written = write_whole(replace(conversation, messages=messages), self._render, cut_chars)
        prompt, found, _ = written.partition(HERE)
        if not found and len(written) != cut_chars:
            cause = f"this model's chat template does not write the last message's {key}"
            raise Unsupported("continue_final", f"{cause}, so it cannot be continued; leave it out")
        return prompt

    def _render(self, conversation: Conversation, cut_chars: int | None = None) -> str:
        conversation = self.dialect.adapt(conversation)
        if self._template:
            variables = self._variables(conversation)
            prompt = self._template.render(conversation.date, variables, cut_chars)
            return prompt if len(prompt) == cut_chars else self.dialect.mend(prompt)
        if self.dialect.write:
            return self.dialect.write(conversation)[:cut_chars]
        raise BadInput(
            "the model has no chat template; use its instruction-tuned release, or complete text"
        )

    @property
    def abilities(self) -> Abilities:
        efforts = self.dialect.efforts
        reasons = bool(efforts) or "<think>" in self._source or self.dialect.write is not None
        has_switch = self.dialect.write is not None or bool(_SWITCH.search(self._source))
        return Abilities(
            call_tools=self.dialect.read_calls is not None,
            reason=reasons or has_switch,
            stop_reasoning=not reasons or has_switch or "none" in efforts,
            efforts=efforts,
        )

    def _honour_thinking(self, conversation: Conversation) -> Conversation:
        """Refuse a wish about reasoning that the format would silently ignore."""
        can, efforts = self.abilities, self.dialect.efforts
        if conversation.effort and conversation.effort not in efforts:
            remedy = f"use one of: {', '.join(efforts)}" if efforts else "leave it out"
            cause = f"this model has no reasoning effort {conversation.effort!r:.40}"
            raise Unsupported("thinking", f"{cause}; {remedy}")
        if conversation.thinking is False and "none" in efforts:
            return replace(conversation, effort="none")
        wish = conversation.thinking
        if wish is not None and not (can.reason if wish else can.stop_reasoning):
            raise Unsupported(
                "thinking",
                f"this model's reasoning cannot be turned {'on' if wish else 'off'}; "
                "leave the choice to the model",
            )
        return conversation

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        wishes = {
            **dict.fromkeys(SWITCH_NAMES, conversation.thinking),
            **dict.fromkeys(EFFORT_NAMES, conversation.effort),
        }
        return {
            "documents": None,
            **conversation.options,
            **self._named_tokens,
            **{name: wish for name, wish in wishes.items() if wish is not None},
            "messages": conversation.messages,
            "tools": conversation.tools or None,
            "add_generation_prompt": not conversation.continues,
        }


def _read(files: ByteSource, name: str, limit_bytes: int = MAX_HEADER_BYTES) -> bytes | None:
    if (size := files.sizes.get(name)) is None:
        return None
    if size > limit_bytes:
        raise BadInput(f"{name} is over {limit_bytes >> 20} MiB; use the publisher's own file")
    return files.read(Extent(name, 0, size))


def read_json(files: ByteSource, name: str) -> dict[str, Any]:
    """A model's file of bounded size. One that is missing is empty."""
    try:
        if isinstance(value := json.loads(_read(files, name) or b"{}"), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise BadInput(f"{name} is not a JSON object; fetch it again")


def _usable_sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The publisher's defaults, less any that only another engine takes, such as a top_k of -1."""
    usable = {}
    for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
        value: Any = generation.get(name)
        if name == "top_k" and isinstance(value, float) and value.is_integer():
            value = int(value)
        with suppress(BadInput):
            Sampling(**{name: value})
            usable[name] = value
    return usable


def _end_token_ids(generation: Mapping[str, Any], config: Mapping[str, Any]) -> object:
    places = (generation, config, config.get("text_config"))
    given = (place.get("eos_token_id") for place in places if isinstance(place, Mapping))
    return next((ids for ids in given if ids is not None), None)


def _named_tokens(files: ByteSource, settings: Mapping[str, Any]) -> dict[str, str]:
    if "added_tokens_decoder" not in settings:  # transformers reads this file only of older saves
        settings = {**settings, **read_json(files, "special_tokens_map.json")}
    tokens = {}
    for name in _TOKEN_NAMES:
        match settings.get(name):
            case str(spelling) | {"content": str(spelling)}:
                tokens[name] = spelling
    return tokens


def _template_source(files: ByteSource, settings: Mapping[str, Any]) -> str | None:
    if (source := _read(files, "chat_template.jinja")) is not None:
        return source.decode("utf-8-sig", "replace")
    stored = read_json(files, "chat_template.json") or settings
    templates = stored.get("chat_template")
    for entry in templates if isinstance(templates, list) else [templates]:
        match entry:
            case str(text) | {"name": "default", "template": str(text)}:
                return check_text(text)
    return None


def _read_vocabulary(files: ByteSource, settings: Mapping[str, Any]) -> Vocabulary:
    if (source := _read(files, "tokenizer.json", MAX_TOKENIZER_BYTES)) is not None:
        return JsonVocabulary(source)
    if (source := _read(files, "tiktoken.model", MAX_TOKENIZER_BYTES)) is not None:
        from lumabri.engine.text.ranks import RankVocabulary

        return RankVocabulary(source, settings.get("added_tokens_decoder", {}))
    raise BadInput("the model has no tokenizer.json or tiktoken.model; add the publisher's file")
