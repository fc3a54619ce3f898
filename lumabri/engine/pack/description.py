"""pack.json: a pack's version, its formats and its config."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from lumabri.engine.pack.layout import KEPT_PACK_VERSION, PACK_VERSION, QUANTS
from lumabri.errors import BadInput
from lumabri.kernels.formats import FORMATS, Format

ExpertFormats = tuple[Format, Format, Format]
"""Of the gate, up and down matrices."""

_IN_VERSION_1 = {Format.F32, Format.Q8, Format.Q4, Format.MXFP4}


class Description(NamedTuple):
    quant: str
    config: Mapping[str, Any]
    experts: Format | Sequence[ExpertFormats]  # of all, or for each layer that has experts
    kept: Collection[Format] = ()  # all that version 2 names; none in version 1

    @classmethod
    def of(
        cls,
        quant: str,
        config: Mapping[str, Any],
        experts: Sequence[ExpertFormats],
        dense: set[Format],
    ) -> "Description":
        """In the oldest version that will do. `dense` are the formats in matrices' names."""
        used = {format for formats in experts for format in formats}
        if not dense and len(used) == 1 and used <= _IN_VERSION_1:
            return cls(quant, config, used.pop())
        return cls(quant, config, experts, used | dense)

    @classmethod
    def parse(cls, text: bytes) -> "Description":
        """Raises one of Python's own errors if it is malformed."""
        fields = json.loads(text)
        if fields["version"] > KEPT_PACK_VERSION:
            raise BadInput("this pack was made by a newer Lumabri; upgrade to use it")
        quant, config = fields["quant"], dict(fields["config"])
        if fields["version"] == KEPT_PACK_VERSION:
            kept = {name: _format(name, codebook) for name, codebook in fields["formats"].items()}
            experts = [(kept[gate], kept[up], kept[down]) for gate, up, down in fields["experts"]]
            used = {format for formats in experts for format in formats}
            found = cls(quant, config, experts, set(kept.values()))
        else:
            only = {label(format): format for format in _IN_VERSION_1}[fields["experts"]]
            found, used = cls(quant, config, only), {only}
        if {format == Format.F32 for format in used} != {QUANTS[quant][0] == Format.F32}:
            raise ValueError
        return found

    def encode(self) -> bytes:
        fields: dict[str, Any] = {"quant": self.quant, "config": self.config}
        if isinstance(self.experts, Format):
            fields |= {"version": PACK_VERSION, "experts": label(self.experts)}
        else:
            fields |= {
                "version": KEPT_PACK_VERSION,
                "formats": {label(format): format.codebook.hex() for format in self.kept},
                "experts": [[*map(label, formats)] for formats in self.experts],
            }
        return json.dumps(fields, indent=1, sort_keys=True).encode()


def label(format: Format) -> str:
    """What a pack calls a format. One pack may use it with several codebooks."""
    suffix = f"-{hashlib.sha256(format.codebook).hexdigest()[:8]}" if format.codebook else ""
    return format.name.lower() + suffix


def _format(name: str, codebook: str) -> Format:
    return FORMATS[name.partition("-")[0].upper()].with_codebook(bytes.fromhex(codebook))
