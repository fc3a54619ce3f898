"""Which matrices q4s narrows, and what such a pack says of itself."""

import json

import pytest

from lumabri.engine.fingerprint import fingerprint_of
from lumabri.engine.fixture import real, tiny
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.packing.plan import Plan
from lumabri.kernels import Format
from lumabri.kernels.formats import FORMATS
from tests.support.families import IDS
from tests.support.models import local_generator, open_pack


def bands_in(plan):
    matrices = (matrix for file in plan.dense_files.values() for matrix in file.matrices.values())
    return [band for matrix in matrices for band in matrix.bands]


def formats_in(plan):
    return {part.name: band.format for band in bands_in(plan) for part in band.parts}


@pytest.mark.parametrize("shape", real.CONFIGS)
def test_no_family_is_left_mostly_in_8_bits(shape):
    """A new family's names may be missing from engine/packing/widths.py."""
    plan = Plan(real.config_of(shape, 4) | {"vocab_size": 1024, "unpadded_vocab_size": None}, "q4s")
    bands = [band for band in bands_in(plan) if band.format != Format.F32]
    wide_bytes = sum(band.size_bytes for band in bands if band.format == Format.Q8)
    assert wide_bytes < 0.4 * sum(band.size_bytes for band in bands)
    ends = plan.dense_files["ends.safetensors"].matrices.values()
    assert Format.Q8 not in {band.format for matrix in ends for band in matrix.bands}


@pytest.mark.parametrize(
    ("family", "word"),
    [
        ("qwen3_moe", "v_proj"),
        ("deepseek_v3", "kv_a_proj"),
        ("deepseek_v3", "kv_b_proj"),
        ("deepseek_v4", "indexer"),
        ("deepseek_v4", "compressor"),
        ("glm_moe_dsa", "indexer"),
        ("kimi_linear", ".f_"),
        ("qwen3_next", "in_proj_ba"),
        ("qwen3_next", "shared_expert_gate"),
        ("qwen3_moe", "mlp.gate."),
    ],
)
def test_sensitive_matrices_are_as_in_q8(family, word):
    narrow, wide = (formats_in(Plan(tiny.CONFIGS[family], quant)) for quant in ("q4s", "q8"))
    names = [name for name in wide if word in name]
    assert names
    assert [narrow[name] for name in names] == [wide[name] for name in names]


def test_published_codes_are_not_rounded_again():
    def kept(tensor):
        return FORMATS["K6"] if "o_proj" in tensor.name else None

    plan = Plan(tiny.CONFIGS["gpt_oss"], "q4s", mxfp4=True, kept=kept)
    assert plan.experts.formats == {Format.MXFP4}
    assert formats_in(plan)["model.layers.0.self_attn.o_proj.weight"] == FORMATS["K6"]


def test_a_pack_names_its_formats(zoo):
    """So it has version 2, for which release 0.1.0 asks to be upgraded."""
    fields = json.loads((zoo.pack_dir("qwen3_moe", "q4s") / "pack.json").read_text())
    assert (fields["version"], fields["quant"]) == (2, "q4s")
    assert fields["formats"].keys() - {"q8"} == {"k4", "k5"}
    pack = zoo.pack("qwen3_moe", "q4s")
    assert (pack.quant_name, fingerprint_of(pack)["format"]) == ("q4s", "k4")


def test_random_weights_keep_activations_near_unit_size(tmp_path):
    pack = open_pack(write_random_pack(tiny.CONFIGS["qwen3_moe"], "q4s", tmp_path / "pack"))
    assert local_generator(pack).logits(IDS[:8]).std() == pytest.approx(1, rel=0.2)


def test_the_logits_stay_near_those_of_f32(zoo):
    """This family has no router, so no rounding can flip a choice."""
    exact, ours = (local_generator(zoo.pack("llama", q)).logits(IDS) for q in ("f32", "q4s"))
    assert abs(ours - exact).mean() < 0.2 * exact.std()
