"""What llama.cpp's converter made of each family is the model that it was given."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from lumabri.kernels import Format
from tests.support import ggufs
from tests.support.families import IDS, logits_of, packed
from tests.support.ggufs import Contents, assert_keeps_values, assert_same_model
from tests.support.models import local_generator, open_pack


@pytest.mark.parametrize("family", ggufs.FAMILIES)
def test_a_converted_file_is_its_checkpoint(converted, family, tmp_path):
    assert_same_model(converted(family), ggufs.write_small(tmp_path / family, family))


def by_name(name):
    """Types that differ within a stack, between an expert's matrices, and from layer to layer."""
    return (Kind.Q8_0, Kind.Q5_0, Kind.Q4_1, Kind.Q4_0, Kind.Q5_1)[sum(name.encode()) % 5]


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma4"])
def test_quantised_rows_are_rearranged_as_their_values_are(converted, family, tmp_path):
    contents = Contents.read(converted(family)).quantised(by_name)
    file = contents.write(tmp_path / "quantised.gguf")
    exact = logits_of(contents.dequantised().write(tmp_path / "values.gguf"))
    assert np.array_equal(logits_of(file, "f32"), exact)
    assert len(assert_keeps_values(file, open_pack(packed(file, None)))) >= 4
    assert np.median(np.abs(logits_of(file, None) - exact)) < exact.std() / 20


def test_a_file_from_before_latent_attention_was_split(converted, tmp_path):
    """Its keys' matrix must be transposed, which blocks cannot be, so their values are kept."""
    contents = Contents.read(converted("deepseek_v3"))
    for layer in range(4):
        keys, values = (contents.values(f"blk.{layer}.attn_{it}_b.weight") for it in "kv")
        whole = np.concatenate([keys.mT, values], axis=1).reshape(-1, keys.shape[1])
        contents.tensors[f"blk.{layer}.attn_kv_b.weight"] = Kind.F32, whole
        del contents.tensors[f"blk.{layer}.attn_k_b.weight"]
        del contents.tensors[f"blk.{layer}.attn_v_b.weight"]
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        contents.keys[key] = contents.keys.pop(f"{key}_mla")
    old = contents.write(tmp_path / "old.gguf")
    assert np.array_equal(logits_of(old), logits_of(converted("deepseek_v3")))

    old = contents.quantised(lambda _: Kind.Q4_0).write(tmp_path / "quantised.gguf")
    pack = open_pack(packed(old, None))
    assert Format.F32 in assert_keeps_values(old, pack)
    assert np.isfinite(local_generator(pack).logits(IDS)).all()


@pytest.mark.parametrize("is_counted", [False, True])
def test_a_draft_head_that_is_only_declared_costs_no_layer(converted, is_counted, tmp_path):
    contents = Contents.read(converted("deepseek_v4")).set("deepseek4.nextn_predict_layers", 1)
    contents.set("deepseek4.block_count", contents.keys["deepseek4.block_count"][0] + is_counted)
    file = contents.write(tmp_path / "headless.gguf")
    assert np.array_equal(logits_of(file), logits_of(converted("deepseek_v4")))
