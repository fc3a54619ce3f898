"""From a GGUF file's metadata back to the config.json that it was converted from.

Where the converter drops a key, its value is the one that llama.cpp assumes.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from lumabri.engine.packing.gguf.metadata import Metadata
from lumabri.errors import BadInput
from lumabri.kernels import Floats
from lumabri.limits import MAX_LAYERS

Config = dict[str, Any]

_SIGMOID, _SQRT_SOFTPLUS = 2, 4  # values of `expert_gating_func`

# Keys that repeat what others say, or that change nothing for text.
_HARMLESS = {
    "vocab_size", "feed_forward_length", "expert_feed_forward_length", "embedding_length_out",
    "expert_shared_feed_forward_length", "attention.head_count_kv", "attention.key_length",
    "attention.value_length", "attention.value_length_swa", "attention.recurrent_layers",
    "attention.layer_norm_epsilon", "rope.dimension_count",
    "rope.dimension_count_swa", "rope.dimension_sections", "rope.freq_base", "rope.freq_base_swa",
    "rope.scaling.finetuned", "rope.scaling.original_context_length", "n_deepstack_layers",
    "full_attention_interval", "swiglu_clamp_shexp",
}  # fmt: skip


@dataclass(frozen=True)
class Description:
    """What a file says of its model."""

    keys: Metadata  # the architecture's own
    tensors: Container[str]
    vocab_size: int
    tokenizer: str  # llama.cpp's name for its way to split words
    rope_divisors: Floats | None

    @property
    def head_layers(self) -> int:
        """Many files of DeepSeek V4 declare a draft head, but neither have it nor count it."""
        declared = self.keys.integer("nextn_predict_layers", 0)
        last = self.keys.integer("block_count") - 1
        is_plain = self.has("attn_norm.weight", last) and not self.has("nextn.eh_proj.weight", last)
        return 0 if is_plain else declared

    @property
    def layers(self) -> int:
        """The file counts a draft head among them."""
        count = self.keys.integer("block_count") - self.head_layers
        if not 0 < count <= MAX_LAYERS:
            raise self.keys.unsupported("block_count")
        return count

    def has(self, name: str, layer: int | None = None) -> bool:
        """In that layer, or in any."""
        layers = range(self.layers) if layer is None else [layer]
        return any(f"blk.{index}.{name}" in self.tensors for index in layers)


def check_architecture(file: str, architecture: str) -> None:
    if architecture not in _ARCHITECTURES:
        raise BadInput(
            f"{file} has the architecture {architecture!r:.80}, which is not supported; "
            f"use one of: {', '.join(sorted(_ARCHITECTURES))}"
        )


def config_of(architecture: str, d: Description) -> Config:
    """A key that changes the arithmetic, and that we lack, is refused by name."""
    m = d.keys
    config = _ARCHITECTURES[architecture](d) | {
        "vocab_size": d.vocab_size,
        "hidden_size": m.integer("embedding_length"),
        "num_hidden_layers": d.layers,
        "num_nextn_predict_layers": d.head_layers,
        "num_attention_heads": m.integer("attention.head_count"),
        "max_position_embeddings": m.integer("context_length"),
        "rms_norm_eps": m.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in d.tensors,
    }
    if not m.flag("attention.causal", True):
        raise m.unsupported("attention.causal")
    for key in m.unasked():
        if key not in _HARMLESS:
            raise m.unsupported(key)
    return config


# Parts that families share


def _rope(d: Description) -> Config:
    m = d.keys
    rope: Config = {"rope_theta": m.number("rope.freq_base", 10_000.0)}
    factor = m.number("rope.scaling.factor", 1.0) or 1.0
    kind = m.text("rope.scaling.type", "none" if factor == 1 else "linear")
    if kind == "yarn":
        trained = m.integer("rope.scaling.original_context_length", m.integer("context_length"))
        mscale = round(10 * m.number("rope.scaling.yarn_log_multiplier", 0.0), 6)
        rope |= {
            "original_max_position_embeddings": trained,
            "beta_fast": m.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": m.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": m.flag("rope.scaling.yarn_truncate", True),
            "mscale": mscale,
            "mscale_all_dim": mscale,
        }
        if "rope.scaling.yarn_attn_factor" in m:
            rope["attention_factor"] = m.number("rope.scaling.yarn_attn_factor")
    if kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if d.rope_divisors is not None:
        rope["divisors"] = d.rope_divisors.tolist()
    return rope


def _attention(d: Description) -> Config:
    m, heads = d.keys, d.keys.integer("attention.head_count")
    dim = m.integer("attention.key_length", m.integer("embedding_length") // max(heads, 1))
    turning = m.integer("rope.dimension_count", dim) / max(dim, 1)
    return {
        "head_dim": dim,
        "num_key_value_heads": m.integer("attention.head_count_kv", heads),
        "attention_bias": d.has("attn_q.bias") or d.has("attn_qkv.bias"),
        "rope_parameters": _rope(d) | {"partial_rotary_factor": turning},
    }


def _latent(d: Description) -> Config:
    """Files from before llama.cpp split `attn_kv_b` have no `_mla` keys."""
    m, suffix = d.keys, "_mla" if "attention.key_length_mla" in d.keys else ""
    turning = m.integer("rope.dimension_count")
    return {
        "q_lora_rank": m.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": m.integer("attention.kv_lora_rank"),
        "qk_nope_head_dim": m.integer(f"attention.key_length{suffix}") - turning,
        "qk_rope_head_dim": turning,
        "v_head_dim": m.integer(f"attention.value_length{suffix}"),
    }


def _experts(d: Description, count_key: str) -> Config:
    top_k = d.keys.integer("expert_used_count")
    return {count_key: d.keys.integer("expert_count"), "num_experts_per_tok": top_k}


def _check_scoring(d: Description, scoring: int) -> None:
    if d.keys.integer("expert_gating_func", scoring) != scoring:
        raise d.keys.unsupported("expert_gating_func")


def _balanced(d: Description, renormalizes: bool = False) -> Config:
    m = d.keys
    _check_scoring(d, _SIGMOID)
    return _experts(d, "n_routed_experts") | {
        "intermediate_size": m.integer("feed_forward_length"),
        "moe_intermediate_size": m.integer("expert_feed_forward_length"),
        "n_shared_experts": m.integer("expert_shared_count", 0),
        "routed_scaling_factor": m.number("expert_weights_scale", 1.0),
        "norm_topk_prob": m.flag("expert_weights_norm", renormalizes),
        "n_group": m.integer("expert_group_count", 1),
        "topk_group": m.integer("expert_group_used_count", 1),
        "first_k_dense_replace": m.integer("leading_dense_block_count", 0),
    }


def _indexer(d: Description) -> Config:
    return {
        "index_n_heads": d.keys.integer("attention.indexer.head_count"),
        "index_head_dim": d.keys.integer("attention.indexer.key_length"),
        "index_topk": d.keys.integer("attention.indexer.top_k"),
    }


def _hyper(d: Description) -> Config:
    return {
        "hc_mult": d.keys.integer("hyper_connection.count"),
        "hc_sinkhorn_iters": d.keys.integer("hyper_connection.sinkhorn_iterations"),
        "hc_eps": d.keys.number("hyper_connection.epsilon"),
        "swiglu_limit": d.keys.number("swiglu_clamp_exp"),
    }


def _kimi_delta(d: Description) -> Config:
    m = d.keys
    options = {
        "num_heads": m.integer("attention.head_count"),
        "head_dim": m.integer("kda.head_dim"),
        "short_conv_kernel_size": m.integer("ssm.conv_kernel"),
        "gate_lower_bound": m.number("kda.gate_lower_bound", 0.0) or None,
        "use_full_rank_gate": d.has("ssm_g.weight"),
    }
    return {"linear_attn_config": options, "layer_types": _linear_or_full(d)}


def _linear_or_full(d: Description) -> list[str]:
    linear = (d.has("ssm_a", layer) for layer in range(d.layers))
    return ["linear_attention" if is_linear else "full_attention" for is_linear in linear]


def _sliding_or_full(d: Description) -> tuple[list[str], int, int]:
    """Each layer's kind, and the heads of keys in a sliding and in a full layer."""
    slides = d.keys.by_layer("attention.sliding_window_pattern", d.layers)
    kinds = ["sliding_attention" if it else "full_attention" for it in slides]
    counts = d.keys.by_layer("attention.head_count_kv", d.layers)
    heads = dict(zip(kinds, counts, strict=True))
    return kinds, heads.get("sliding_attention", counts[0]), heads.get("full_attention", counts[0])


# One function for each of llama.cpp's architectures


def _dense(d: Description, model_type: str) -> Config:
    inner = d.keys.integer("feed_forward_length")
    return _attention(d) | {"model_type": model_type, "intermediate_size": inner}


def _llama(d: Description) -> Config:
    if d.keys.integer("expert_count", 0):
        return _dense(d, "mixtral") | _experts(d, "num_local_experts")
    return _dense(d, "llama")


def _granite(d: Description) -> Config:
    config = _dense(d, "granitemoe") | _experts(d, "num_local_experts")
    return config | {
        "attention_multiplier": d.keys.number("attention.scale"),
        "embedding_multiplier": d.keys.number("embedding_scale", 1.0),
        "residual_multiplier": d.keys.number("residual_scale", 1.0),
        "logits_scaling": d.keys.number("logit_scale", 1.0),
    }


def _qwen3_moe(d: Description) -> Config:
    """Qwen3-VL's text is the same model."""
    inner = d.keys.integer("expert_feed_forward_length")
    config = _dense(d, "qwen3_moe") | _experts(d, "num_experts")
    return config | {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _qwen_hybrid(d: Description, model_type: str) -> Config:
    m, heads = d.keys, d.keys.integer("ssm.time_step_rank")
    return {
        **_attention(d),
        **_experts(d, "num_experts"),
        "model_type": model_type,
        "layer_types": _linear_or_full(d),
        "moe_intermediate_size": m.integer("expert_feed_forward_length"),
        "shared_expert_intermediate_size": m.integer("expert_shared_feed_forward_length"),
        "linear_conv_kernel_dim": m.integer("ssm.conv_kernel"),
        "linear_num_key_heads": m.integer("ssm.group_count"),
        "linear_key_head_dim": m.integer("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": m.integer("ssm.inner_size") // max(heads, 1),
    }


def _gpt_oss(d: Description) -> Config:
    config = _dense(d, "gpt_oss") | _experts(d, "num_local_experts")
    config["rope_parameters"]["truncate"] = d.keys.flag("rope.scaling.yarn_truncate", False)
    return config | {
        "sliding_window": d.keys.integer("attention.sliding_window"),
        "layer_types": [("sliding_attention", "full_attention")[i % 2] for i in range(d.layers)],
    }


def _glm4(d: Description) -> Config:
    norms = d.has("attn_q_norm.weight")
    return _attention(d) | _balanced(d) | {"model_type": "glm4_moe", "use_qk_norm": norms}


def _deepseek(d: Description, model_type: str) -> Config:
    return _latent(d) | _balanced(d) | {"model_type": model_type, "rope_parameters": _rope(d)}


def _deepseek2(d: Description) -> Config:
    """Three families share the architecture, and only their tokenizers tell them apart."""
    by_tokenizer = {"glm4": "glm4_moe_lite", "kimi-k2": "kimi_k2"}
    return _deepseek(d, by_tokenizer.get(d.tokenizer, "deepseek_v3"))


def _glm_dsa(d: Description) -> Config:
    """Early files do not say which layers share an indexer. Only GLM-5.2 has so long a context."""
    config = _deepseek(d, "glm_moe_dsa") | _indexer(d)
    if "attention.indexer.types" in d.keys:
        own = d.keys.by_layer("attention.indexer.types", d.layers)
    elif d.keys.integer("context_length") >= 1 << 20:
        own = [layer < 2 or layer % 4 == 2 for layer in range(d.layers)]
    else:
        own = [d.has("indexer.attn_k.weight", layer) for layer in range(d.layers)]
    return config | {"indexer_types": ["full" if it else "shared" for it in own]}


def _glm5_next(d: Description) -> Config:
    m = d.keys
    if not all(m.items("attention.indexer.types", int, [])):
        raise m.unsupported("attention.indexer.types")
    return {
        **(_latent(d) | _balanced(d) | _indexer(d) | _hyper(d) | _kimi_delta(d)),
        "model_type": "glm5_next",
        "index_kpool": m.integer("attention.indexer.kpool"),
        "index_kpool_always_select_tail": m.flag("attention.indexer.kpool_select_tail", True),
    }


def _deepseek4(d: Description) -> Config:
    m, rope = d.keys, _rope(d)
    _check_scoring(d, _SQRT_SOFTPLUS)
    return {
        **(_experts(d, "n_routed_experts") | _indexer(d) | _hyper(d)),
        "model_type": "deepseek_v4",
        "head_dim": m.integer("attention.key_length"),
        "qk_rope_head_dim": m.integer("rope.dimension_count"),
        "q_lora_rank": m.integer("attention.q_lora_rank"),
        "o_groups": m.integer("attention.output_group_count"),
        "o_lora_rank": m.integer("attention.output_lora_rank"),
        "sliding_window": m.integer("attention.sliding_window"),
        "compress_ratios": m.by_layer("attention.compress_ratios", d.layers),
        "compress_rope_theta": m.number("attention.compress_rope_freq_base"),
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope,
        "num_hash_layers": m.integer("hash_layer_count"),
        "moe_intermediate_size": m.integer("expert_feed_forward_length"),
        "n_shared_experts": m.integer("expert_shared_count"),
        "routed_scaling_factor": m.number("expert_weights_scale"),
        "norm_topk_prob": m.flag("expert_weights_norm"),
    }


def _kimi_linear(d: Description) -> Config:
    config = _latent(d) | _balanced(d, renormalizes=True) | _kimi_delta(d)
    return config | {"model_type": "kimi_linear"}


def _kimi_k3(d: Description) -> Config:
    m = d.keys
    return _kimi_linear(d) | {
        "model_type": "kimi_k3",
        "mla_use_output_gate": d.has("attn_gate.weight"),
        "latent_moe_use_norm": d.has("ffn_routed_norm.weight"),
        "routed_expert_hidden_size": m.integer("expert_latent_length"),
        "attn_res_block_size": m.integer("attn_res.block_size"),
        "activation_situ_beta": m.number("activation.situ_beta"),
        "activation_situ_linear_beta": m.number("activation.situ_linear_beta"),
    }


def _minimax(d: Description) -> Config:
    _check_scoring(d, _SIGMOID)
    config = _dense(d, "minimax_m2") | _experts(d, "num_local_experts")
    return config | {"rotary_dim": d.keys.integer("rope.dimension_count")}


def _mimo(d: Description) -> Config:
    m, (kinds, sliding_heads, full_heads) = d.keys, _sliding_or_full(d)
    dim, sparse = m.integer("attention.key_length"), "ffn_gate_inp.weight"
    return _balanced(d, renormalizes=True) | {
        "model_type": "mimo_v2_flash",
        "layer_types": kinds,
        "mlp_layer_types": ["sparse" if d.has(sparse, i) else "dense" for i in range(d.layers)],
        "head_dim": dim,
        "v_head_dim": m.integer("attention.value_length"),
        "num_key_value_heads": full_heads,
        "swa_num_key_value_heads": sliding_heads,
        "sliding_window": m.integer("attention.sliding_window"),
        "sliding_window_size": m.integer("attention.sliding_window"),  # Xiaomi sets both alike.
        "attention_value_scale": m.number("attention.value_scale", 1.0),
        "partial_rotary_factor": m.integer("rope.dimension_count") / max(dim, 1),
        "rope_theta": m.number("rope.freq_base"),
        "swa_rope_theta": m.number("rope.freq_base_swa", 10_000.0),
    }


def _gemma4(d: Description) -> Config:
    """The converter stops the rope's slowest pairs by dividing them by 1e30."""
    m, (kinds, sliding_heads, full_heads) = d.keys, _sliding_or_full(d)
    turning = 1.0 if d.rope_divisors is None else float((d.rope_divisors == 1).mean())
    full = {"rope_type": "proportional", "partial_rotary_factor": turning}
    stacked = [d.has("attn_qkv.weight", i) or d.has("attn_v.weight", i) for i in range(d.layers)]
    return {
        "model_type": "gemma4",
        "layer_types": kinds,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": m.integer("embedding_length_per_layer_input", 0),
        "intermediate_size": m.integer("feed_forward_length"),
        "moe_intermediate_size": m.integer("expert_feed_forward_length"),
        "num_experts": m.integer("expert_count"),
        "top_k_experts": m.integer("expert_used_count"),
        "head_dim": m.integer("attention.key_length_swa"),
        "global_head_dim": m.integer("attention.key_length"),
        "num_key_value_heads": sliding_heads,
        "num_global_key_value_heads": full_heads,
        "attention_k_eq_v": not all(stacked),
        "sliding_window": m.integer("attention.sliding_window"),
        "final_logit_softcapping": m.number("final_logit_softcapping", 0.0) or None,
        "rope_parameters": {
            "full_attention": full | {"rope_theta": m.number("rope.freq_base")},
            "sliding_attention": {"rope_theta": m.number("rope.freq_base_swa", 10_000.0)},
        },
    }


_ARCHITECTURES: dict[str, Callable[[Description], Config]] = {
    "deepseek2": _deepseek2,
    "deepseek32": lambda d: _deepseek(d, "deepseek_v32") | _indexer(d),
    "deepseek4": _deepseek4,
    "gemma4": _gemma4,
    "glm-dsa": _glm_dsa,
    "glm4moe": _glm4,
    "glm5-next": _glm5_next,
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite,
    "kimi-k3": _kimi_k3,
    "kimi-linear": _kimi_linear,
    "llama": _llama,
    "mimo2": _mimo,
    "minimax-m2": _minimax,
    "olmoe": lambda d: _dense(d, "olmoe") | _experts(d, "num_experts"),
    "qwen3": lambda d: _dense(d, "qwen3"),
    "qwen35moe": lambda d: _qwen_hybrid(d, "qwen3_5_moe") | {"linear_out_proj_tiled": True},
    "qwen3moe": _qwen3_moe,
    "qwen3next": lambda d: _qwen_hybrid(d, "qwen3_next"),
    "qwen3vlmoe": _qwen3_moe,
}
