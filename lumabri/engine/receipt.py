"""A reply written down so that anyone can check it. Receipts come from strangers and editors."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from lumabri.disk import disk_errors, keep_copy, read_file, write_whole
from lumabri.engine.options import check_options
from lumabri.engine.text.messages import check_tools
from lumabri.errors import BadInput
from lumabri.limits import MAX_RECEIPT_BYTES
from lumabri.settings import typed_path

_FORMAT, _VERSION = "lumabri-receipt", 1
_FINISH_REASONS = ("stop", "length", "tool_calls", "cancelled", "error", None)
_CHOICE_FIELDS = ("index", "logprobs", "finish_reason")
_SPACE = re.compile("[\\s\ufeff]*")  # Files that were joined may each have a byte order mark.

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What a reply claims. The fields are the summary's; `None` is a claim that was not made."""

    model: str | None = None
    quant: str | None = None
    model_root: str
    seed: int
    date: str | None  # A completion has none, since no template wrote its prompt.
    options: Json = field(default_factory=dict)
    tools: list[Json] | None = None
    text: str | None = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None
    finish_reason: str | None = None
    logits_sha256: str
    prompt_ids: list[int]
    token_ids: list[int]

    def describe_model(self) -> str:
        """For errors. The name and the format are hints: only the root says which model it was."""
        hint = f"{self.model!r:.200} in {self.quant!r:.20}" if self.model else "a model"
        return f"{hint} with the root {self.model_root}"

    def save(self, path: str | os.PathLike[str]) -> Path | None:
        """Write a file that only its owner can read. It replaces nothing but a receipt.

        A different receipt that was there is kept under another name, which is returned.
        """
        path = typed_path(Path(path))
        record = {"format": _FORMAT, "version": _VERSION} | asdict(self)
        lines = (f"  {_json(name)}: {_json(value)}" for name, value in record.items())
        data = ("{\n" + ",\n".join(lines) + "\n}\n").encode(errors="backslashreplace")
        if len(data) > MAX_RECEIPT_BYTES:
            raise BadInput(
                f"the receipt would be over {MAX_RECEIPT_BYTES >> 20} MiB; "
                "ask with a shorter prompt, or fewer tools"
            )
        with disk_errors(path):
            is_different = check_replaceable(path) not in ([], [self])
            kept = keep_copy(path) if is_different else None
            write_whole(path, data, mode=0o600)
        return kept


def check_replaceable(path: Path) -> list[Receipt]:
    """The receipts that saving at `path` would displace. Anything else there is an error."""
    if not path.exists():
        return []
    refusal = BadInput(f"{path} holds something other than a receipt; try another name")
    if not path.is_file():
        raise refusal
    if not path.stat().st_size:  # Scripts reserve a name with an empty file.
        return []
    try:
        return read_receipts(path)
    except BadInput:
        raise refusal from None


def read_receipts(path: str | os.PathLike[str]) -> list[Receipt]:
    """The receipts in a file: saved ones, lines from `--json`, or responses of the API."""
    path = typed_path(Path(path))
    try:
        data = read_file(path, MAX_RECEIPT_BYTES, "name a file with fewer receipts")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; check the path") from None
    return parse_receipts(data, str(path))


def parse_receipts(data: bytes, source: str) -> list[Receipt]:
    """`source` names the data in errors."""
    receipts: list[Receipt] = []
    try:
        for record in _records(data.decode(json.detect_encoding(data))):
            receipts.append(_receipt(record))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} is not JSON ({error}); give the receipt as saved") from None
    except BadInput as error:
        place = f"{source}, receipt {len(receipts) + 1}" if receipts else source
        raise BadInput(f"{place}: {error}") from None
    if not receipts:
        raise BadInput(f"{source} is empty; give a receipt, or the output of --json")
    return receipts


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _records(text: str) -> Iterator[object]:
    """JSON values one after another, or in a list."""
    decoder, position = json.JSONDecoder(object_pairs_hook=_unique), 0
    while True:
        space = _SPACE.match(text, position)
        assert space
        if space.end() == len(text):
            return
        value, position = decoder.raw_decode(text, space.end())
        yield from value if isinstance(value, list) else [value]


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    """If a field could stand twice, a reader might believe the one that was not checked."""
    record: Json = {}
    for name, value in pairs:
        if name in record and record[name] != value:
            raise BadInput(f"{name!r:.40} is given twice, with different values; keep one")
        record[name] = value
    return record


def _any_case(record: Json) -> list[tuple[str, Any]]:
    return [(name.lower(), value) for name, value in record.items()]


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)


def _is_digest(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-fA-F]{64}", value))


def _is_calls(value: object) -> bool:
    def is_call(call: object) -> bool:
        match call:
            case {"function": {"name": str(), "arguments": str()}}:
                return True
        return False

    return isinstance(value, list) and all(map(is_call, value))


_Shape = tuple[Callable[[Any], bool], str]
_TEXT: _Shape = (lambda value: isinstance(value, str), "a string")
_DIGEST: _Shape = (_is_digest, "64 hex digits")
_SHAPES: dict[str, _Shape] = {
    "model": _TEXT,
    "quant": _TEXT,
    "model_root": _DIGEST,
    "seed": (lambda value: type(value) is int, "a whole number"),
    "date": (lambda value: isinstance(value, str | None), "a string or null"),
    "options": (lambda value: isinstance(value, dict), "an object"),
    "tools": (lambda value: isinstance(value, list), "a list"),
    "text": _TEXT,
    "reasoning": _TEXT,
    "tool_calls": (_is_calls, "a list of calls in OpenAI's shape"),
    "finish_reason": (lambda value: value in _FINISH_REASONS, "a reason that a reply can have"),
    "logits_sha256": _DIGEST,
    "prompt_ids": (lambda value: bool(value) and _is_ids(value), "a list of token ids"),
    "token_ids": (_is_ids, "a list of token ids"),
}
_ALWAYS = ("model_root", "seed", "date", "logits_sha256", "prompt_ids", "token_ids")


def _receipt(value: object) -> Receipt:
    record = _unique(_any_case(value)) if isinstance(value, dict) else {}
    if isinstance(record.get("lumabri"), dict):
        record = _from_response(record)
    _check_complete(record)
    claims = {f.name: record[f.name] for f in fields(Receipt) if f.name in record}
    for name, claim in claims.items():
        has_shape, shape = _SHAPES[name]
        if not has_shape(claim):
            raise BadInput(f"{name} must be {shape}; give the receipt as saved")
    for name in ("model_root", "logits_sha256"):
        claims[name] = claims[name].lower()
    claims["options"] = _options(claims.get("options", {}))
    if "tools" in claims:
        claims["tools"] = check_tools(claims["tools"])
    return Receipt(**claims)


def _check_complete(record: Json) -> None:
    is_saved = record.get("format") == _FORMAT
    if not is_saved and "logits_sha256" not in record:
        raise BadInput(
            "this is not a receipt; make one with /receipt, --receipt or --json, "
            "from Lumabri's own engine"
        )
    if is_saved and record.get("version") != _VERSION:
        raise BadInput(
            f"the receipt has version {record.get('version')!r:.40}, and not {_VERSION}; "
            "upgrade Lumabri, or give the receipt as saved"
        )
    required = (*_ALWAYS, "text", "reasoning", "tool_calls") if is_saved else _ALWAYS
    missing = [name for name in required if name not in record]
    if missing == ["prompt_ids", "token_ids"]:
        raise BadInput('the token ids are missing; ask the API with "return_token_ids": true')
    if missing:
        raise BadInput(f"it lacks {', '.join(missing)}; give the receipt as saved")


def _from_response(response: Json) -> Json:
    """A response of the API has the summary in `lumabri`, and the text in its one choice."""
    match response.pop("choices", []):
        case [{"message": dict(message)} as choice]:
            _refuse_others(choice, "message", *_CHOICE_FIELDS)
            _refuse_others(message, "role", "content", "reasoning_content", "tool_calls")
            said = {
                "text": message.get("content") or "",
                "reasoning": message.get("reasoning_content") or "",
                "tool_calls": message.get("tool_calls") or [],
                "finish_reason": choice.get("finish_reason"),
            }
        case [{"text": text} as choice]:
            _refuse_others(choice, "text", *_CHOICE_FIELDS)
            said = {"text": text, "finish_reason": choice.get("finish_reason")}
        case _:
            raise BadInput("this is not one whole response; give only its `lumabri` object")
    response.pop("model", None)  # A client may call the model by any name.
    return _unique([*_any_case(response["lumabri"]), *response.items(), *said.items()])


def _refuse_others(part: Json, *written: str) -> None:
    """A reader might take another field for the reply. Client libraries add only empty ones."""
    for name, value in part.items():
        if value and name not in written:
            raise BadInput(
                f"the response's choice has {name!r:.40}, which the API did not put there; "
                "give the response as it came"
            )


def _options(record: Json) -> Json:
    options = _unique(_any_case(record))
    bias = options.get("logit_bias")
    if isinstance(bias, dict):  # JSON's keys are strings.
        if not all(re.fullmatch("0|[1-9][0-9]{0,9}", token) for token in bias):
            raise BadInput("logit_bias must map token ids to numbers; give the receipt as saved")
        options["logit_bias"] = {int(token): amount for token, amount in bias.items()}
    return check_options(options)
