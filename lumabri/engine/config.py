"""Reading a checkpoint's config.json into a dataclass whose fields keep Hugging Face's names.

A config may come from a stranger, so every number has bounds. A plain `int` or `float` is positive.
"""

import dataclasses
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from lumabri.errors import BadInput

T = TypeVar("T")

LARGEST_SIZE = 1 << 24  # no size in a config comes near it

Count = Annotated[int, 0, LARGEST_SIZE]
Few = Annotated[int, 1, 1024]  # layers, heads, steps: what we loop over
HeadSize = Annotated[int, 1, 4096]
Positions = Annotated[int, 1, 1 << 16]  # positions for which room is made in advance
Signed = Annotated[float, -1e6, 1e6]

_LONGEST_LIST = 2048  # an entry a layer, and some for draft heads
_BOUNDS = {int: (1, LARGEST_SIZE), float: (1e-30, 1e12)}

# A top-level key that no family has is judged by its words. These speak of training, of other
# runtimes and modalities, or of a draft head, so they outweigh the next set.
_WORDS_OF_LABELS = frozenset({
    "audio", "aux", "beam", "checkpointing", "dropout", "dspark", "dtype", "eagle", "flash",
    "image", "implementation", "init", "initializer", "jitter", "js", "loss", "mtp", "name",
    "ngram", "pdrop", "speculative", "tokenizer", "unsloth", "version", "video", "vision",
})  # fmt: skip
_WORDS_OF_ARITHMETIC = frozenset({
    "act", "activation", "alibi", "alpha", "attention", "attn", "beta", "bias", "block", "cap",
    "bound", "causal", "clamp", "clip", "compress", "config", "conv", "dense", "dim", "embed",
    "embedding", "embeddings", "eps", "epsilon", "expert", "experts", "factor", "ffn", "gate",
    "gated", "gating", "group", "groups", "hc", "head", "heads", "hidden", "index", "indexer",
    "intermediate", "kernel", "kv", "layer", "layernorm", "layers", "limit", "linear", "logit",
    "logits", "lora", "mla", "mlp", "moe", "multiplier", "mup", "nope", "norm", "position", "proj",
    "qk", "qkv", "quant", "quantization", "rank", "ratio", "residual", "rope", "rotary", "routed",
    "router", "routing", "scalar", "scale", "scaling", "scoring", "shared", "sink", "sinks",
    "sliding", "softcap", "softcapping", "sparse", "swa", "swiglu", "theta", "tie", "topk",
    "window",
})  # fmt: skip
# Labels, whatever their words. The packer reads the first.
_LABELS = frozenset({
    "quantization_config", "add_cross_attention", "is_llama_config", "output_hidden_states",
    "output_router_logits", "pruned_heads", "tie_encoder_decoder",
})  # fmt: skip


def is_label(key: str) -> bool:
    """Whether a key that no field takes can be ignored, as transformers' model would ignore it.

    One that sounds like arithmetic is not: it may belong to a later release of the architecture.
    """
    words = set(re.split(r"[\W_]+", key.lower()))
    if key in _LABELS or key.startswith("_") or key.endswith("_token_id"):
        return True
    return bool(words & _WORDS_OF_LABELS or not words & _WORDS_OF_ARITHMETIC)


def parse(
    kind: type[T], config: Mapping[str, Any], is_harmless: Callable[[str], bool] = lambda _: False
) -> T:
    """Fill the dataclass `kind`. A key that it lacks is refused, unless empty or harmless.

    A field typed `Literal[...]` names the only values that are implemented.
    """
    hints = typing.get_type_hints(kind, include_extras=True)
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key, value in config.items():
        if key not in fields and value not in (None, [], {}) and not is_harmless(key):
            raise unsupported(key, value)
    values = {}
    for name, field in fields.items():
        if name in config:
            values[name] = _convert(name, config[name], hints[name])
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise BadInput(f"config.json has no {name}; use the file that the publisher released")
    return kind(**values)


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    """Take a nested object out of `config`. It is empty if absent."""
    value = config.pop(key, None)
    if not isinstance(value, dict | None):
        raise unsupported(key, value)
    return dict(value or {})


def rename(config: dict[str, Any], old: str, new: str) -> None:
    if old in config and config.setdefault(new, value := config.pop(old)) != value:
        raise inconsistent(f"{old} and {new} must agree")


def unsupported(key: str, value: object) -> BadInput:
    return BadInput(
        f"config.json sets {key!s:.80} to {value!r:.80}, which Lumabri does not implement; "
        "use a checkpoint listed in docs/models.md"
    )


def inconsistent(rule: str) -> BadInput:
    return BadInput(f"in config.json, {rule}; use the file that the publisher released")


def _convert(name: str, value: Any, hint: Any) -> Any:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None and type(None) in options:
            return None
        return _convert(name, value, options[0])
    if origin is tuple and isinstance(value, list) and len(value) <= _LONGEST_LIST:
        return tuple(_convert(name, item, options[0]) for item in value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, dict):
        return parse(hint, value)
    if origin is Annotated or hint in _BOUNDS:
        number, least, most = options or (hint, *_BOUNDS[hint])
        if type(value) in (int, number) and least <= value <= most:
            return number(value)
    elif type(value) is hint or (origin is Literal and value in options):
        return value
    raise unsupported(name, value)
