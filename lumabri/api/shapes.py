"""Reading the objects in a request, so that nothing in them is dropped in silence."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.limits import MAX_LOGPROBS, MAX_REQUEST_MESSAGES, MAX_REQUEST_TOOLS

Label = Annotated[str, Field(max_length=128)]
Count = Annotated[int, Field(ge=1)]
Rivals = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Messages = Annotated[list[Any], Field(max_length=MAX_REQUEST_MESSAGES)]
Tools = Annotated[list[Any], Field(max_length=MAX_REQUEST_TOOLS)]


class Shape(BaseModel):
    """One object. Those inside it stay plain JSON, until each is read by its own shape."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    def of(cls, value: Any, where: str = "") -> Self:
        """`where` is its path in the request. A null asks for nothing, whatever the field."""
        if not isinstance(value, dict):
            raise ApiError(400, f"{where} is not an object; give one", "invalid_value", where)
        given = {name: item for name, item in value.items() if item is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name in given:
            if name not in known:
                path = _join(where, name[:100])
                message = f"{path} is not supported; leave it out"
                raise ApiError(400, message, "unsupported_parameter", path)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _invalid(error, where) from None


class Extensions(Shape):
    """What makes a reply reproducible, for the APIs that have no words of their own for it."""

    seed: int | None = None
    date: str | None = None
    return_token_ids: bool = False

    def pick(self, *names: str) -> Json:
        """The fields that a chat request has under the same names."""
        return {name: getattr(self, name) for name in ("seed", "date", *names)}


def numbered(values: list[Any], where: str) -> Iterator[tuple[Any, str]]:
    """Each value, with its path."""
    return ((value, f"{where}[{index}]") for index, value in enumerate(values))


def type_of(value: Any, default: str = "") -> str:
    return str(value.get("type") or default)[:100] if isinstance(value, dict) else default


def unsupported(where: str, what: str, remedy: str) -> ApiError:
    return ApiError(400, f"{where}: {what} is not supported; {remedy}", "unsupported_value", where)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def function_tool(name: str, description: str | None, schema: Json | None, strict: bool) -> Json:
    """Templates write a tool's keys in order, so this is the order in which OpenAI gives them."""
    function = {"name": name, "description": description, "parameters": schema}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given | ({"strict": True} if strict else {})}


def function_call(call_id: str, name: str, arguments: Json | str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "response", "schema": schema}}


def _join(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name


def _invalid(error: ValidationError, where: str) -> ApiError:
    first = error.errors()[0]
    path = _join(where, str(first["loc"][0]))
    if first["type"] == "literal_error":
        return unsupported(path, f"{first['input']!r:.60}", f"use {first['ctx']['expected']}")
    cause = first["msg"][0].lower() + first["msg"][1:]
    return ApiError(400, f"{path} is not valid: {cause}; see docs/api.md", "invalid_value", path)
