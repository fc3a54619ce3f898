"""Which dense matrices `q4s` narrows, and how far. docs/performance.md has the measurements.

A matrix goes by the end of its name in the checkpoint. One that is not listed stays in `q8`, which
suits what is small, or what errors pile up in: gates, decays, and all that is cached. A pack names
the format of each narrowed matrix, so reading one does not depend on this table.
"""

from lumabri.engine.weights import Tensor
from lumabri.kernels import Format

# fmt: off
_KINDS = {
    "queries": (Format.K5, ("q_proj", "q_b_proj", "wq_b", "wq_du", "g_proj")),
    "keys and values": (Format.K5, ("k_proj", "v_proj", "wk_dv", "wv_dv")),
    "recurrent inputs": (Format.K5, ("in_proj_qkv", "in_proj_qkvz", "in_proj_z")),
    "attention's output": (Format.K5, ("o_proj", "out_proj", "wo_a", "wo_b", "wo_ud")),
    "feed-forward": (Format.K5, (
        "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "w13_dn", "w2_md",
        "shared_w13_weight", "shared_w2_weight", "routed_expert_down_proj", "routed_expert_up_proj",
    )),
    "embedding": (Format.K5, ("embed_tokens", "embed")),
    "head": (Format.K5, ("lm_head", "head", "unembed")),
}
# fmt: on
_FORMATS = {name: format for format, names in _KINDS.values() for name in names}


def narrowed_format(tensor: Tensor) -> Format | None:
    """An indexer is never narrowed, since it makes choices that an error would flip."""
    *path, name = tensor.name.removesuffix(".weight").split(".")
    return None if "indexer" in path else _FORMATS.get(name)
