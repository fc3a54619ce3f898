"""A request for a message, and the chat request that it stands for."""

import json
from typing import Any, Literal

from pydantic import Field

from lumabri.api.anthropic.blocks import Content, History
from lumabri.api.bodies import Json
from lumabri.api.openai.requests import ChatRequest
from lumabri.api.shapes import (
    Count,
    Extensions,
    Messages,
    Shape,
    Tools,
    function_tool,
    numbered,
    schema_format,
    type_of,
    unsupported,
)
from lumabri.engine.model import Model
from lumabri.engine.prompts import Prompt
from lumabri.engine.text.format import Abilities

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_KEEP_ALL = ("all", {"type": "all"})


class _Tool(Shape):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Any] = []
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: tuple[Literal["direct"]] = ("direct",)
    cache_control: Json | None = None
    eager_input_streaming: bool = False


class _ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Shape):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Count | None = None  # It is a target, and `max_tokens` is the bound.
    display: Literal["summarized", "omitted"] = "summarized"


class _OutputConfig(Shape):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Json | None = None


class _OutputFormat(Shape):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _ContextManagement(Shape):
    edits: list[Any] = []


class _ChatWithNearestReasoning(ChatRequest):
    """Where a chat would refuse a kind of reasoning that the model lacks, this takes the nearest.

    Claude Code asks every model for a high effort, and for no thinking in its side requests.
    """

    def write_prompt(self, model: Model, longest: int) -> Prompt:
        wish = self.thinking, self.reasoning_effort
        thinking, effort = grant_reasoning(model.prompts.abilities, *wish)
        granted = self.model_copy(update={"thinking": thinking, "reasoning_effort": effort})
        return ChatRequest.write_prompt(granted, model, longest)


class MessageRequest(Extensions):
    model: str = ""
    messages: Messages
    system: Content = ""
    max_tokens: Count | None = None
    stream: bool = False
    stop_sequences: list[Any] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: Tools = []
    tool_choice: Json = {}
    thinking: Json = {}
    output_config: Json = {}
    output_format: Json | None = None  # This is the beta's name for `output_config.format`.
    context_management: Json = {}

    # These cannot change the reply.
    metadata: Json = {}
    cache_control: Json | None = None
    diagnostics: Json | None = None
    service_tier: str = ""
    speed: str = ""

    @property
    def shows_thinking(self) -> bool:
        return _Thinking.of(self.thinking, "thinking").display != "omitted"

    def to_chat(self) -> ChatRequest:
        self._check_edits()
        history = History(self.system, self.messages)
        last = history.messages[-1] if history.messages else {}
        is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
        thinking = _Thinking.of(self.thinking, "thinking").type
        output = _OutputConfig.of(self.output_config, "output_config")
        schema = output.format or self.output_format
        choice = _ToolChoice.of(self.tool_choice, "tool_choice")
        return _ChatWithNearestReasoning.of(
            self.pick("model", "max_tokens", "stream", "temperature", "top_p", "top_k")
            | {
                "messages": history.messages,
                "continue_final_message": is_prefill or None,
                "stop": self.stop_sequences,
                "tools": self._chat_tools(history.loaded_tools),
                "tool_choice": _chat_tool_choice(choice),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "thinking": thinking and thinking != "disabled",
                "reasoning_effort": output.effort,
                "response_format": schema
                and schema_format(_OutputFormat.of(schema, "output_config.format").schema_),
            }
        )

    def _check_edits(self) -> None:
        edits = _ContextManagement.of(self.context_management, "context_management").edits
        for edit, where in numbered(edits, "context_management.edits"):
            kind = type_of(edit)
            if not (kind.startswith("clear_thinking") and edit.get("keep") in _KEEP_ALL):
                raise unsupported(where, f"the edit {kind!r}", "edit the messages in the client")

    def _chat_tools(self, loaded: set[str]) -> list[Json]:
        tools = []
        for given, where in numbered(self.tools, "tools"):
            if (kind := type_of(given, "custom")) != "custom":
                remedy = "offer only tools that have an input_schema"
                raise unsupported(where, f"the hosted or built-in tool {kind!r}", remedy)
            tool = _Tool.of(given, where)
            description = tool.description
            if tool.input_examples:
                examples = json.dumps(tool.input_examples, ensure_ascii=False)
                description = f"{description or ''}\n\nExamples of input: {examples}".lstrip()
            if not tool.defer_loading or tool.name in loaded:
                tools.append(function_tool(tool.name, description, tool.input_schema, tool.strict))
        return tools


def _chat_tool_choice(choice: _ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def grant_reasoning(
    can: Abilities, thinking: bool | None, effort: str | None
) -> tuple[bool | None, str | None]:
    """The nearest switch and effort that a model has. Of two equally near, it is the lower."""
    if thinking is False:
        if can.stop_reasoning:
            return False, None
        effort = _EFFORTS[0]
    switch = True if thinking and can.reason else None
    if effort is None:
        return switch, None
    wanted, offered = _EFFORTS.index(effort), (each for each in _EFFORTS if each in can.efforts)
    return switch, min(offered, key=lambda each: abs(_EFFORTS.index(each) - wanted), default=None)
