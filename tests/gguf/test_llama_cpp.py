"""Against llama.cpp itself: its converter, its tokenizers' cases, and Granite in every type."""

import json
import shutil
import subprocess
import unicodedata

import numpy as np
import pytest

from lumabri.engine.packing import ensure_pack
from lumabri.engine.packing.gguf.header import read_header
from lumabri.engine.packing.packer import open_source
from lumabri.engine.packing.shards import FolderShards
from lumabri.engine.packing.storage import widen
from lumabri.engine.text.vocabulary import Decoder
from lumabri.engine.weights import Tensor
from tests.support import ggufs, llama_cpp
from tests.support.divergence import on_same_file
from tests.support.families import Raw, packed, read_tensors, write_checkpoint
from tests.support.models import GRANITE, open_pack
from tests.support.swarm import Swarm

pytestmark = [pytest.mark.gguf, pytest.mark.timeout(7200)]

# llama-quantize's names. Its IQ2_S is mostly of the type IQ2_XS, and its IQ2_M of the type IQ2_S.
QUANTS = (
    "Q8_0", "Q4_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4_MOE",
    "IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S", "MIXED",
)  # fmt: skip
PROMPT = "Is  1234567 prime?\n\n\tIt's naïve, 日本語 🙂 and   42.\n"
_TRANSFORMERS = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": sys.argv[2]}]
print(json.dumps(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]))
"""


@pytest.fixture(scope="module", autouse=True)
def _built():
    llama_cpp.ensure_built()


@pytest.mark.parametrize(
    "flags", [(), ("--fuse-qkv", "--fuse-gate-up-exps")], ids=["plain", "fused"]
)
def test_the_converter_on_every_family(flags, tmp_path):
    for checkpoint, file in ggufs.convert(tmp_path, ggufs.FAMILIES, *flags).values():
        ggufs.assert_same_model(file, checkpoint)


# Where a family has its draft head's layer, the layer to copy there, and the head's own tensors.
HEADS = {
    "glm4_moe": ("model.layers.4.", 3, "model.layers.4.", "eh_proj enorm hnorm shared_head.norm"),
    "qwen3_next": ("mtp.layers.0.", 1, "mtp.", "fc pre_fc_norm_embedding pre_fc_norm_hidden norm"),
}


def test_a_draft_head_has_its_published_names(tmp_path):
    heads, random = {}, np.random.default_rng(0)

    def write(folder, family):
        (layer, like, prefix, names), plain = HEADS[family], folder.with_suffix(".plain")
        tensors, old = read_tensors(ggufs.write_small(plain, family)), f"model.layers.{like}."
        head = {n.replace(old, layer): raw for n, raw in tensors.items() if n.startswith(old)}
        for name, shape in zip(names.split(), [(32, 64), 32, 32, 32], strict=True):
            values = random.integers(-64, 64, shape).astype(np.float32) / 64
            head[f"{prefix}{name}.weight"] = Raw.of("F32", values)
        config = json.loads((plain / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
        heads[family] = head
        shutil.copy(plain / "tokenizer.json", write_checkpoint(folder, config, tensors | head))
        return folder

    for family, (_, file) in ggufs.convert(tmp_path, HEADS, write=write).items():
        source = open_source(FolderShards(file))
        assert source.config["num_nextn_predict_layers"] == 1
        for name, raw in heads[family].items():
            read = source.rows if raw.ndim == 2 else source.array
            assert np.array_equal(read(Tensor(name, raw.shape)), widen(raw.kind, np.asarray(raw)))
        assert open_pack(packed(file, None)).layer_count == source.config["num_hidden_layers"]


@pytest.mark.parametrize(
    "name", ["gpt-2", "mpt", "starcoder", "qwen2", "qwen35", "llama-bpe", "llama-spm", "gemma-4"]
)
def test_real_vocabularies_give_the_publishers_ids(name, tmp_path):
    """llama.cpp keeps each with texts, and the ids that they should give.

    Where transformers differs, we follow it: it composes Qwen's accents, and takes a text's first
    space for the one that SentencePiece adds.
    """
    file = llama_cpp.SOURCE / f"models/ggml-vocab-{name}.gguf"
    metadata = read_header(FolderShards(file), file.name).metadata
    vocabulary = ggufs.chat_format(tmp_path, metadata).vocabulary
    texts, lines = (file.with_suffix(f".gguf.{it}").read_bytes().decode() for it in ("inp", "out"))
    cases = [*zip(texts.split("\n__ggml_vocab_test__\n"), lines.splitlines(), strict=False)]
    assert len(cases) > 40
    for text, line in cases:
        if not unicodedata.is_normalized("NFC", text) or (name, text[:1]) == ("llama-spm", " "):
            continue
        assert (ids := vocabulary.encode_prompt(text)) == [*map(int, line.split())], text
        assert "".join(map(Decoder(vocabulary).step, ids)) == text


@pytest.fixture(scope="module")
def prompt_ids():
    command = [llama_cpp.PYTHON, "-c", _TRANSFORMERS, GRANITE, PROMPT]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("quant", QUANTS)
def test_granite(quant, prompt_ids, tmp_path):
    file, home = llama_cpp.ensure_quantised(quant), tmp_path / "home"
    pack = ensure_pack(str(file), None, home)
    ggufs.assert_keeps_values(file, open_pack(pack))
    size = sum(path.stat().st_size for path in pack.iterdir()) / file.stat().st_size
    apart, ours, theirs = on_same_file(file, pack, tmp_path)
    print(f"\n| {quant} | {size:.2f} | {ours:.4f} | {theirs:.4f} | {apart:.4f} |")

    with Swarm(tmp_path / "swarm") as swarm:
        origin = swarm.serve("--model", file, home=home)
        flags = "--system", "Be brief."
        local = swarm.chat("--local", pack, *flags, prompt=PROMPT)
        remote = swarm.chat(
            "--tracker", origin.address, "--experts", "remote", *flags, prompt=PROMPT
        )
    shutil.rmtree(tmp_path)
    assert local["prompt_ids"] == prompt_ids
    assert (remote["logits_sha256"], remote["expert_bytes_fetched"]) == (local["logits_sha256"], 0)
    assert size <= 1.15
    assert ours <= max(0.005, theirs)
