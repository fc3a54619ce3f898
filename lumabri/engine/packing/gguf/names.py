"""What llama.cpp's converter calls each published tensor.

The layer's prefix is left out, and so is `.weight` or `.bias` where both names end in it.
"""

import re
from collections.abc import Container
from typing import NamedTuple

# Publishers' words for the same thing, reduced to those of the tables below.
_SYNONYMS = {
    r"^(self_attn|linear_attn)\.": "attn.",
    r"^(mlp|block_sparse_moe)\.": "ffn.",
    r"^experts\.": "ffn.experts.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.shared_expert\.": ".shared_experts.",
    r"\.input_linear\.": ".experts.gate_up_proj.",
    r"\.output_linear\.": ".experts.down_proj.",
    r"_proj$": "_proj.weight",
    r"_proj_bias$": "_proj.bias",
}

# `a | b` is the first that the file has, and `a + b` a tensor that the converter split in two.
_ENDS = {
    "embed_tokens": "token_embd", "embed": "token_embd", "norm": "output_norm",
    "lm_head": "output", "head": "output",
    "hc_head_fn": "output_hc_fn.weight", "hc_head_base": "output_hc_base.weight",
    "hc_head_scale": "output_hc_scale.weight",
    "output_attn_res_norm": "output_res_score", "output_attn_res_proj": "output_res_score",
}  # fmt: skip
_LAYER = {
    # Norms, and the streams around the branches
    "input_layernorm": "attn_norm", "attn_norm": "attn_norm", "ffn_norm": "ffn_norm",
    "post_attention_layernorm": "post_attention_norm | ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm", "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm", "layer_scalar": "layer_output_scale.weight",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "self_attention_res_norm": "attn_res_score", "self_attention_res_proj": "attn_res_score",
    "mlp_res_norm": "ffn_res_score", "mlp_res_proj": "ffn_res_score",
    **{
        f"hc_{branch}_{part}": f"hc_{branch}_{part}.weight"
        for branch in ("attn", "ffn") for part in ("fn", "base", "scale")
    },
    # Attention
    "attn.q_proj": "attn_q | attn_qkv", "attn.k_proj": "attn_k | attn_qkv",
    "attn.v_proj": "attn_v | attn_qkv", "attn.o_proj": "attn_output",
    "attn.q_norm": "attn_q_norm | attn_q_a_norm", "attn.k_norm": "attn_k_norm",
    "attn.g_proj": "ssm_g | attn_gate", "attn.sinks": "attn_sinks.weight",
    "attn.attn_sink": "attn_sinks.weight", "attn.attention_sink_bias": "attn_sinks.weight",
    # Latent and compressed attention
    "attn.q_a_proj": "attn_q_a", "attn.q_b_proj": "attn_q_b", "attn.q_a_layernorm": "attn_q_a_norm",
    "attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "attn.kv_a_layernorm": "attn_kv_a_norm",
    "attn.kv_b_proj": "attn_k_b + attn_v_b | attn_kv_b",
    "attn.wq_a": "attn_q_a", "attn.wq_b": "attn_q_b", "attn.wkv": "attn_kv",
    "attn.kv_norm": "attn_kv_a_norm", "attn.wo_a": "attn_output_a", "attn.wo_b": "attn_output_b",
    "attn.compressor.wkv": "attn_compressor_kv", "attn.compressor.wgate": "attn_compressor_gate",
    "attn.compressor.ape": "attn_compressor_ape.weight",
    "attn.compressor.norm": "attn_compressor_norm",
    # Indexers
    "attn.indexer.wq_b": "indexer.attn_q_b", "attn.indexer.wk": "indexer.attn_k",
    "attn.indexer.k_norm": "indexer.k_norm", "attn.indexer.weights_proj": "indexer.proj",
    "attn.indexer.compressor.wkv": "indexer_compressor_kv",
    "attn.indexer.compressor.wgate": "indexer_compressor_gate",
    "attn.indexer.compressor.ape": "indexer_compressor_ape.weight",
    "attn.indexer.compressor.norm": "indexer_compressor_norm",
    "attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    "attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
    # The delta rule
    "attn.A_log": "ssm_a", "attn.dt_bias": "ssm_dt.bias", "attn.out_proj": "ssm_out",
    "attn.norm": "ssm_norm", "attn.o_norm": "ssm_norm", "attn.conv1d": "ssm_conv1d",
    "attn.in_proj_qkv": "attn_qkv", "attn.in_proj_z": "attn_gate",
    "attn.in_proj_b": "ssm_beta", "attn.in_proj_a": "ssm_alpha",
    "attn.in_proj_qkvz": "attn_qkv + attn_gate | ssm_in", "attn.in_proj_ba": "ssm_ba",
    "attn.q_conv1d": "ssm_conv1d_q", "attn.k_conv1d": "ssm_conv1d_k",
    "attn.v_conv1d": "ssm_conv1d_v", "attn.b_proj": "ssm_beta",
    "attn.f_a_proj": "ssm_f_a", "attn.f_b_proj": "ssm_f_b",
    "attn.g_a_proj": "ssm_g_a", "attn.g_b_proj": "ssm_g_b",
    # Dense and shared feed-forward parts
    "ffn.gate_proj": "ffn_gate", "ffn.up_proj": "ffn_up", "ffn.down_proj": "ffn_down",
    "ffn.shared_experts.gate_proj": "ffn_gate_shexp", "ffn.shared_experts.up_proj": "ffn_up_shexp",
    "ffn.shared_experts.down_proj": "ffn_down_shexp",
    "ffn.shared_expert_gate": "ffn_gate_inp_shexp",
    # Routers and their experts
    "ffn.gate": "ffn_gate_inp", "ffn.router": "ffn_gate_inp", "ffn.router.layer": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp", "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale", "ffn.gate.tid2eid": "ffn_gate_tid2eid.weight",
    "ffn.gate.bias": "exp_probs_b.bias", "ffn.e_score_correction_bias": "exp_probs_b.bias",
    "ffn.gate.e_score_correction_bias": "exp_probs_b.bias",
    "ffn.experts.gate_proj": "ffn_gate_exps | ffn_gate_up_exps",
    "ffn.experts.up_proj": "ffn_up_exps | ffn_gate_up_exps",
    "ffn.experts.gate_up_proj": "ffn_gate_exps + ffn_up_exps | ffn_gate_up_exps",
    "ffn.experts.down_proj": "ffn_down_exps",
    "ffn.routed_expert_down_proj": "ffn_routed_down", "ffn.routed_expert_up_proj": "ffn_routed_up",
    "ffn.routed_expert_norm": "ffn_routed_norm",
    # A draft head
    "enorm": "nextn.enorm", "hnorm": "nextn.hnorm", "eh_proj": "nextn.eh_proj",
    "shared_head.norm": "nextn.shared_head_norm",
}  # fmt: skip
# Qwen keeps its draft head under `mtp.`, and the converter makes it the layer after the last.
_QWEN_HEAD = {
    "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj",
    "norm": "shared_head.norm",
}  # fmt: skip

_PUBLISHED = re.compile(r"(?:model\.|language_model\.)*(mtp\.)?(?:layers\.([0-9]+)\.)?(.*)")
_EXPERT = re.compile(r"(?<=experts\.)([0-9]+)\.")


class Spelling(NamedTuple):
    """Where a file has a published tensor."""

    role: str  # its key in the tables
    stored: tuple[str, ...]  # the file's names
    expert: int | None  # its number, if the publisher gives each expert tensors of its own


def spellings(published: str, layers: int) -> list[Spelling]:
    """The ways in which the file of a model with so many `layers` may have the tensor."""
    parsed = _PUBLISHED.fullmatch(published)
    assert parsed
    in_head, layer, name = parsed.groups()
    if in_head:
        first, dot, rest = name.partition(".")
        layer, name = layers + int(layer or 0), _QWEN_HEAD.get(first, first) + dot + rest
    table, prefix = (_ENDS, "") if layer is None else (_LAYER, f"blk.{layer}.")
    expert = int(number[1]) if (number := _EXPERT.search(name)) else None
    name = _EXPERT.sub("", name)
    for pattern, word in _SYNONYMS.items():
        name = re.sub(pattern, word, name)
    role = name if name in table else re.sub(r"\.(weight|bias)$", "", name)
    ways = (way.split(" + ") for way in table[role].split(" | ")) if role in table else ()
    suffix = name.removeprefix(role)
    return [Spelling(role, tuple(prefix + stem + suffix for stem in way), expert) for way in ways]


def find(published: str, layers: int, stored: Container[str]) -> Spelling | None:
    found = (s for s in spellings(published, layers) if all(name in stored for name in s.stored))
    return next(found, None)
