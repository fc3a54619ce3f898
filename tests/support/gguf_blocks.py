"""Random tensors in each of GGUF's quantised types."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from lumabri.engine.pack.gguf_blocks import format_of

KINDS = [kind for kind in GGMLQuantizationType if format_of(kind)]

# Where a block has its f16 scales, if they are not just its first two bytes.
_SCALES_AT = {
    "Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2),
    "Q5_K": (0, 2), "Q6_K": (208,),
}  # fmt: skip


def random_blocks(kind, rows, cols, seed=0):
    """[rows, bytes], with every code and factor random, and values of about 1 / sqrt(cols)."""
    random, (block_cols, block_bytes) = np.random.default_rng(seed), GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (rows * cols // block_cols, block_bytes), np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = random.integers(120, 124, len(blocks))
        return blocks.reshape(rows, -1)
    places = _SCALES_AT.get(kind.name, (0,))
    scales = random.uniform(-1, 1, (len(places), len(blocks), 1))
    for _ in range(2):  # the first turn finds how large the values are
        for at, each in zip(places, scales, strict=True):
            blocks[:, at : at + 2] = each.astype(np.float16).view(np.uint8)
        scales = scales / quants.dequantize(blocks, kind).std() / cols**0.5
    return blocks.reshape(rows, -1)
