"""Against llama.cpp itself: its converter, its tokenizers' cases, and Granite in every type."""

import json
import os
import shutil
import subprocess
import unicodedata
from types import SimpleNamespace

import numpy as np
import pytest

from lumabri.engine.packing import ensure_pack
from lumabri.engine.packing.gguf.header import read_header
from lumabri.engine.packing.needs import needs_of
from lumabri.engine.packing.outline import outline_of
from lumabri.engine.packing.packer import open_source
from lumabri.engine.packing.shards import FolderShards
from lumabri.engine.packing.storage import widen
from lumabri.engine.text.vocabulary import Decoder
from lumabri.engine.weights import Tensor
from tests.support import ggufs, llama_cpp
from tests.support.divergence import make_base, mean_kl, our_logprobs, unrounded
from tests.support.families import Raw, packed, read_tensors, write_checkpoint
from tests.support.models import GRANITE, open_pack

pytestmark = [pytest.mark.gguf, pytest.mark.timeout(7200)]

EVERY_CASE = bool(os.environ.get("EVERY_CASE"))
CHUNKS = 4 if EVERY_CASE else 1
# llama-quantize's names. Its IQ2_S is mostly of the type IQ2_XS, and its IQ2_M of the type IQ2_S.
SLOW_QUANTS = "IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S"
QUANTS = (
    "Q8_0", "Q4_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "MXFP4_MOE", "IQ4_NL", "IQ4_XS",
    *(SLOW_QUANTS if EVERY_CASE else ["MIXED"]),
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


@pytest.fixture(scope="module", params=QUANTS)
def real(request, tmp_path_factory):
    """Granite in one type. Its pack lasts for that type's tests."""
    file, home = llama_cpp.ensure_quantised(request.param), tmp_path_factory.mktemp("home")
    pack = ensure_pack(str(file), None, home)
    yield SimpleNamespace(quant=request.param, file=file, home=home, pack=pack)
    shutil.rmtree(home)


def test_granite_keeps_its_values_and_about_its_size(real):
    ggufs.assert_keeps_values(real.file, open_pack(real.pack), one_in=1 if EVERY_CASE else 10)
    size = sum(path.stat().st_size for path in real.pack.iterdir()) / real.file.stat().st_size
    print(f"\n{real.quant}: the pack is {size:.3f} times the file")
    assert size <= 1.15


def test_granite_predicts_as_in_llama_cpp(real, tmp_path):
    """Where the two are over 0.005 apart, llama.cpp must be the further from the file's values."""
    tokens, theirs = make_base(real.file, tmp_path / "base", CHUNKS)
    ours, exact = our_logprobs(real.pack, tokens), unrounded(real.file, tmp_path, CHUNKS)
    apart, our_kl, their_kl = mean_kl(theirs, ours), mean_kl(exact, ours), mean_kl(exact, theirs)
    print(f"\n{real.quant}: {apart:.4f} apart; from F16, {our_kl:.4f} and llama.cpp {their_kl:.4f}")
    assert apart <= 0.005 or our_kl < their_kl


def test_the_distance_is_only_rounding_of_activations(tmp_path):
    """Without that rounding the engines agree. With it, llama.cpp does not agree with itself."""
    file, base = llama_cpp.ensure_quantised("Q2_K"), tmp_path / "base"
    tokens, usual = make_base(file, base, CHUNKS)
    from_itself = mean_kl(usual, make_base(file, base, CHUNKS, "--flash-attn", "off")[1])
    exact = unrounded(file, tmp_path, CHUNKS)
    in_f32 = mean_kl(exact, our_logprobs(ensure_pack(str(file), "f32", tmp_path), tokens))
    print(f"\nQ2_K: llama.cpp is {from_itself:.4f} from itself; our f32 is {in_f32:.4f} from F16")
    assert in_f32 <= 0.005 < from_itself


def test_granite_has_transformers_prompt_and_the_same_bits_on_a_swarm(real, prompt_ids, swarm):
    origin = swarm.serve("--model", real.file, home=real.home)
    flags = "--system", "Be brief."
    local = swarm.chat("--local", real.pack, *flags, prompt=PROMPT)
    remote = swarm.chat("--tracker", origin.address, "--experts", "remote", *flags, prompt=PROMPT)
    assert local["prompt_ids"] == prompt_ids
    assert (remote["logits_sha256"], remote["expert_bytes_fetched"]) == (local["logits_sha256"], 0)


@pytest.fixture(scope="module")
def zeros(tmp_path_factory):
    """Granite with no weights, which llama-quantize turns into any type quickly."""
    wide, path = llama_cpp.gguf("F16"), tmp_path_factory.mktemp("zeros") / "F16.gguf"
    files = FolderShards(wide)
    path.write_bytes(files.read(wide.name, 0, read_header(files, wide.name).entries[0].offset))
    os.truncate(path, wide.stat().st_size)
    return path


@pytest.mark.parametrize("quant", SLOW_QUANTS)
def test_the_size_of_a_type_that_is_slow_to_make(zeros, quant, tmp_path):
    file = llama_cpp.quantise(zeros, tmp_path / f"{quant}.gguf", quant)
    others = open_source(FolderShards(file)).companions().values()
    size = needs_of(outline_of(str(file), None, tmp_path)).pack_bytes + sum(map(len, others))
    print(f"\n{quant}: the pack is {size / file.stat().st_size:.3f} times the file")
    assert size <= 1.15 * file.stat().st_size
