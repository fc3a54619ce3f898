"""The options that decide a reply's tokens and text: checking them, and writing them down."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields
from numbers import Integral
from typing import Any

from lumabri.engine.generate.sampler import Sampling, check_whole
from lumabri.engine.grammar.demand import DEMAND_OPTIONS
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


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Some of `RECORDED_OPTIONS`, checked, and less those that are `None`.

    A constrained reply also has some of `DEMAND_OPTIONS`, which are checked with its grammar.
    """
    checked = {name: value for name, value in options.items() if value is not None}
    if unknown := checked.keys() - RECORDED_OPTIONS - {*DEMAND_OPTIONS}:
        known = ", ".join((*RECORDED_OPTIONS, *DEMAND_OPTIONS))
        raise BadInput(f"there is no option {min(unknown)!r:.40}; use one of: {known}")
    check_sampling({name: checked[name] for name in SAMPLING_OPTIONS if name in checked})
    check_whole("max_new", checked.get("max_new", 0))
    if "stop" in checked:
        checked["stop"] = check_stop(checked["stop"])
    return checked


def merge_options(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A receipt's options, and those given for what it does not record."""
    for name, value in given.items():
        if recorded.get(name, value) != value:
            raise BadInput(f"the receipt records {name} as {recorded[name]!r:.80}; leave yours out")
    return {**given, **recorded}


def record_options(sampling: Sampling, stop: list[str], max_new: int | None) -> dict[str, Any]:
    """Each of `RECORDED_OPTIONS`, in the form that `Model.chat` takes."""
    options = asdict(sampling) | {"stop": stop, "max_new": max_new}
    return {name: options[name] for name in RECORDED_OPTIONS}


def _plain(number: Any) -> float:
    return int(number) if isinstance(number, Integral) else float(number)
