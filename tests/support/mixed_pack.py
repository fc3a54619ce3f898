"""A tiny model whose matrices are in all of GGUF's types, differing from layer to layer."""

import re
import zlib

import numpy as np

from lumabri.engine.fixture import conversation_files
from lumabri.engine.fixture.noise import random_values
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.pack.gguf_blocks import format_of, from_blocks
from lumabri.engine.packing.contents import Quantizer
from lumabri.engine.packing.plan import Plan
from lumabri.engine.packing.writer import PackWriter, working_on
from lumabri.telemetry import no_progress
from tests.support.gguf_blocks import KINDS, random_blocks

CONFIG = CONFIGS["mixtral"] | {
    "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64,
    "num_key_value_heads": 2, "num_hidden_layers": 3, "num_local_experts": 4,
    "sliding_window": None,
}  # fmt: skip


class MixedSource:
    """Each matrix takes the next type in turn. A layer's experts are alike, as in a GGUF."""

    def __init__(self):
        self._kinds = {}

    def kept_format(self, tensor):
        return format_of(self._kind(tensor))

    def rows(self, tensor):
        kind = self._kind(tensor)
        raw = random_blocks(kind, *tensor.shape, seed=zlib.crc32(tensor.name.encode()))
        return from_blocks(kind, raw[np.array(tensor.rows)])

    def array(self, tensor):
        return tensor.pick(random_values(tensor, 0))

    def _kind(self, tensor):
        name = re.sub(r"experts\.\d+", "experts", tensor.name)
        return self._kinds.setdefault(name, KINDS[len(self._kinds) % len(KINDS)])


def write_mixed_pack(out, quant="q8"):
    """In `f32`, it has the same values as floats."""
    source = MixedSource()
    Plan(CONFIG, "q8", kept=source.kept_format)  # which gives each matrix its type
    plan = Plan(CONFIG, quant, kept=source.kept_format)
    with working_on(out):
        writer = PackWriter(plan, out, "mixed", no_progress)
        for name, text in conversation_files().items():
            writer.add(name, [text.encode()])
        for file in sorted(writer.missing):
            writer.write(file, Quantizer(source))
        writer.finish()
    return out
