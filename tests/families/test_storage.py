"""Quantised checkpoints give the logits of a plain one that holds the values they stand for."""

import re

import ml_dtypes
import numpy as np
import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.packing.storage import round_to_bf16, widen
from lumabri.errors import BadInput
from lumabri.kernels import Format
from lumabri.kernels.quantized import integer_format
from tests.support.families import Raw, logits_of, packed, read_tensors, write_checkpoint
from tests.support.models import open_pack

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4 = {
    "gpt_oss": {"quantization_config": {"quant_method": "mxfp4"}},
    "deepseek_v4": {"quantization_config": FP8, "expert_dtype": "fp4"},
    "kimi_k3": {
        "text_config": CONFIGS["kimi_k3"]["text_config"]
        | {"quantization_config": {"format": "mxfp4-pack-quantized"}}
    },
}


def random_fp8(random, name, shape, exponents):
    codes = random.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn)
    scales = random.uniform(0.02, 0.15, [-(-size // 128) for size in shape]).astype(np.float32)
    scales = scales.astype(ml_dtypes.float8_e8m0fnu) if exponents else scales
    rows, cols = np.indices(shape) // 128
    values = codes.astype(np.float32) * scales.astype(np.float32)[rows, cols]
    scale = {name.replace("weight", "scale"): Raw.of("F8_E8M0", scales)} if exponents else {}
    scale = scale or {f"{name}_scale_inv": Raw.of("F32", scales)}
    return {name: Raw.of("F8_E4M3", codes), **scale}, values


def random_mxfp4(random, name, shape, family):
    shape = (shape[0], shape[2], shape[1]) if family == "gpt_oss" else shape
    codes = random.integers(16, size=shape, dtype=np.uint8)
    scales = random.integers(121, 124, (*shape[:-1], shape[-1] // 32), np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    values *= scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, axis=-1)
    pairs = codes[..., 0::2] | codes[..., 1::2] << 4
    if family == "gpt_oss":
        blocks = Raw.of("U8", pairs.reshape(*scales.shape, 16))
        return {f"{name}_blocks": blocks, f"{name}_scales": Raw.of("U8", scales)}, values.mT
    if family == "kimi_k3":
        return {
            f"{name}_packed": Raw.of("U8", pairs),
            f"{name}_scale": Raw.of("U8", scales),
        }, values
    scale = name.replace("weight", "scale")
    return {name: Raw.of("I8", pairs), scale: Raw.of("F8_E8M0", scales)}, values


def random_int4(random, name, shape):
    """As compressed-tensors' `pack_to_int32` lays them out."""
    codes = random.integers(-8, 8, shape)
    scales = random.uniform(0.01, 0.04, (shape[0], shape[1] // 32)).astype(ml_dtypes.bfloat16)
    words = ((codes + 8).reshape(shape[0], -1, 8) << np.arange(0, 32, 4)).sum(axis=2)
    parts = {
        f"{name}_packed": Raw.of("I32", words.astype(np.uint32)),
        f"{name}_scale": Raw.of("BF16", scales),
        f"{name}_shape": Raw.of("I32", np.int32(shape)),
    }
    return parts, np.float32(codes) * scales.astype(np.float32).repeat(32, axis=1)


def int4_config(**changes):
    weights = dict(type="int", num_bits=4, symmetric=True, group_size=32) | changes
    options = {"format": "pack-quantized", "config_groups": {"group_0": {"weights": weights}}}
    return {"quantization_config": options}


def twins(folder, config, tensors, pattern, quantise, options):
    """A checkpoint with the matching tensors quantised, and one with their values."""
    stored, plain, random = dict(tensors), dict(tensors), np.random.default_rng(0)
    for name in sorted(filter(re.compile(pattern).search, tensors)):
        parts, values = quantise(random, name, stored.pop(name).shape)
        stored |= parts
        plain[name] = Raw.of("F32", values)
    assert len(stored) > len(plain)
    return (
        write_checkpoint(folder / "stored", config | options, stored),
        write_checkpoint(folder / "plain", config, plain),
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", dict(hidden_size=192, kv_lora_rank=136, v_head_dim=56)),
        ("deepseek_v4", dict(hidden_size=160, o_lora_rank=72)),
        ("qwen3_5_moe", {}),
    ],
)
def test_block_fp8_with_whole_and_partial_blocks(family, changes, tmp_path):
    tensors = read_tensors(write_fixture(tmp_path / "bf16", family, **changes))
    stored, plain = twins(
        tmp_path,
        CONFIGS[family] | changes,
        tensors,
        r"((?<!weights)_proj|_mqa|\.w[123]|\.w[qo]_[ab])\.weight$",
        lambda *tensor: random_fp8(*tensor, exponents=family == "deepseek_v4"),
        {"quantization_config": FP8},
    )
    assert np.array_equal(logits_of(stored), logits_of(plain))


@pytest.mark.parametrize("family", MXFP4)
def test_mxfp4_in_each_spelling(zoo, family, tmp_path):
    stored, plain = twins(
        tmp_path,
        CONFIGS[family],
        read_tensors(zoo.checkpoint(family)),
        r"\.experts\.(\w+_proj|\d+\.w[123]\.weight)$",
        lambda *tensor: random_mxfp4(*tensor, family),
        MXFP4[family],
    )
    exact = logits_of(plain)
    assert np.array_equal(logits_of(stored), exact)

    assert open_pack(packed(stored, "q8")).experts.shape.format == Format.MXFP4
    as_published, requantised = (np.abs(logits_of(it, "q8") - exact) for it in (stored, plain))
    assert np.median(as_published) < 1.5 * np.median(requantised) < exact.std() / 2


def test_int4_experts_keep_their_codes_and_other_matrices_their_values(tmp_path):
    tensors = read_tensors(write_fixture(tmp_path / "bf16", "kimi_k25", kv_lora_rank=64))
    config, pattern = CONFIGS["kimi_k25"] | {"kv_lora_rank": 64}, r"\.experts\.|kv_b_proj"
    stored, plain = twins(tmp_path, config, tensors, pattern, random_int4, int4_config())
    exact = logits_of(plain)
    assert np.array_equal(logits_of(stored), exact)

    assert open_pack(packed(stored, "q8")).experts.shape.format == integer_format(4)
    as_published, requantised = (np.abs(logits_of(it, "q8") - exact) for it in (stored, plain))
    assert np.median(as_published) < 1.5 * np.median(requantised) < exact.std() / 2


@pytest.mark.parametrize("change", [{"symmetric": False}, {"num_bits": 8}, {"group_size": 16}])
def test_other_packed_integers_are_refused(change, tmp_path):
    config = CONFIGS["kimi_k25"] | int4_config(**change)
    with pytest.raises(BadInput, match="config_groups"):
        packed(write_checkpoint(tmp_path / "other", config, {}), "q8")


def test_qwen3_vl_experts_may_be_turned_back_as_transformers_saves_them(zoo, tmp_path):
    tensors = {
        name: Raw.of("BF16", raw.mT) if ".experts." in name else raw
        for name, raw in read_tensors(zoo.checkpoint("qwen3_vl_moe")).items()
    }
    turned = write_checkpoint(tmp_path / "turned", CONFIGS["qwen3_vl_moe"], tensors)
    assert np.array_equal(logits_of(turned), logits_of(zoo.checkpoint("qwen3_vl_moe")))


def test_a_decoded_copy_may_keep_its_expert_dtype(zoo, tmp_path):
    tensors = read_tensors(zoo.checkpoint("deepseek_v4"))
    copy = write_checkpoint(tmp_path / "c", CONFIGS["deepseek_v4"] | MXFP4["deepseek_v4"], tensors)
    assert open_pack(packed(copy, "q8")).experts.shape.format == Format.Q8


def test_f16_and_f32(zoo, tmp_path):
    halves = {
        name: raw.view(ml_dtypes.bfloat16).astype(np.float32).astype(np.float16)
        for name, raw in read_tensors(zoo.checkpoint("olmoe")).items()
    }
    results = []
    for kind, dtype in (("F16", np.float16), ("F32", np.float32)):
        tensors = {name: Raw.of(kind, array.astype(dtype)) for name, array in halves.items()}
        results.append(logits_of(write_checkpoint(tmp_path / kind, CONFIGS["olmoe"], tensors)))
    assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("deepseek_v3", "model.layers.4.eh_proj.weight"),
        ("glm4_moe", "model.layers.4.mlp.experts.0.up_proj.weight"),
        ("glm5_next", "model.language_model.layers.4.shared_head.norm.weight"),
        ("glm5_next", "model.visual.merger.proj.weight"),
        ("qwen3_5_moe", "mtp.fc.weight"),
        ("inkling_mm_model", "model.audio.encoder.weight"),
        ("inkling_mm_model", "model.mtp.layers.0.input_proj.weight"),
        ("deepseek_v4", "mtp.0.norm.weight"),
        ("kimi_k3", "vision_tower.patch_embed.proj.weight"),
    ],
)
def test_vision_audio_and_scraps_of_draft_heads_are_skipped(zoo, family, name, tmp_path):
    tensors = read_tensors(zoo.checkpoint(family)) | {name: Raw.of("F32", np.float32([np.nan]))}
    assert packed(write_checkpoint(tmp_path / "more", CONFIGS[family], tensors), "q8").exists()


KV_B = "model.layers.1.self_attn.kv_b_proj.weight"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({KV_B: None}, f"no tensor {KV_B}"),
        (
            {KV_B: ("F32", np.ones((256, 55), np.float32))},
            f"{KV_B} in model.safetensors has the sh",
        ),
        (
            {KV_B: ("F8_E4M3", np.ones((256, 56), np.uint8))},
            f"{KV_B} in model.safetensors is stored",
        ),
        (
            {
                KV_B: ("F8_E4M3", np.ones((256, 56), np.uint8)),
                f"{KV_B}_scale_inv": ("F32", np.ones((4, 1), np.float32)),
            },
            f"{KV_B}_scale_inv in model.safetensors has the shape",
        ),
        (
            {"model.layers.5.enorm.weight": ("F32", np.ones(1, np.float32))},
            "model.safetensors has a tensor model.layers.5.enorm.weight",
        ),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(zoo, changes, complaint, tmp_path):
    tensors = {
        n: raw for n, raw in read_tensors(zoo.checkpoint("deepseek_v3")).items() if n not in changes
    }
    tensors |= {name: Raw.of(*it) for name, it in changes.items() if it}
    with pytest.raises(BadInput, match=complaint):
        packed(write_checkpoint(tmp_path / "bad", CONFIGS["deepseek_v3"], tensors), "q8")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        (FP8 | {"weight_block_size": [64, 0]}, "weight_block_size"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_another_storage_format_is_refused_by_name(zoo, options, named, nested, tmp_path):
    config, options = CONFIGS["kimi_k3"], {"quantization_config": options}
    config = config | ({"text_config": config["text_config"] | options} if nested else options)
    with pytest.raises(BadInput, match=named):
        packed(
            write_checkpoint(tmp_path / "c", config, read_tensors(zoo.checkpoint("kimi_k3"))), "q8"
        )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("BF16", ml_dtypes.bfloat16),
        ("F8_E4M3", ml_dtypes.float8_e4m3fn),
        ("F8_E8M0", ml_dtypes.float8_e8m0fnu),
    ],
)
def test_every_code_of_a_narrow_float(kind, dtype):
    size = np.dtype(dtype).itemsize
    codes = np.arange(256**size).astype(f"u{size}")
    ours, theirs = widen(kind, codes), codes.view(dtype).astype(np.float32)
    assert np.array_equal(is_nan := np.isnan(ours), np.isnan(theirs))
    assert ours[~is_nan].tobytes() == theirs[~is_nan].tobytes()


def test_rounding_to_bf16_at_and_beside_every_tie():
    ties = np.arange(0x7F80, dtype=np.uint32) << 16 | 0x8000
    values = np.concatenate([ties - 1, ties, ties + 1, ties | 1 << 31]).view(np.float32)
    assert round_to_bf16(values).tobytes() == values.astype(ml_dtypes.bfloat16).tobytes()
