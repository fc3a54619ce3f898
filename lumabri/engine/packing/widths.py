"""Which dense matrices `q4s` narrows, and how far. docs/performance.md has the measurements.

A matrix goes by the end of its name in the checkpoint. One that is not listed stays in `q8`: the
values of attention, which are by far the most sensitive, and small matrices such as gates, decays
and latents. A pack names the format of each narrowed matrix, so reading one needs no table.
"""

from lumabri.engine.weights import Tensor
from lumabri.kernels import Format

# fmt: off
_FOUR_BITS = {
    "q_proj", "q_b_proj", "wq_b", "wq_du",  # queries
    "o_proj", "wo_a", "wo_b", "wo_ud",  # attention's output
    "lm_head", "head", "unembed",  # It is a large part of what a token reads.
}
_FIVE_BITS = {
    "k_proj", "wk_dv",  # keys
    "embed_tokens", "embed",  # A token reads one row, unless this is the head too.
    "in_proj_qkv", "in_proj_qkvz", "in_proj_z", "g_proj", "out_proj",  # recurrent layers
    # Shared experts and plain feed-forward layers, which every token passes through:
    "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "w13_dn", "w2_md",
    "shared_w13_weight", "shared_w2_weight", "routed_expert_down_proj", "routed_expert_up_proj",
}
# fmt: on
_FORMATS = dict.fromkeys(_FOUR_BITS, Format.K4) | dict.fromkeys(_FIVE_BITS, Format.K5)


def narrowed_format(tensor: Tensor) -> Format | None:
    """An indexer is never narrowed, since it makes choices that an error would flip."""
    *path, name = tensor.name.removesuffix(".weight").split(".")
    return None if "indexer" in path else _FORMATS.get(name)
