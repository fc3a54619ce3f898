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


class HeadDescription(NamedTuple):
    """A reader that does not know it, or its kind, runs the pack without its draft head."""

    kind: str
    layers: int
    experts: Sequence[ExpertFormats]
    kept: Collection[Format]  # all that it names

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "HeadDescription":
        if type(fields["layers"]) is not int:
            raise ValueError
        return cls(str(fields["kind"]), fields["layers"], *_parse_formats(fields))

    def fields(self) -> dict[str, Any]:
        return {"kind": self.kind, "layers": self.layers} | _format_fields(self.experts, self.kept)


class Description(NamedTuple):
    quant: str
    config: Mapping[str, Any]
    experts: Format | Sequence[ExpertFormats]  # of all, or for each layer that has experts
    kept: Collection[Format] = ()  # all that version 2 names; none in version 1
    head: HeadDescription | None = None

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
            experts, kept = _parse_formats(fields)
            used = {format for formats in experts for format in formats}
            found = cls(quant, config, experts, kept)
        else:
            only = {label(format): format for format in _IN_VERSION_1}[fields["experts"]]
            found, used = cls(quant, config, only), {only}
        if {format == Format.F32 for format in used} != {QUANTS[quant][0] == Format.F32}:
            raise ValueError
        head = HeadDescription.parse(fields["head"]) if "head" in fields else None
        return found._replace(head=head)

    def encode(self) -> bytes:
        fields: dict[str, Any] = {"quant": self.quant, "config": self.config}
        if isinstance(self.experts, Format):
            fields |= {"version": PACK_VERSION, "experts": label(self.experts)}
        else:
            fields |= {"version": KEPT_PACK_VERSION} | _format_fields(self.experts, self.kept)
        if self.head:
            fields["head"] = self.head.fields()
        return json.dumps(fields, indent=1, sort_keys=True).encode()


def label(format: Format) -> str:
    """What a pack calls a format. One pack may use it with several codebooks."""
    suffix = f"-{hashlib.sha256(format.codebook).hexdigest()[:8]}" if format.codebook else ""
    return format.name.lower() + suffix


def _format_fields(experts: Sequence[ExpertFormats], kept: Collection[Format]) -> dict[str, Any]:
    return {
        "formats": {label(format): format.codebook.hex() for format in kept},
        "experts": [[*map(label, formats)] for formats in experts],
    }


def _parse_formats(fields: Mapping[str, Any]) -> tuple[list[ExpertFormats], set[Format]]:
    kept = {name: _format(name, codebook) for name, codebook in fields["formats"].items()}
    experts = [(kept[gate], kept[up], kept[down]) for gate, up, down in fields["experts"]]
    return experts, set(kept.values())


def _format(name: str, codebook: str) -> Format:
    return FORMATS[name.partition("-")[0].upper()].with_codebook(bytes.fromhex(codebook))


def damaged(why: str) -> BadInput:
    return BadInput(f"the pack is damaged: {why}; delete it, and pack the model again")
