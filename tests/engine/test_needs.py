"""`lumabri needs` on a config alone, a checkpoint and a pack."""

import json
import shutil
from dataclasses import replace

import pytest

from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.packing.needs import needs_of
from lumabri.engine.packing.outline import outline_of
from lumabri.errors import BadInput
from lumabri.sizing.advice import suited_quant


@pytest.fixture
def of_config(tmp_path):
    def of_config(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return needs_of(outline_of(str(tmp_path), None, tmp_path / "home"), **options)

    return of_config


def test_a_config_a_checkpoint_and_a_pack_agree(checkpoint, pack_dir, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(checkpoint / "config.json", bare)
    of_pack = needs_of(outline_of(str(pack_dir), None, tmp_path))
    assert of_pack.pack_bytes == sum(file.stat().st_size for file in pack_dir.glob("*.safetensors"))
    assert needs_of(outline_of(str(checkpoint), None, tmp_path)) == of_pack
    assert needs_of(outline_of(str(bare), None, tmp_path)) == replace(of_pack, download_bytes=None)
    with pytest.raises(BadInput, match="already packed as q8"):
        outline_of(str(pack_dir), "q4", tmp_path)


def test_a_config_says_how_its_experts_are_stored(of_config):
    config = CONFIGS["deepseek_v4"]
    ratio = (
        of_config(config | {"expert_dtype": "fp4"}).expert_bytes / of_config(config).expert_bytes
    )
    assert ratio == pytest.approx(4.25 / 8.5, rel=0.02)
    with pytest.raises(BadInput, match="awq"):
        of_config(config | {"quantization_config": {"quant_method": "awq"}})


def test_the_context_is_counted(of_config):
    config = CONFIGS["olmoe"] | {"max_position_embeddings": 4096}
    head_size = 32  # 30, padded for the kernels
    position_bytes = config["num_hidden_layers"] * config["num_key_value_heads"] * head_size * 2 * 2
    assert of_config(config, context=1024).context_bytes == 1024 * position_bytes
    assert of_config(config).context == 4096
    with pytest.raises(BadInput, match="at most 4,096 tokens"):
        of_config(config, context=4097)


@pytest.mark.parametrize(
    ("shape", "ram_gb", "suited"),
    [
        ("Qwen3-30B-A3B", 40, "q8"),
        ("Qwen3-30B-A3B", 24, "q4s"),
        ("Qwen3-30B-A3B", 4, "q4s"),
        ("Qwen3-30B-A3B", 0, "q4s"),
        ("gpt-oss-120b", 32, "q4s"),
    ],
)
def test_the_format_that_suits_a_machine(shape, ram_gb, suited, tmp_path):
    assert suited_quant(outline_of(shape, None, tmp_path).choices(), ram_gb * 10**9) == suited


def test_only_formats_that_make_a_difference_are_offered(pack_dir, tmp_path):
    choices = outline_of("gpt-oss-120b", "f32", tmp_path).choices()  # Its experts stay MXFP4.
    assert [pack.quant for pack in choices] == ["q8", "q4s"]
    assert not outline_of(str(pack_dir), None, tmp_path).choices()
