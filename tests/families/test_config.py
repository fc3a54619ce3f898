"""A config may come from a stranger: it runs, or it is refused with a reason."""

from contextlib import suppress

import pytest

from lumabri.engine import families
from lumabri.engine.fixture import write_fixture
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.packing.plan import Plan
from lumabri.errors import BadInput
from tests.support.families import RESAVED, every_design, logits_of

ABSENT = object()
HOSTILE = ABSENT, None, 0, 1, -1, 1 << 24, 1 << 70, 1e-40, float("nan"), "x", [], [[]], {"a": {}}


def variations(config, values):
    """Every config that differs in one key, at any depth."""
    for key, old in config.items():
        nested = variations(old, values) if isinstance(old, dict) else ()
        for new in (*values(old), *nested):
            yield {k: v for k, v in (config | {key: new}).items() if v is not ABSENT}


@every_design
def test_no_value_ends_in_a_traceback(family):
    for config in variations(CONFIGS[family], lambda _: HOSTILE):
        with suppress(BadInput):
            Plan(config, "q8")


@pytest.mark.system
@every_design
def test_a_config_that_is_accepted_runs(family, tmp_path):
    def nearby(old):
        return (1, old + 1) if type(old) is int else ()

    published = CONFIGS[family]
    resaved = RESAVED.get(family, {"config": published})["config"]
    for config in variations(resaved, lambda _: HOSTILE):
        with suppress(BadInput):
            Plan(config, "q8")
    ran = 0
    for number, config in enumerate(variations(published, nearby)):
        with suppress(BadInput):
            ran += logits_of(write_fixture(tmp_path / str(number), family, **config), "q8").ndim > 0
    assert ran > 5


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("olmoe", dict(hidden_act="gelu"), "hidden_act"),
        ("olmoe", dict(num_key_value_heads=3), "3 heads of keys"),
        ("mixtral", dict(rope_scaling=dict(rope_type="longrope")), "rope_type"),
        ("mixtral", dict(rope_scaling=dict(type="yarn", factor=2)), "original_max_position"),
        ("qwen3_moe", dict(use_sliding_window=True), "use_sliding_window"),
        ("qwen3_moe", dict(num_local_experts=8), "num_local_experts and num_experts"),
        ("gpt_oss", dict(swiglu_alpha=1.0), "swiglu_alpha"),
        ("gpt_oss", dict(layer_types=["full_attention"]), "layer_types"),
        ("deepseek_v3", dict(scoring_func="softmax"), "scoring_func"),
        ("deepseek_v3", dict(n_group=5), "n_group"),
        ("glm_moe_dsa", dict(indexer_types=["shared"] * 4), "first layer"),
        ("glm5_next", dict(index_kpool=5), "index_kpool"),
        ("inkling_mm_model", dict(final_logit_softcapping=30), "final_logit_softcapping"),
        ("deepseek_v4", dict(compress_ratios=[0, 8, 0, 0]), "compress_ratios"),
        ("kimi_k3", dict(dsa_config=dict(index_topk=2048)), "dsa_config"),
        ("llama", dict(mlp_bias=True), "mlp_bias"),
        ("llama", dict(rope_interleaved=True), "rope_interleaved"),
        ("qwen3", dict(layer_types=["sliding_attention"] * 3), "layer_types"),
        ("qwen3_next", dict(mlp_only_layers=[1]), "mlp_only_layers"),
        ("qwen3_5_moe_text", dict(output_gate_type="sigmoid"), "output_gate_type"),
        ("minimax_m2", dict(attn_type_list=[1, 0, 1]), "attn_type_list"),
        ("minimax_m2", dict(rotary_dim=42), "rotary_dim"),
        ("mimo_v2_flash", dict(add_full_attention_sink_bias=True), "add_full_attention_sink_bias"),
        ("mimo_v2_flash", dict(swa_head_dim=24), "swa_head_dim"),
        ("mimo_v2_flash", dict(hybrid_layer_pattern=[0, 2, 1, 1]), "hybrid_layer_pattern"),
        ("gemma4", dict(enable_moe_block=False), "enable_moe_block"),
        ("gemma4", dict(num_kv_shared_layers=1), "num_kv_shared_layers"),
        ("gemma4", dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("gemma4", dict(layer_types=["sliding_attention"] * 3), "last of layer_types"),
        ("gemma4", dict(per_layer_config={"2": {"sliding_window": 8}}), "sliding_window"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, named):
    with pytest.raises(BadInput, match=named):
        Plan(CONFIGS[family] | changes, "q8")


_DEEPSEEK = dict(
    ep_size=1, moe_layer_freq=1, num_nextn_predict_layers=1, scoring_func="sigmoid",
    topk_method="noaux_tc", attention_bias=False, pretraining_tp=1,
)  # fmt: skip
_GLM5 = _DEEPSEEK | dict(
    head_dim=0, qk_head_dim=256, index_share_for_mtp_iteration=True, moe_router_dtype="float32",
    indexer_rope_interleave=True,
)  # fmt: skip
# fmt: off
PUBLISHED_KEYS = {
    "qwen3_moe": dict(max_window_layers=48, sliding_window=None, use_sliding_window=False),
    "gpt_oss": dict(experts_per_token=3, initial_context_length=4096),
    "glm4_moe": dict(num_nextn_predict_layers=1, rope_scaling=None),
    "deepseek_v3": _DEEPSEEK,
    "glm_moe_dsa": _GLM5 | dict(
        index_skip_topk_offset=3, index_topk_freq=4, index_topk_pattern=None),
    "glm5_next": _GLM5 | dict(index_kpool_compress=True, mhc=True, mla_use_nope=True),
    "qwen3_5_moe": dict(
        attn_output_gate=True, full_attention_interval=4, mlp_only_layers=[], image_token_id=1,
        mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False, mamba_ssm_dtype="float32"),
    "inkling_mm_model": dict(
        model_max_length=8192, q_bias=False, o_bias=False, use_embed_norm=True, use_sconv=True,
        final_logit_softcapping=None, shared_expert_sink=True, use_gate_bias=True,
        gate_activation="sigmoid", norm_after_topk=True, use_global_scale=True,
        mtp_config=dict(num_nextn_predict_layers=1)),
    "deepseek_v4": dict(expert_dtype="fp4", num_nextn_predict_layers=1, topk_method="noaux_tc"),
    "kimi_linear": dict(
        head_dim=72, model_max_length=8192, moe_layer_freq=1, rope_scaling=None, rope_theta=1e4,
        use_grouped_topk=True, num_nextn_predict_layers=0),
    "kimi_k3": dict(
        ignore_index=-100, image_placeholder="<|kimi_image_placeholder|>", pruned_heads={},
        media_placeholder_token_id=1, top_k=50, torchscript=False, topk_method="noaux_tc"),
    "llama": {"is_llama_config": True, "mlp_bias": False, "transformers.js_config": {"a": 1}},
    "kimi_k25": _DEEPSEEK | dict(
        aux_loss_alpha=0.001, seq_aux=True, use_unified_vision_chunk=True, video_placeholder="v"),
    "qwen3_next": dict(decoder_sparse_step=1, mlp_only_layers=[], use_sliding_window=False),
    "minimax_m2": dict(
        attn_type_list=[1] * 3, mtp_transformer_layers=1, num_mtp_modules=3, use_mtp=True,
        qk_norm_type="per_layer", shared_intermediate_size=0, use_routing_bias=True),
    "mimo_v2_flash": dict(
        attention_chunk_size=128, layernorm_epsilon=1e-5, swa_head_dim=48, swa_v_head_dim=24,
        swa_num_attention_heads=4, add_swa_attention_sink_bias=True),
    "gemma4": dict(
        eoa_token_index=1, vision_soft_tokens_per_image=280, vocab_size_per_layer_input=288,
        use_bidirectional_attention="vision", use_double_wide_mlp=False),
}
# fmt: on


@pytest.mark.parametrize("family", PUBLISHED_KEYS)
def test_the_other_keys_that_publishers_write_change_nothing(family):
    config = CONFIGS[family]
    assert Plan(config | PUBLISHED_KEYS[family], "q8").sizes == Plan(config, "q8").sizes


_GROUPED = dict(n_group=8, topk_group=4, first_k_dense_replace=3)
_YARN = dict(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)
DEFAULTS_OF_TRANSFORMERS = {
    "deepseek_v3": _GROUPED,
    "deepseek_v32": _GROUPED,
    "kimi_k2": _GROUPED,
    "glm4_moe": dict(n_group=1, topk_group=1, first_k_dense_replace=1),
    "glm4_moe_lite": dict(n_group=1, topk_group=1, first_k_dense_replace=1),
    "glm_moe_dsa": dict(n_group=1, topk_group=1, first_k_dense_replace=3),
    "kimi_linear": dict(first_k_dense_replace=1),
    "gpt_oss": dict(head_dim=64, rope_scaling=_YARN),
    "minimax_m2": dict(head_dim=128),
    "qwen3_next": dict(head_dim=256),
}


@pytest.mark.parametrize(("family", "defaults"), DEFAULTS_OF_TRANSFORMERS.items())
def test_an_absent_key_means_what_it_does_in_transformers(family, defaults):
    rest = {key: value for key, value in CONFIGS[family].items() if key not in defaults}
    assert families.from_config(rest) == families.from_config(rest | defaults)
