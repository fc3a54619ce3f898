"""Every format that a GPU reads, with GGUF's tables and grids."""

from lumabri.engine.pack.gguf_blocks import format_of
from lumabri.kernels import Format
from lumabri.kernels.formats import FORMATS
from tests.support.gguf_blocks import KINDS

_OF_GGUF = {format.name: format for format in map(format_of, KINDS)}
EVERY_FORMAT = {name: _OF_GGUF.get(name, f) for name, f in FORMATS.items() if f != Format.F32}

# An expert's gate, up and down. Between them, they have each format.
MIXTURES = [
    "Q8 Q4 MXFP4",
    "K4 K5 K6",
    "INT4 K3 MIN5",
    "TABLE4 GRID8X1024 K2",
    "GRID4X512 INT5 TABLE4K",
    "INT3 MIN4 GRID8X256",
    "MXFP4 GRID4X256 INT2",
]


def formats_of(names):
    return [EVERY_FORMAT[name] for name in names.split()]
