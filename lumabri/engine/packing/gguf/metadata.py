"""A GGUF file's metadata, which may come from a stranger, so each value's type is checked."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from lumabri.errors import BadInput

T = TypeVar("T")


class Metadata:
    """The keys under `prefix`. Without a `default`, a key is required."""

    def __init__(self, file: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.file, self._values, self._prefix = file, values, prefix
        self._asked: set[str] = set()

    def __truediv__(self, name: str) -> "Metadata":
        return Metadata(self.file, self._values, f"{self._prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def text(self, key: str, default: str | None = None) -> str:
        return self._one(key, str, default)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._one(key, bool, default)

    def integer(self, key: str, default: int | None = None) -> int:
        return self._one(key, int, default)

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that gives the stored float32, which is what the publisher wrote."""
        if not math.isfinite(value := self._one(key, float, default)) or abs(value) > 1e38:
            raise self.unsupported(key)
        return float(str(np.float32(value)))

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        value = self._get(key, default)
        if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
            raise self.unsupported(key)
        return value

    def by_layer(self, key: str, layers: int) -> list[int]:
        """A list with an entry for each layer, or one number for them all."""
        if not isinstance(self._get(key, None), list):
            return [self.integer(key)] * layers
        if len(values := self.items(key, int)) < layers:
            raise self.unsupported(key)
        return values[:layers]

    def unasked(self) -> list[str]:
        """The keys that are set to something, and that nobody has read."""
        keys = (key for key, value in self._values.items() if value and key not in self._asked)
        return [key.removeprefix(self._prefix) for key in keys if key.startswith(self._prefix)]

    def unsupported(self, key: str) -> BadInput:
        key = self._prefix + key
        return BadInput(
            f"{self.file} sets {key:.80} to {self._values.get(key)!r:.80}, which Lumabri does not "
            "implement; use a model that docs/gguf.md lists"
        )

    def _one(self, key: str, kind: type[T], default: T | None) -> T:
        value = self._get(key, default)
        if isinstance(value, list) and len(set(value)) == 1:  # the same for every layer
            value = value[0]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.unsupported(key)
        return value

    def _get(self, key: str, default: object) -> Any:
        self._asked.add(key := self._prefix + key)
        if key not in self._values and default is None:
            raise BadInput(f"{self.file} has no {key}; use a model that llama.cpp has converted")
        return self._values.get(key, default)
