"""Each family in f32, against another engine's logits for the same checkpoint."""

import math

import numpy as np
import pytest

from lumabri.engine import families
from lumabri.engine.fixture import real, tiny, write_fixture
from lumabri.engine.packing.plan import Plan
from tests.support.families import (
    FAMILIES,
    IDS,
    KEPT_LOGITS,
    REFERENCES,
    RESAVED,
    Raw,
    every_design,
    every_family,
    logits_of,
    read_tensors,
    write_checkpoint,
)


def test_every_family_has_a_fixture_and_a_real_shape():
    assert sorted(FAMILIES) == families.names()
    assert sorted(config["model_type"] for config in real.CONFIGS.values()) == families.names()


@pytest.mark.parametrize("shape", real.CONFIGS)
def test_the_first_layers_of_a_shape_make_a_model(shape):
    config = real.config_of(shape, 4)
    assert Plan(config, "q8").experts.layers[-1] == 3
    assert {len(value) for value in config.values() if isinstance(value, list)} <= {4}


@every_family
def test_logits_match_another_engine(zoo, family):
    expected = np.load(REFERENCES / "logits" / f"{family}.npy")
    assert expected.shape[0] == len(IDS)
    assert np.abs(logits_of(zoo.checkpoint(family))[:, KEPT_LOGITS] - expected).max() < 2e-4


@pytest.mark.parametrize("family", RESAVED)
def test_the_config_and_names_that_transformers_saves_load_too(zoo, family, tmp_path):
    config, names = RESAVED[family]["config"], RESAVED[family]["names"]
    tensors = {
        names.get(name, name): it for name, it in read_tensors(zoo.checkpoint(family)).items()
    }
    resaved = write_checkpoint(tmp_path / "resaved", config, tensors)
    assert np.array_equal(logits_of(resaved), logits_of(zoo.checkpoint(family)))


def test_qwen_experts_may_be_separate(zoo, tmp_path):
    tensors = read_tensors(published := zoo.checkpoint("qwen3_5_moe"))
    for moe in [name.removesuffix(".gate_up_proj") for name in tensors if "gate_up" in name]:
        fused = zip(
            tensors.pop(f"{moe}.gate_up_proj"), tensors.pop(f"{moe}.down_proj"), strict=True
        )
        for number, (both, down) in enumerate(fused):
            for name, part in zip(("gate", "up", "down"), (*np.split(both, 2), down), strict=True):
                tensors[f"{moe}.{number}.{name}_proj.weight"] = Raw.of("BF16", part)
    separate = write_checkpoint(tmp_path / "separate", tiny.CONFIGS["qwen3_5_moe"], tensors)
    assert np.array_equal(logits_of(separate), logits_of(published))


@pytest.mark.parametrize(
    ("model", "billions", "dense_billions"),
    [
        ("OLMoE-1B-7B", 7, 0.5),
        ("GLM-5.2", 743, 18.6),
        ("GLM-5.3-Flash", 313, 8.9),
        ("Inkling", 947, 19.3),
        ("Kimi-K3", 2779, 56.7),
        ("DeepSeek-V4-Flash", 284, 7.3),
        ("Qwen3.6-35B-A3B", 35, 2.4),
        ("Granite-3.1-1B-A400M", 1, 0.1),
        ("Qwen3-30B-A3B", 31, 1.5),
        ("Mixtral-8x7B", 47, 1.6),
        ("gpt-oss-120b", 117, 2.1),
        ("GLM-4.5", 353, 16.8),
        ("DeepSeek-V3", 671, 17.1),
        ("GLM-4.7-Flash", 30, 2.2),
        ("Qwen3-Next-80B-A3B", 80, 2.4),
        ("MiniMax-M2.5", 229, 4.0),
        ("MiMo-V2-Flash", 309, 6.0),
        ("Gemma-4-26B-A4B", 25, 2.4),
    ],
)
def test_real_shapes_have_the_parameters_that_other_engines_count(model, billions, dense_billions):
    plan = Plan(real.CONFIGS[model], "q8")
    tensors = [tensor for file in plan.dense_files for tensor in plan.tensors_of(file).values()]
    dense, experts = sum(math.prod(tensor.shape) for tensor in tensors), plan.experts
    routed = len(experts.layers) * experts.count * 3 * experts.shape.width * experts.shape.inner
    assert (round((dense + routed) / 1e9), round(dense / 1e9, 1)) == (billions, dense_billions)


@every_design
def test_q8_stays_near_f32_when_no_choice_can_flip(zoo, family, tmp_path):
    """Random models are full of near ties. With every expert and position chosen, none is left."""
    config = tiny.CONFIGS[family]
    keys, experts = config.get("text_config", config), zoo.pack(family).experts.count
    everything = dict(num_experts_per_tok=experts, num_experts_per_token=experts)
    everything |= dict(index_topk=len(IDS), topk_group=keys.get("n_group", 1))
    changes = {key: value for key, value in everything.items() if key in keys}
    checkpoint = write_fixture(tmp_path / "all", family, **changes)
    exact = logits_of(checkpoint)
    assert np.abs(logits_of(checkpoint, "q8") - exact).mean() < 0.1 * exact.std()
