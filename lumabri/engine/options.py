"""The options that decide a reply's tokens and text: checking them, and writing them down."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields
from numbers import Integral
from typing import Any

from lumabri.engine.generate.sampler import Sampling, check_whole
from lumabri.errors import BadInput
from lumabri.limits import MAX_STOP_CHARS, MAX_STOP_STRINGS

SAMPLING_OPTIONS = tuple(field.name for field in fields(Sampling) if field.name != "seed")
RECORDED_OPTIONS = (*SAMPLING_OPTIONS, "stop", "max_new")


def check_sampling(options: Mapping[str, Any]) -> Sampling:
    """The sampler for these options, in plain numbers, so that JSON records exactly what drew."""
    values = dict(vars(Sampling(**options)))
    bias = values.pop("logit_bias")
    for token in bias:
        check_whole("a token id", token)
    numbers: dict[str, Any] = {name: _plain(value) for name, value in values.items()}
    return Sampling(**numbers, logit_bias={int(token): _plain(bias[token]) for token in bias})


def check_stop(stop: str | Sequence[str] | None) -> list[str]:
    strings = [stop] if isinstance(stop, str) else stop or []
    if not (
        isinstance(strings, Collection)
        and len(strings) <= MAX_STOP_STRINGS
        and all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARS for s in strings)
    ):
        raise BadInput(
            f"stop is out of bounds; give up to {MAX_STOP_STRINGS} strings, "
            f"of 1 to {MAX_STOP_CHARS} characters"
        )
    return list(strings)


def record_options(sampling: Sampling, stop: list[str], max_new: int | None) -> dict[str, Any]:
    """Each of `RECORDED_OPTIONS`, in the form that `Model.chat` takes."""
    options = asdict(sampling) | {"stop": stop, "max_new": max_new}
    return {name: options[name] for name in RECORDED_OPTIONS}


def _plain(number: Any) -> float:
    return int(number) if isinstance(number, Integral) else float(number)
