"""From Anthropic's messages, which are lists of blocks, to the messages of a chat."""

from typing import Any, Literal

from lumabri.api.bodies import Json
from lumabri.api.opaque import unwrap_reasoning
from lumabri.api.shapes import Shape, function_call, numbered, text_part, type_of, unsupported

Content = str | list[Any]


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Content


class _Block(Shape):
    type: str
    cache_control: Json | None = None  # Every prefix is cached.


class _Text(_Block):
    text: str
    citations: tuple[()] = ()
    parsed_output: Any = None  # Anthropic's client adds this copy of the text.


class _Document(_Block):
    source: Json
    title: str = ""
    context: str = ""
    citations: Json = {}


class _PlainSource(Shape):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class _Thinking(_Block):
    thinking: str
    signature: str = ""


class _ToolUse(_Block):
    id: str
    name: str
    input: Json
    caller: Json | None = None


class _ToolResult(_Block):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


class _ToolReference(_Block):
    tool_name: str


class History:
    """Reads one request's messages."""

    def __init__(self, system: Content, messages: list[Any]) -> None:
        self.messages: list[Json] = []
        self.loaded_tools: set[str] = set()  # A search has found these, among the deferred ones.
        if system:
            self.messages.append({"role": "system", "content": self._texts(system, "system")})
        for given, where in numbered(messages, "messages"):
            message = _Message.of(given, where)
            for block, place in numbered(_blocks(message.content), f"{where}.content"):
                self._add(message.role, block, place, place.endswith("[0]"))
        for turn in self.messages:
            turn["reasoning_content"] = "".join(turn.get("reasoning_content", ()))

    def _add(self, role: str, block: Any, where: str, is_first: bool) -> None:
        if (role, type_of(block)) == ("user", "tool_result"):
            result = _ToolResult.of(block, where)
            content = self._texts(result.content, f"{where}.content")
            if result.is_error:
                content[0] = text_part(f"Error: {content[0]['text']}")
            answer = {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
            self.messages.append(answer)
            return
        # Anthropic takes an assistant's messages in a row as one turn.
        continues = role == "assistant" or not is_first
        if not (continues and self.messages and self.messages[-1]["role"] == role):
            self.messages.append({"role": role, "content": []})
        message = self.messages[-1]
        match role, type_of(block):
            case "assistant", "tool_use":
                use = _ToolUse.of(block, where)
                call = function_call(use.id, use.name, use.input)
                message.setdefault("tool_calls", []).append(call)
            case "assistant", "thinking":
                message.setdefault("reasoning_content", []).append(_reasoning(block, where))
            case _:
                message["content"].append(text_part(self._text(block, where)))

    def _texts(self, content: Content, where: str) -> list[Json]:
        return [text_part(self._text(*each)) for each in numbered(_blocks(content), where)]

    def _text(self, block: Any, where: str) -> str:
        match kind := type_of(block):
            case "text":
                return _Text.of(block, where).text
            case "document":
                return _document_text(block, where)
            case "tool_reference":
                name = _ToolReference.of(block, where).tool_name
                self.loaded_tools.add(name)
                return f"The tool {name} is now available.\n"
        raise unsupported(where, f"a block of type {kind!r} here", "send text in its place")


def _blocks(content: Content) -> list[Any]:
    return [text_part(content)] if isinstance(content, str) else content or [text_part("")]


def _reasoning(block: Any, where: str) -> str:
    thought = _Thinking.of(block, where)
    if thought.thinking or not thought.signature:
        return thought.thinking
    if (text := unwrap_reasoning(thought.signature)) is None:
        raise unsupported(where, "another server's hidden thinking", "leave the block out")
    return text


def _document_text(block: Any, where: str) -> str:
    document = _Document.of(block, where)
    if (kind := type_of(document.source)) != "text":
        raise unsupported(where, f"a document with a source of type {kind!r}", "send its text")
    if document.citations.get("enabled"):
        raise unsupported(f"{where}.citations", "citing a document", "leave it out")
    data = _PlainSource.of(document.source, f"{where}.source").data
    return "".join(f"{text}\n\n" for text in (document.title, document.context, data) if text)
