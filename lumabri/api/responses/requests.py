"""A request for a response, and the chat request that it stands for."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from lumabri.api.bodies import Json
from lumabri.api.openai.requests import ChatRequest
from lumabri.api.responses.items import History, full_name
from lumabri.api.responses.store import Access
from lumabri.api.shapes import (
    Count,
    Extensions,
    Label,
    Messages,
    Rivals,
    Shape,
    Tools,
    function_tool,
    numbered,
    type_of,
    unsupported,
)

_ECHOED = {
    *("instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "prompt_cache_key", "reasoning", "safety_identifier", "store"),
    *("temperature", "text", "tool_choice", "tools", "top_logprobs", "top_p", "truncation", "user"),
}


class _Function(Shape):
    type: str
    name: Label
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    output_schema: Json | None = None  # Only the code that a hosted tool runs would read it.
    allowed_callers: tuple[Literal["direct"]] = ("direct",)
    defer_loading: Literal[False] = False


class _Namespace(Shape):
    type: str
    name: Label
    description: str = ""
    tools: Tools


class _NamedTool(Shape):
    type: Literal["function"]
    name: str
    namespace: str = ""

    @classmethod
    def to_chat(cls, value: Any, where: str) -> Json:
        tool = cls.of(value, where)
        return {"type": "function", "function": {"name": full_name(tool.namespace, tool.name)}}


class _AllowedTools(Shape):
    type: str
    mode: Literal["auto", "required"] = "auto"
    tools: Tools


class _Reasoning(Shape):
    effort: str | None = None
    mode: Literal["standard"] = "standard"
    context: Literal["auto"] = "auto"
    # The reasoning comes whole, in place of a summary.
    summary: str = ""
    generate_summary: str = ""


class _TextConfig(Shape):
    format: Json = {"type": "text"}
    verbosity: str = ""


class OfferedTool(NamedTuple):
    namespace: str
    name: str
    chat_tool: Json


class ResponseRequest(Extensions):
    model: str = ""
    input: str | Messages = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Rivals = 0
    include: list[Any] = []
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    text: Json = {"format": {"type": "text"}}
    truncation: Literal["auto", "disabled"] = "disabled"
    background: Literal[False] = False

    # These cannot change the reply.
    max_tool_calls: int | None = None  # It counts only the calls of hosted tools.
    metadata: Json = {}
    client_metadata: Json = {}
    stream_options: Json = {}
    prompt_cache_key: str | None = None
    prompt_cache_retention: str = ""
    prompt_cache_options: Json = {}
    safety_identifier: str | None = None
    service_tier: str = ""
    user: str | None = None

    # Not OpenAI's.
    stop: str | list[Any] | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None

    def echo(self) -> Json:
        """What a response repeats of its request."""
        return {name: getattr(self, name) for name in sorted(_ECHOED)}

    def history(self, access: Access) -> list[Json]:
        """The chat's messages, less the instructions, which a later response does not inherit."""
        history = History(access)
        if self.previous_response_id:
            history.resume(self.previous_response_id)
        said = self.input
        items = [{"role": "user", "content": said}] if isinstance(said, str) else said
        for item, where in numbered(items, "input"):
            history.add(item, where)
        return history.messages

    def offered_tools(self) -> Iterator[OfferedTool]:
        for given, where in numbered(self.tools, "tools"):
            if type_of(given) == "namespace":
                group = _Namespace.of(given, where)
                # The first tool carries the group's description, so that the model reads it once.
                for index, each in enumerate(numbered(group.tools, f"{where}.tools")):
                    yield _offer(*each, group.name, "" if index else group.description)
            else:
                yield _offer(given, where)

    def to_chat(self, history: list[Json]) -> ChatRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        has_logprobs = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        return ChatRequest.of(
            self.pick("model", "stream", "stop", "parallel_tool_calls", "top_logprobs")
            | self.pick("temperature", "top_p", "top_k", "min_p")
            | self.pick("presence_penalty", "frequency_penalty", "repetition_penalty")
            | {
                "messages": system + history,
                "tools": [tool.chat_tool for tool in self.offered_tools()],
                "tool_choice": self._chat_tool_choice(),
                "max_tokens": self.max_output_tokens,
                "logprobs": has_logprobs,
                "reasoning_effort": _Reasoning.of(self.reasoning, "reasoning").effort,
                "response_format": self._response_format(),
                "drop_oldest": self.truncation == "auto",
            }
        )

    def _chat_tool_choice(self) -> str | Json:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        if type_of(self.tool_choice) != "allowed_tools":
            return _NamedTool.to_chat(self.tool_choice, "tool_choice")
        allowed = _AllowedTools.of(self.tool_choice, "tool_choice")
        tools = [_NamedTool.to_chat(*each) for each in numbered(allowed.tools, "tool_choice.tools")]
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}

    def _response_format(self) -> Json:
        wanted = _TextConfig.of(self.text, "text").format
        if type_of(wanted) != "json_schema":
            return wanted
        schema = {name: value for name, value in wanted.items() if name != "type"}
        return {"type": "json_schema", "json_schema": schema}


def _offer(given: Any, where: str, namespace: str = "", preface: str = "") -> OfferedTool:
    if (kind := type_of(given)) != "function":
        raise unsupported(where, f"the hosted or custom tool {kind!r}", "offer only functions")
    tool = _Function.of(given, where)
    description = f"{preface}\n\n{tool.description or ''}".rstrip() if preface else tool.description
    name = full_name(namespace, tool.name)
    chat_tool = function_tool(name, description, tool.parameters, tool.strict)
    return OfferedTool(namespace, tool.name, chat_tool)
