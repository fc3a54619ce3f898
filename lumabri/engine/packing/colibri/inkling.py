"""Inkling's container, which has transformers' names, and no gates and ups in alternate rows."""

import re
from dataclasses import replace

from lumabri.engine.weights import Tensor

# What follows the published name of an interleaved tensor: for its two halves, or both in a row.
GATES, UPS, GATES_THEN_UPS = ":gates", ":ups", ":both"

_PUBLISHED = {
    r"^lm_head\.": "model.unembed.",
    r"^model\.embed_tokens\.": "model.embed.",
    r"^model\.(?!audio\.)": "model.llm.",
    r"\.self_attn\.": ".attn.",
    r"\.q_proj\.": ".wq_du.",
    r"\.k_proj\.": ".wk_dv.",
    r"\.v_proj\.": ".wv_dv.",
    r"\.r_proj\.": ".wr_du.",
    r"\.o_proj\.": ".wo_ud.",
    r"\.conv1d\.": ".",
    r"\.input_layernorm\.": ".attn_norm.",
    r"\.post_attention_layernorm\.": ".mlp_norm.",
    r"\.e_score_correction_bias$": ".bias",
    r"\.mlp\.gate_proj\.weight": f".mlp.w13_dn.weight{GATES}",
    r"\.mlp\.up_proj\.weight": f".mlp.w13_dn.weight{UPS}",
    r"\.mlp\.down_proj\.": ".mlp.w2_md.",
    r"\.experts\.gate_up_proj": f".experts.w13_weight{GATES_THEN_UPS}",
    r"\.experts\.down_proj": ".experts.w2_weight",
    r"\.shared_experts\.gate_proj": f".shared_experts.shared_w13_weight{GATES}",
    r"\.shared_experts\.up_proj": f".shared_experts.shared_w13_weight{UPS}",
    r"\.shared_experts\.down_proj": ".shared_experts.shared_w2_weight",
}


def published_name(name: str) -> str:
    for pattern, published in _PUBLISHED.items():
        name = re.sub(pattern, published, name)
    return name


def separated(tensor: Tensor, is_one_tensor: bool) -> Tensor:
    """Where the gates, or the ups, that `tensor` picks from alternate rows have gone."""
    *stack, both, cols = tensor.shape
    start, is_up = divmod(tensor.rows.start, 2)
    if is_one_tensor:
        name, shape, start = tensor.name + GATES_THEN_UPS, tensor.shape, start + is_up * both // 2
    else:
        name, shape = tensor.name + (UPS if is_up else GATES), (*stack, both // 2, cols)
    return replace(tensor, name=name, shape=shape, picked=range(start, start + len(tensor.rows)))
