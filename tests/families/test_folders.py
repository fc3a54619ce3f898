"""Folders as people have them: where transformers loads one, it means the same to us."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.packing import ensure_pack
from lumabri.engine.packing.plan import Plan
from lumabri.errors import BadInput
from lumabri.kernels import Format
from tests.support.families import Raw, logits_of, packed, read_tensors, write_checkpoint
from tests.support.formats import byte_tokenizer, open_format
from tests.support.hub import Hub, point_client_at
from tests.support.models import open_pack

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
TIED = CONFIGS["olmoe"] | {"tie_word_embeddings": True}


def weights(folder, quant="q8"):
    return {path.name: path.read_bytes() for path in packed(folder, quant).glob("*.safetensors")}


def edit_json(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


@pytest.fixture
def original(zoo):
    return zoo.checkpoint("olmoe")


@pytest.fixture
def tensors(original):
    return read_tensors(original)


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_a_trained_head_is_used_though_the_config_ties_it(original, tensors, tmp_path, caplog):
    merged = write_checkpoint(tmp_path / "merged", TIED, tensors)
    assert weights(merged) == weights(original)
    assert not open_pack(packed(merged, "q8")).family.tie_word_embeddings
    assert "has a head of its own" in caplog.text


def test_a_head_that_differs_in_its_last_value_is_found_on_the_hub(tensors, tmp_path, monkeypatch):
    monkeypatch.setattr("lumabri.engine.packing.checkpoint._COMPARED_VALUES", 10_000)
    tensors[HEAD] = Raw.of("BF16", tensors[EMBEDDING].copy())
    tensors[HEAD][-1, -1] ^= 1
    with Hub("maker/tiny", write_checkpoint(tmp_path / "merged", TIED, tensors)) as hub:
        point_client_at(hub, tmp_path / "hf", monkeypatch)
        pack = ensure_pack("maker/tiny", None, tmp_path / "home")
    assert not open_pack(pack).family.tie_word_embeddings


@pytest.mark.parametrize("saved", ["both", "both, in two types", "the head", "without a prefix"])
def test_tied_weights_however_they_were_saved(tensors, tmp_path, saved):
    del tensors[HEAD]
    expected = weights(write_checkpoint(tmp_path / "usual", TIED, tensors))
    if saved == "both":
        tensors[HEAD] = tensors[EMBEDDING]
    elif saved == "both, in two types":
        tensors[HEAD] = Raw.of("F32", tensors[EMBEDDING].view(ml_dtypes.bfloat16).astype("f4"))
    elif saved == "the head":
        tensors[HEAD] = tensors.pop(EMBEDDING)
    else:
        tensors = {name.removeprefix("model."): raw for name, raw in tensors.items()}
    assert weights(write_checkpoint(tmp_path / "other", TIED, tensors)) == expected


LABELS = {
    "unsloth_fixed": True, "unsloth_version": "2026.1.4", "model_name": "mine", "author": {"a": 1},
    "_attn_implementation_autoset": True, "attn_implementation": "sdpa", "use_flash_attn": True,
    "gradient_checkpointing": False, "router_z_loss_coef": 0.001, "aux_loss_alpha": 0.001,
    "seq_aux": True, "resid_pdrop": 0.1, "tokenizer_class": "Any", "max_seq_length": 2048,
    "transformers.js_config": {"kv_cache_dtype": "q4"}, "dspark_block_size": 5,
    "dspark_target_layer_ids": [1, 2], "dspark_markov_rank": 256,
}  # fmt: skip


@pytest.mark.parametrize("family", ["olmoe", "deepseek_v4"])
def test_a_key_that_no_model_reads_is_a_label(family):
    assert Plan(CONFIGS[family] | LABELS, "q8").sizes == Plan(CONFIGS[family], "q8").sizes


@pytest.mark.parametrize(
    "key",
    [
        "sliding_window", "attention_chunk_size", "is_causal", "num_kv_shared_layers",
        "per_layer_config", "final_logit_softcapping", "residual_multiplier", "quantization",
        "engram_layer_ids", "use_qk_norm",
    ],
)  # fmt: skip
def test_a_key_that_may_change_the_arithmetic_is_refused_by_name(key):
    for family in ("olmoe", "minimax_m2"):
        with pytest.raises(BadInput, match=key):
            Plan(CONFIGS[family] | {key: 4}, "q8")


def leave_an_old_index(folder):
    one = write_checkpoint(folder.with_name("one"), {}, read_tensors(folder))
    (folder / SHARD).unlink()
    shutil.copy(one / "model.safetensors", folder)


def misplace_and_omit_tensors(folder):
    def change(index):
        index["weight_map"] |= {HEAD: SHARD, "long.gone": SHARD}
        del index["weight_map"][EMBEDDING]

    edit_json(folder / INDEX, change)


def name_the_index_in_the_config(folder):
    (folder / INDEX).rename(folder / "mine.safetensors.index.json")
    named = {"transformers_weights": "mine.safetensors.index.json"}
    edit_json(folder / "config.json", lambda config: config.update(named))


def link_every_file_elsewhere(folder):
    elsewhere = folder.rename(folder.with_name("elsewhere"))
    folder.mkdir()
    for file in elsewhere.iterdir():
        (folder / file.name).symlink_to(f"../elsewhere/{file.name}")
    (folder / "dangling.safetensors").symlink_to("nowhere")


def leave_other_weights_around(folder):
    (folder / "consolidated.safetensors").write_text("another layout")
    (folder / "pytorch_model.bin").write_text("another format")


def delete_a_shard_that_is_not_needed(folder):
    head = {"v_head.summary.weight": "gone.safetensors"}
    edit_json(folder / INDEX, lambda index: index["weight_map"].update(head))


@pytest.mark.parametrize(
    "change",
    [
        leave_an_old_index,
        misplace_and_omit_tensors,
        name_the_index_in_the_config,
        link_every_file_elsewhere,
        leave_other_weights_around,
        delete_a_shard_that_is_not_needed,
    ],
)
def test_the_files_are_those_that_transformers_would_read(original, copy, change):
    change(copy)
    assert weights(copy) == weights(original)


def test_a_clone_without_lfs_and_a_pickle_name_their_remedies(copy):
    (copy / SHARD).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with pytest.raises(BadInput, match="run `git lfs pull`"):
        packed(copy, "q8")
    (copy / INDEX).rename(copy / "pytorch_model.bin")
    with pytest.raises(BadInput, match="save_pretrained"):
        packed(copy, "q8")


@pytest.mark.parametrize(
    ("family", "moe", "parts"),
    [
        ("olmoe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("minimax_m2", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_experts_fused_as_transformers_holds_them_in_memory(zoo, tmp_path, family, moe, parts):
    tensors = read_tensors(zoo.checkpoint(family))
    layers, count, *_ = zoo.pack(family).family.mixture()
    for layer in layers:
        experts = f"model.layers.{layer}.{moe}.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{number}.{part}.weight") for number in range(count)])
            for part in parts
        )
        tensors[f"{experts}.gate_up_proj"] = Raw.of("BF16", np.hstack([gate, up]))
        tensors[f"{experts}.down_proj"] = Raw.of("BF16", down)
    tensors = {name.replace(moe, "mlp"): raw for name, raw in tensors.items()}
    fused = write_checkpoint(tmp_path / "fused", CONFIGS[family], tensors)
    assert weights(fused) == weights(zoo.checkpoint(family))


def compressed(**weights):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **weights}}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized"} | {
        "config_groups": groups
    }


@pytest.mark.parametrize(
    ("options", "block", "suffix"),
    [
        (compressed(strategy="channel"), (1, 9999), "_scale"),  # as GLM-4.5-FP8
        (compressed(strategy="tensor"), (9999, 9999), "_scale"),
        (compressed(strategy="block", block_structure=[32, 64]), (32, 64), "_scale"),
        ({"quant_method": "fp8", "weight_block_size": [64, 32]}, (64, 32), "_scale_inv"),
    ],
)
def test_fp8_with_a_scale_for_each_row_matrix_or_block(zoo, tmp_path, options, block, suffix):
    plain, random = read_tensors(zoo.checkpoint("glm4_moe")), np.random.default_rng(0)
    stored = dict(plain)
    for name in sorted(name for name in plain if name.endswith("_proj.weight")):
        codes = random.standard_normal(plain[name].shape).astype(ml_dtypes.float8_e4m3fn)
        rows, cols = np.indices(codes.shape) // np.reshape(block, (2, 1, 1))
        scales = random.uniform(0.02, 0.15, (rows.max() + 1, cols.max() + 1)).astype(np.float32)
        plain[name] = Raw.of("F32", codes.astype(np.float32) * scales[rows, cols])
        stored[name] = Raw.of("F8_E4M3", codes)
        stored[name + suffix] = Raw.of("F32", scales[0] if scales.size == 1 else scales)
        stored[name.replace("weight", "input_scale")] = Raw.of("F32", np.float32([0.5]))
    config = CONFIGS["glm4_moe"]
    fp8 = write_checkpoint(tmp_path / "fp8", config | {"quantization_config": options}, stored)
    assert weights(fp8, "f32") == weights(write_checkpoint(tmp_path / "f32", config, plain), "f32")


def test_the_tensors_say_that_experts_are_mxfp4(zoo, tmp_path):
    tensors = read_tensors(zoo.checkpoint("deepseek_v4"))
    for name in [name for name in tensors if ".experts." in name]:
        rows, cols = tensors[name].shape
        tensors[name] = Raw.of("I8", np.ones((rows, cols // 2), np.int8))
        scales = np.full((rows, cols // 32), 120, np.uint8)
        tensors[name.replace("weight", "scale")] = Raw.of("F8_E8M0", scales)
    assert "expert_dtype" not in CONFIGS["deepseek_v4"]
    folder = write_checkpoint(tmp_path / "v4", CONFIGS["deepseek_v4"], tensors)
    assert open_pack(packed(folder, "q8")).experts.shape.format == Format.MXFP4


@pytest.mark.parametrize(("family", "is_felt"), [("glm_moe_dsa", True), ("kimi_linear", False)])
def test_which_latents_are_normalised_with_the_configs_epsilon(zoo, tmp_path, family, is_felt):
    """A latent's size cancels in its norm, but for the epsilon. These are far below a large one."""
    config, tensors = CONFIGS[family] | {"rms_norm_eps": 100}, read_tensors(zoo.checkpoint(family))
    for name in [name for name in tensors if name.endswith("input_layernorm.weight")]:
        tensors[name] = Raw.of("F32", np.full(tensors[name].shape, 10, np.float32))
    before = logits_of(write_checkpoint(tmp_path / "before", config, tensors))
    for name in [name for name in tensors if "kv_a_proj" in name]:
        doubled = tensors[name].view(ml_dtypes.bfloat16).astype(np.float32)
        doubled[: config["kv_lora_rank"]] *= 2
        tensors[name] = Raw.of("F32", doubled)
    after = logits_of(write_checkpoint(tmp_path / "after", config, tensors))
    assert (np.abs(after - before).max() > 1e-3 * before.std()) == is_felt


@pytest.mark.parametrize(
    ("files", "config", "expected"),
    [
        ({"generation_config.json": {"eos_token_id": [5, 6]}}, {"eos_token_id": 7}, {5, 6}),
        ({"generation_config.json": {"eos_token_id": None}}, {"eos_token_id": 0}, {0}),
        ({}, {"eos_token_id": None, "text_config": {"eos_token_id": [7, 8]}}, {7, 8}),
        ({"special_tokens_map.json": {"eos_token": {"content": "<end>"}}}, {}, {256}),
    ],
)
def test_end_tokens_wherever_they_are_given(tmp_path, files, config, expected):
    files = files | {"tokenizer.json": byte_tokenizer(["<end>"])}
    with open_format(tmp_path, files, config=config) as format:
        assert format.stop_ids == expected
