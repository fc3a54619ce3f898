"""Reading a checkpoint's config.json into a dataclass whose fields keep Hugging Face's names.

A config may come from a stranger, so every number has bounds. A plain `int` or `float` is positive.
"""

import dataclasses
import types
import typing
from collections.abc import Container, Mapping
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

# Keys that change nothing in inference, or that the tokenizer or the packer reads. So are all
# those that name a token. From `add_cross_attention` on, they are defaults that transformers 4
# writes into every nested config.
_INERT = frozenset({
    "_name_or_path", "architectures", "attention_dropout", "auto_map", "dtype", "ep_size",
    "initializer_range", "model_type", "moe_router_dtype", "output_router_logits", "pretraining_tp",
    "quantization_config", "router_aux_loss_coef", "router_jitter_noise", "torch_dtype",
    "transformers_version", "use_cache",
    "add_cross_attention", "chunk_size_feed_forward", "diversity_penalty", "do_sample",
    "early_stopping", "encoder_no_repeat_ngram_size", "id2label", "is_decoder",
    "is_encoder_decoder", "label2id", "length_penalty", "max_length", "min_length",
    "no_repeat_ngram_size", "num_beam_groups", "num_beams", "num_return_sequences",
    "output_attentions", "output_hidden_states", "output_scores", "remove_invalid_values",
    "repetition_penalty", "return_dict", "return_dict_in_generate", "temperature", "tf_legacy_loss",
    "tie_encoder_decoder", "top_k", "top_p", "torchscript", "typical_p", "use_bfloat16",
})  # fmt: skip


def parse(kind: type[T], config: Mapping[str, Any], harmless: Container[str] = ()) -> T:
    """Fill the dataclass `kind`. A key that it lacks is refused, unless empty or harmless.

    A field typed `Literal[...]` names the only values that are implemented.
    """
    hints = typing.get_type_hints(kind, include_extras=True)
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key, value in config.items():
        inert = key in _INERT or key in harmless or key.endswith("_token_id")
        if key not in fields and not inert and value not in (None, [], {}):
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
