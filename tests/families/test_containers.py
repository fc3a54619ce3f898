"""Colibri's containers run with the values that their integers stand for."""

import json
from contextlib import closing

import numpy as np
import pytest

import lumabri
from lumabri.engine.pack.tensor_file import DTYPES, make_header
from lumabri.engine.packing import ensure_pack
from lumabri.engine.packing.colibri.conversation import missing_files
from lumabri.engine.packing.needs import needs_of
from lumabri.engine.packing.outline import outline_of
from lumabri.errors import BadInput
from tests.support import conversations as cases
from tests.support.containers import CONTAINERS, digest_of, write_container
from tests.support.engines import write_engines
from tests.support.families import (
    REFERENCES,
    Raw,
    logits_of,
    packed,
    read_tensors,
    write_checkpoint,
)
from tests.support.formats import byte_tokenizer, open_format, write
from tests.support.models import open_pack

CONVERTED = json.loads((REFERENCES / "colibri.json").read_text())
CASES = {
    "olmoe": ("olmoe", {}, {"Q8"}),
    "glm int4-g64": ("glm_moe_dsa", {}, {"INT4"}),
    "glm int4": ("glm_moe_dsa", dict(group=0), {"INT4"}),
    "glm int2": ("glm_moe_dsa", dict(bits=2, group=0), {"INT2"}),
    "glm with its indexer": ("glm_moe_dsa", dict(indexer=True), {"INT4"}),
    "inkling": ("inkling_mm_model", {}, {"INT4"}),
    "kimi int8": ("kimi_k3", {}, {"MXFP4"}),
    "kimi int4-g64": ("kimi_k3", dict(bits=4), {"MXFP4"}),
    "qwen int4": ("qwen3_5_moe", {}, {"INT4"}),
    "qwen int4-g64": ("qwen3_5_moe", dict(group=64), {"INT4"}),
    "qwen int4-g64, down int8": ("qwen3_5_moe", dict(bits=(4, 4, 8), group=64), {"INT4", "Q8"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_container_keeps_its_codes(zoo, tmp_path, case):
    family, options, formats = CASES[case]
    container, plain = write_container(zoo.checkpoint(family), tmp_path / "container", **options)
    if case in CONVERTED:
        assert digest_of(container) == CONVERTED[case]
    if family == "glm_moe_dsa" and "indexer" not in options:  # One that picks every position.
        config = json.loads((plain / "config.json").read_text()) | {"index_topk": 256}
        (plain / "config.json").write_text(json.dumps(config))
    exact = logits_of(plain)
    assert np.abs(logits_of(container) - exact).max() < 1e-4

    pack = open_pack(packed(container, "q8"))
    assert {format.name for format in pack.experts.formats} == formats
    assert np.median(np.abs(logits_of(container, "q8") - exact)) < exact.std() / 5
    weights = [size for file, size in pack.store.sizes.items() if file.endswith(".safetensors")]
    assert needs_of(outline_of(str(container), None, tmp_path)).pack_bytes == sum(weights)


@pytest.mark.parametrize("case", ["glm int4-g64", "glm int3"])
def test_a_packed_matrix_has_the_containers_very_values(zoo, tmp_path, case):
    """Only one of int3 is compared: at the others' tiny widths it has the size of int4."""
    bits, name = int(case[7]), "model.layers.1.self_attn.q_a_proj.weight"
    container, plain = write_container(zoo.checkpoint("glm_moe_dsa"), tmp_path / "c", bits=bits)
    assert digest_of(container) == CONVERTED[case]
    values = read_tensors(plain)[name]
    packed_rows = open_pack(packed(container, "q8")).layer(1).mixer.down.kernel
    assert packed_rows.format.name == f"INT{bits}"
    every_row = packed_rows.take(np.arange(packed_rows.rows, dtype=np.int32))
    assert np.array_equal(every_row[-len(values) :], values)


def test_a_format_that_is_not_read_is_named(zoo, tmp_path):
    container, _ = write_container(zoo.checkpoint("glm_moe_dsa"), tmp_path / "container")
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    tensors = read_tensors(container) | {f"{name}.qs": Raw.of("F32", np.float32([6]))}
    config = json.loads((container / "config.json").read_text())
    with pytest.raises(BadInput, match=f"{name} has .* none of Colibri's integer formats"):
        packed(write_checkpoint(tmp_path / "e8", config, tensors), "q8")


@pytest.mark.system
@pytest.mark.parametrize("family", CONTAINERS)
def test_no_type_or_size_of_a_tensor_ends_in_a_traceback(zoo, tmp_path, family):
    container, _ = write_container(zoo.checkpoint(family), tmp_path / "container")
    (file,), tensors = container.glob("*.safetensors"), read_tensors(container)
    random, names, refused = np.random.default_rng(0), sorted(tensors), 0
    for number in range(24):
        name, kind = random.choice(names), random.choice(["U8", "I8", "F32", "BF16", "I64"])
        shape = [(0,), (), (tensors[name].size,), tensors[name].shape][number % 4]
        changed = tensors | {name: Raw.of(kind, np.ones(shape, DTYPES[kind]))}
        header = make_header({name: (raw.kind, raw.shape) for name, raw in changed.items()})
        file.write_bytes(header + b"".join(map(bytes, changed.values())))
        try:
            ensure_pack(str(container), None, tmp_path, out=tmp_path / str(number))
        except BadInput:
            refused += 1
    assert refused > 12


@pytest.mark.parametrize(
    ("family", "name"), [("glm_moe_dsa", "GLM-5.2"), ("qwen3_5_moe", "Qwen3.6")]
)
def test_a_familys_template_writes_the_publishers_prompts(tmp_path, family, name):
    files = {file: data.decode() for file, data in missing_files(family, {}).items()}
    files["tokenizer.json"] = byte_tokenizer(["<|im_end|>" if "qwen" in family else "<|user|>"])
    expected = cases.references()[name]
    with open_format(tmp_path, files, family) as format:
        assert write(format, cases.MULTI_TURN) == expected["prompt"]
        unthinking = write(format, cases.MULTI_TURN, thinking=False)
        assert unthinking == expected["prompt_without_thinking"]
        with_tools = write(format, cases.round_trip(cases.CALLS), cases.TOOLS)
        assert with_tools == expected["prompt_with_tools"]
        assert format.stop_ids == {256}


def test_a_containers_own_template_is_left_alone():
    assert not missing_files("olmoe", {"tokenizer_config.json": b'{"chat_template": "mine"}'})
    assert not missing_files("glm_moe_dsa", {"chat_template.jinja": b"mine"})


@pytest.mark.system
@pytest.mark.parametrize("family", [*CONTAINERS, "deepseek_v4"])
def test_serve_then_chat_with_or_without_engines(zoo, swarm, tmp_path, family):
    folder = zoo.checkpoint(family)  # DeepSeek's engine reads the publisher's own.
    if family in CONTAINERS:
        folder, _ = write_container(folder, tmp_path / "container")
    flags = "--tracker", swarm.serve("--model", folder).address
    on_peers = swarm.chat(*flags, "--experts", "remote", max_new=3)
    with_engines = swarm.chat(*flags, "--engines-dir", write_engines(tmp_path / "bin"), max_new=3)
    assert "Lumabri's own engine answers" in with_engines["stderr"]
    assert "--as-files" in with_engines["stderr"]
    with closing(lumabri.load(folder)) as model:
        question = [{"role": "user", "content": "Hello"}]
        reply = model.chat(question, max_new=3, temperature=0, date="2026-01-01")
        reply.read()
    here = reply.summary()
    assert on_peers["logits_sha256"] == with_engines["logits_sha256"] == here.logits_sha256
