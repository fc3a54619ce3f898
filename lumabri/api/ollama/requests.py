"""Ollama's requests, and the chat or completion that each stands for."""

from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from lumabri.api.bodies import Json
from lumabri.api.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from lumabri.api.shapes import (
    Extensions,
    Messages,
    Rivals,
    Shape,
    Tools,
    function_call,
    function_tool,
    numbered,
    schema_format,
    unsupported,
)
from lumabri.engine.model import Model
from lumabri.engine.prompts import Prompt

_Ids = Annotated[list[int], Field(fail_fast=True)]

# These say how Ollama should load a model, or tune a sampler that is off.
_IDLE_OPTIONS = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram"),
    *("f16_kv", "use_mmap", "use_mlock", "mirostat_tau", "mirostat_eta"),
}


class _Options(Shape):
    num_predict: int = 0
    seed: int = -1
    stop: list[Any] = []
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None
    repeat_last_n: int = -1
    logits_all: Literal[False] = False
    vocab_only: Literal[False] = False
    embedding_only: Literal[False] = False
    penalize_newline: Literal[True] = True
    mirostat: Literal[0] = 0
    typical_p: Annotated[float, Field(ge=1)] = 1
    tfs_z: Annotated[float, Field(ge=1)] = 1

    def to_openai(self) -> Json:
        if self.repeat_last_n > 0 and self.repeat_penalty not in (None, 1):
            remedy = "use -1, for the whole conversation, or 0"
            raise unsupported("options.repeat_last_n", "a window for repeat_penalty", remedy)
        same = {"stop", "temperature", "top_k", "top_p", "min_p"}
        fields = self.model_dump(include={*same, "presence_penalty", "frequency_penalty"})
        fields["repetition_penalty"] = self.repeat_penalty if self.repeat_last_n else 1
        fields["max_tokens"] = self.num_predict if self.num_predict > 0 else -1
        return fields | ({} if self.seed == -1 else {"seed": self.seed})


class _Message(Shape):
    role: str
    content: str = ""
    thinking: str = ""
    images: list[Any] = []
    tool_calls: Tools = []
    tool_name: str = ""
    name: str = ""  # Older examples name a result's tool so.
    tool_call_id: str = ""


class _Call(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    index: int = 0
    function: Json


class _CalledFunction(Shape):
    name: str
    arguments: Json | str = {}
    index: int = 0


class _Tool(Shape):
    type: Literal["function"] = "function"
    function: Json


class _OfferedFunction(Shape):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class _ChatAfterIds(ChatRequest):
    """As in Ollama, a `context` goes before all that the template writes."""

    context: _Ids = []

    def write_prompt(self, model: Model, longest: int) -> Prompt:
        prompt = super().write_prompt(model, longest)
        return replace(prompt, ids=model.prompts.raw(self.context + prompt.ids).ids)


class OllamaRequest(Extensions, ABC):
    model: str = ""
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: Json = {}
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Rivals = 0
    truncate: bool = False
    shift: Literal[False] = False
    keep_alive: float | str | None = None  # The server decides when a model is closed.

    @property
    @abstractmethod
    def only_loads(self) -> bool:
        """Clients send an empty request to have a model ready."""

    @abstractmethod
    def to_openai(self) -> GenerationRequest: ...

    def _shared_fields(self) -> Json:
        options = {name: self.options[name] for name in self.options if name not in _IDLE_OPTIONS}
        fields = {"model": served_name(self.model), "stream": self.stream, "seed": self.seed}
        if isinstance(self.format, dict):
            fields["response_format"] = schema_format(self.format)
        elif self.format:
            fields["response_format"] = {"type": "json_object"}
        return fields | _Options.of(options, "options").to_openai()

    def _chat_fields(self) -> Json:
        think = "reasoning_effort" if isinstance(self.think, str) else "thinking"
        own = {think: self.think, "drop_oldest": self.truncate}
        return self.pick("logprobs", "top_logprobs") | self._shared_fields() | own


class OllamaChat(OllamaRequest):
    messages: Messages = []
    tools: Tools = []

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def to_openai(self) -> ChatRequest:
        messages = _chat_messages(self.messages)
        is_prefill = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        tools = [_chat_tool(*each) for each in numbered(self.tools, "tools")]
        own = {"messages": messages, "tools": tools, "continue_final_message": is_prefill or None}
        return ChatRequest.of(self._chat_fields() | own)


class OllamaGenerate(OllamaRequest):
    prompt: str = ""
    system: str = ""
    context: _Ids = []
    raw: bool = False
    images: list[Any] = []
    suffix: Literal[""] = ""
    template: Literal[""] = ""

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.images)

    def to_openai(self) -> GenerationRequest:
        _refuse_images(self.images, "images")
        if not self.raw:
            system = [{"role": "system", "content": self.system}] if self.system else []
            messages = [*system, {"role": "user", "content": self.prompt}]
            own = {"messages": messages, "context": self.context}
            return _ChatAfterIds.of(self._chat_fields() | own)
        for name in ("system", "context", "think", "truncate", "date"):
            if getattr(self, name):
                raise unsupported(name, "with raw, this", "leave out one of the two")
        logprobs = self.top_logprobs if self.logprobs else None
        return CompletionRequest.of(
            self._shared_fields() | {"prompt": self.prompt, "logprobs": logprobs}
        )


class OllamaShow(Shape):
    model: str = ""
    name: str = ""  # Older clients say this for `model`.
    verbose: bool = False
    # Ollama's command sends these, empty.
    system: Literal[""] = ""
    template: Literal[""] = ""


def served_name(name: str) -> str:
    return name.removesuffix(":latest")


def _chat_messages(given: list[Any]) -> list[Json]:
    """Ollama's calls need no ids, so a result answers the first open call of its tool."""
    messages = []
    open_calls: dict[str, str] = {}  # from a call's id to its tool
    numbers = count()
    for value, where in numbered(given, "messages"):
        message = _Message.of(value, where)
        _refuse_images(message.images, f"{where}.images")
        role, name, call_id = message.role.lower(), message.tool_name or message.name, None
        made = numbered(message.tool_calls, f"{where}.tool_calls")
        calls = [_chat_call(*each, spare_id=f"call_{next(numbers)}") for each in made]
        if role == "tool":
            call_id = message.tool_call_id or _first_call(open_calls, name)
            open_calls.pop(call_id, None)
        elif role == "assistant":
            open_calls = {call["id"]: call["function"]["name"] for call in calls}
        texts = {"role": role, "content": message.content, "reasoning_content": message.thinking}
        messages.append(texts | {"name": name, "tool_calls": calls, "tool_call_id": call_id})
    return messages


def _first_call(open_calls: dict[str, str], name: str) -> str:
    return next((call_id for call_id, tool in open_calls.items() if name in ("", tool)), "")


def _chat_call(value: Any, where: str, spare_id: str) -> Json:
    call = _Call.of(value, where)
    function = _CalledFunction.of(call.function, f"{where}.function")
    return function_call(call.id or spare_id, function.name, function.arguments)


def _chat_tool(value: Any, where: str) -> Json:
    function = _OfferedFunction.of(_Tool.of(value, where).function, f"{where}.function")
    return function_tool(function.name, function.description, function.parameters, function.strict)


def _refuse_images(images: list[Any], where: str) -> None:
    if images:
        raise unsupported(where, "an image", "send text only")
