"""What a request may say. A field that is not here, or not with that value, is refused by name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.api.openai.extensions import in_our_words
from lumabri.api.shapes import Rivals, Shape
from lumabri.engine.model import Model, Options
from lumabri.engine.options import check_stop
from lumabri.engine.prompts import Prompt
from lumabri.engine.text.format import Unsupported
from lumabri.limits import (
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_PROMPTS_TOKENS,
    MAX_REQUEST_MESSAGES,
    MAX_REQUEST_TOOLS,
)

# Pydantic would otherwise describe every wrong item, at a kilobyte each.
_FIRST_ERROR = Field(fail_fast=True)
_Ids = Annotated[list[int], _FIRST_ERROR]
_Texts = Annotated[list[str], _FIRST_ERROR]
_Objects = Annotated[list[Json], _FIRST_ERROR]
_Biases = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], _FIRST_ERROR]

_NO_LIMIT = -1
_Count = Annotated[int, Field(ge=1)] | Literal[-1]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]


class _StreamOptions(Shape):
    include_usage: bool = False
    include_obfuscation: bool = False  # It asks for padding, which clients ignore.
    continuous_usage_stats: Literal[False] = False


@dataclass(frozen=True)
class Style:
    """What a request says about the form of its response."""

    stream: bool
    include_usage: bool
    token_ids: bool
    n: int
    progress: bool
    logprobs: bool = False


class GenerationRequest(Shape, ABC):
    model: str = ""
    stream: bool = False
    stream_options: Json = {}
    max_tokens: _Count | None = None
    stop: str | _Texts | None = None
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[_Biases, Field(max_length=MAX_LOGIT_BIASES)] | None = None
    response_format: Json | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1

    # Not OpenAI's.
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    return_token_ids: bool = False
    return_progress: bool = False

    @classmethod
    def of(cls, value: Any, where: str = "") -> Self:
        return super().of(in_our_words(value), where)

    @abstractmethod
    def write_prompt(self, model: Model, longest: int) -> Prompt:
        """`longest` is how many tokens the server can hold, of the prompt and its reply."""

    def write_prompts(self, model: Model, longest: int) -> list[Prompt]:
        return [self.write_prompt(model, longest)]

    @abstractmethod
    def options(self) -> Options: ...

    @property
    def is_constrained(self) -> bool:
        """Whether writing its prompt compiles schemas, which can take seconds."""
        return self.response_format not in (None, {"type": "text"})

    @property
    def keeps_one_call(self) -> bool:
        """Whether a reply's calls after the first are left out of the response."""
        return False

    def style(self) -> Style:
        include_usage = _StreamOptions.of(self.stream_options, "stream_options").include_usage
        return Style(
            self.stream, include_usage, self.return_token_ids, self.n, self.return_progress
        )

    def _options(self, max_new: int | None, logprobs: int | None) -> Options:
        shared = self.model_dump(include=Options.__annotations__.keys() - {"logprobs", "stop"})
        own = {"max_new": max_new, "logprobs": logprobs, "stop": check_stop(self.stop)}
        return cast(Options, shared | own)


class ChatRequest(GenerationRequest):
    messages: Annotated[_Objects, Field(max_length=MAX_REQUEST_MESSAGES)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: Rivals = 0
    tools: Annotated[_Objects, Field(max_length=MAX_REQUEST_TOOLS)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    # Not OpenAI's.
    date: str | None = None
    thinking: bool | None = None
    drop_oldest: bool = False
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set it to true", param="top_logprobs")
        return self._options(self._max_new, self.top_logprobs if self.logprobs else None)

    @property
    def keeps_one_call(self) -> bool:
        return not self.parallel_tool_calls

    @property
    def is_constrained(self) -> bool:
        functions = (tool.get("function") for tool in self.tools)
        is_strict = any(isinstance(each, dict) and each.get("strict") for each in functions)
        return super().is_constrained or is_strict or self.tool_choice not in ("auto", "none")

    @property
    def _max_new(self) -> int | None:
        return _limit(self.max_completion_tokens or self.max_tokens)

    def write_prompt(self, model: Model, longest: int) -> Prompt:
        effort = self.reasoning_effort
        if self.add_generation_prompt == self.continue_final_message:
            message = (
                "add_generation_prompt is the opposite of continue_final_message; leave it out"
            )
            raise ApiError(400, message, "unsupported_value", "add_generation_prompt")
        try:
            conversation = model.prompts.conversation(
                self.messages,
                None if self.tool_choice == "none" else self.tools,
                self.date,
                thinking=False if effort == "none" else effort or self.thinking,
                continue_final=self.continue_final_message,
                template_options=self.chat_template_kwargs,
                response_format=self.response_format,
            )
            fit = longest if self.drop_oldest else None
            return model.grammars.constrain(
                model.prompts.chat(conversation, self._max_new, fit),
                response_format=self.response_format,
                tool_choice=self.tool_choice,
                parallel_tool_calls=self.parallel_tool_calls,
            )
        except Unsupported as error:
            param = self._param(error.option)
            raise ApiError(400, f"{param}: {error}", "unsupported_parameter", param) from None

    def _param(self, option: str) -> str:
        """The field of this request that set an option of `Model.chat`."""
        if option == "thinking" and self.reasoning_effort:
            return "reasoning_effort"
        if option == "template_options" or (option == "thinking" and self.thinking is None):
            return "chat_template_kwargs"
        return "continue_final_message" if option == "continue_final" else option


class CompletionRequest(GenerationRequest):
    prompt: str | _Ids | _Texts | Annotated[list[_Ids], _FIRST_ERROR]
    logprobs: Rivals | None = None
    max_tokens: _Count | Literal[0] | None = None
    echo: bool = False
    best_of: int = 1

    def options(self) -> Options:
        if self.best_of not in (1, self.n):
            message = "best_of is supported only as 1 or n; ask for n replies, and choose yourself"
            raise ApiError(400, message, "unsupported_value", "best_of")
        if self.max_tokens == 0 and not self.echo:
            message = "max_tokens is 0; ask for at least one token, or set echo"
            raise ApiError(400, message, "invalid_value", "max_tokens")
        if len(self._prompts) * self.n > MAX_CHOICES:
            message = f"the prompts times n are over {MAX_CHOICES}; send them in several requests"
            raise ApiError(400, message, "invalid_value", "prompt")
        max_new = 16 if self.max_tokens is None else _limit(self.max_tokens)
        return self._options(max_new, self.logprobs)

    def style(self) -> Style:
        return replace(super().style(), logprobs=self.logprobs is not None)

    @property
    def _prompts(self) -> list[Any]:
        prompt = self.prompt
        is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if is_several else [prompt]

    def write_prompts(self, model: Model, longest: int) -> list[Prompt]:
        prompts = [self.write_prompt(model, longest)]
        tokens = len(prompts[0].ids)
        for given in self._prompts[1:]:
            prompts.append(replace(prompts[0], ids=model.prompts.raw(given).ids))
            if (tokens := tokens + len(prompts[-1].ids)) > MAX_PROMPTS_TOKENS:
                message = f"the prompts have over {MAX_PROMPTS_TOKENS} tokens; send fewer at once"
                raise ApiError(400, message, "invalid_value", "prompt")
        return prompts

    def write_prompt(self, model: Model, longest: int) -> Prompt:
        raw = model.prompts.raw(self._prompts[0])
        try:
            return model.grammars.constrain(raw, response_format=self.response_format)
        except Unsupported as error:
            raise ApiError(400, f"{error.option}: {error}", "invalid_value", error.option) from None


def _limit(max_tokens: int | None) -> int | None:
    return None if max_tokens == _NO_LIMIT else max_tokens
