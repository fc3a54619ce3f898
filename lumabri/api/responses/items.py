"""From a response's input, which is a list of items, to the messages of a chat."""

from typing import Any, Literal

from pydantic_core import from_json

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.api.opaque import unwrap_reasoning
from lumabri.api.responses.store import Access, not_stored
from lumabri.api.shapes import Shape, function_call, numbered, text_part, type_of, unsupported
from lumabri.engine.text.json_size import count_json_values
from lumabri.limits import MAX_CONVERSATION_BYTES, MAX_JSON_VALUES

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class _Item(Shape):
    type: str = ""
    id: str = ""
    status: str = ""


class _Message(_Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Any] = ""
    phase: str = ""


class _Text(Shape):
    type: str
    text: str
    # These say more about the same text.
    annotations: list[Any] = []
    logprobs: list[Any] = []
    parsed: Any = None
    prompt_cache_breakpoint: Json | None = None


class _Refusal(Shape):
    type: str
    refusal: str


class _Reasoning(_Item):
    content: list[Any] = []
    summary: list[Any] = []
    encrypted_content: str = ""


class _Call(_Item):
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    parsed_arguments: Any = None  # OpenAI's client adds this copy of them.
    caller: Json | None = None


class _CallOutput(_Item):
    call_id: str = ""
    output: str | list[Any] = ""
    name: str = ""
    namespace: str = ""
    caller: Json | None = None


def full_name(namespace: str, name: str) -> str:
    """The model knows a tool by this name."""
    return f"{namespace}.{name}" if namespace else name


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class History:
    """Reads one request's items. What it takes from the store has the limits of a body."""

    def __init__(self, access: Access) -> None:
        self.messages: list[Json] = []
        self._access = access
        self._loaded_bytes = self._loaded_values = 0

    def resume(self, response_id: str) -> None:
        where = "previous_response_id"
        if not (stored := self._access.store.get(self._access.user, response_id)):
            raise not_stored(response_id, 400, "previous_response_not_found", where)
        self.messages = self._load(stored.history)
        for item in stored.output:
            self.add(self._load(item), where)

    def add(self, item: Any, where: str) -> None:
        is_reference = isinstance(item, dict) and "role" not in item and "id" in item
        match kind := type_of(item, "item_reference" if is_reference else "message"):
            case "message":
                self._add_message(_Message.of(item, where), where)
            case "reasoning":
                if text := _reasoning(_Reasoning.of(item, where), where):
                    self._assistant("reasoning_content", "content", "tool_calls").update(
                        reasoning_content=text
                    )
            case "function_call":
                made = _Call.of(item, where)
                name = full_name(made.namespace, made.name)
                calls = self._assistant().setdefault("tool_calls", [])
                calls.append(function_call(made.call_id, name, made.arguments))
            case "function_call_output":
                result = _CallOutput.of(item, where)
                content = _content(result.output, f"{where}.output")
                answer = {"role": "tool", "tool_call_id": result.call_id, "content": content}
                self.messages.append(answer | {"name": full_name(result.namespace, result.name)})
            case "item_reference":
                self.add(self._find(_Item.of(item, where).id, where), where)
            case _:
                remedy = "send messages, reasoning, and function calls with their outputs"
                raise unsupported(where, f"an item of type {kind!r}", remedy)

    def _add_message(self, message: _Message, where: str) -> None:
        content = _content(message.content, f"{where}.content")
        if message.role == "assistant":
            self._assistant("content")["content"] = content
        else:
            self.messages.append({"role": message.role, "content": content})

    def _assistant(self, *later_keys: str) -> Json:
        """The items of one turn make one message. It is a new one if the last has such a key."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(key in last for key in later_keys):
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _find(self, name: str, where: str) -> Any:
        digits, _, index = name.partition("_")[2].partition("_")
        stored = self._access.store.get(self._access.user, f"resp_{digits}")
        if not (
            stored and index.isdecimal() and len(index) < 9 and int(index) < len(stored.output)
        ):
            raise not_stored(name, 404, param=where)
        return self._load(stored.output[int(index)])

    def _load(self, text: bytes) -> Any:
        self._loaded_bytes += len(text)
        self._loaded_values += count_json_values(text)
        if self._loaded_bytes > MAX_CONVERSATION_BYTES or self._loaded_values > MAX_JSON_VALUES:
            message = "the stored conversation is larger than a request may be; begin a new one"
            raise ApiError(400, message, "context_length_exceeded", "input")
        return from_json(text)


def _content(content: str | list[Any], where: str) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(text_part, _texts(content, where)))


def _texts(parts: list[Any], where: str) -> list[str]:
    texts = []
    for part, place in numbered(parts, where):
        if (kind := type_of(part)) in _TEXT_TYPES:
            texts.append(_Text.of(part, place).text)
        elif kind == "refusal":
            texts.append(_Refusal.of(part, place).refusal)
        else:
            raise unsupported(place, f"content of type {kind!r}", "send text only")
    return texts


def _reasoning(item: _Reasoning, where: str) -> str:
    """The fullest of its forms."""
    text = (
        "".join(_texts(item.content, f"{where}.content"))
        or unwrap_reasoning(item.encrypted_content)
        or "\n\n".join(_texts(item.summary, f"{where}.summary"))
    )
    if item.encrypted_content and not text:
        raise unsupported(where, "another server's encrypted reasoning", "leave the item out")
    return text
