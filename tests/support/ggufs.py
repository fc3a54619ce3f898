"""Small checkpoints, what llama.cpp's converter makes of them, and ways to rewrite a GGUF file."""

import itertools
import json
import lzma
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import xxhash
from gguf import GGMLQuantizationType as Kind

from lumabri.engine.fixture import conversation_files, write_fixture
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.packing.gguf import tokenizer
from lumabri.engine.packing.gguf.metadata import Metadata
from lumabri.engine.packing.packer import open_source, plan_for
from lumabri.engine.packing.shards import FolderShards
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.weights import stacked_shape
from lumabri.kernels import Format
from lumabri.kernels.tiles import blocks_of, matrix_bytes, panel_bytes, untile
from lumabri.store.folder import Folder
from tests.support import llama_cpp
from tests.support.families import IDS, REFERENCES, Raw, packed, read_tensors, write_checkpoint
from tests.support.models import local_generator, open_pack

CONVERTED = REFERENCES / "gguf"
NOT_IN_LLAMA_CPP = {"inkling_mm_model"}
FAMILIES = [family for family in CONFIGS if family not in NOT_IN_LLAMA_CPP]
WITH_HEADS = ["glm4_moe+head", "qwen3_5_moe+head"]  # These stand wherever a family does.

# Small enough to commit. Each replaces a key of a tiny config, wherever that has it.
_SMALL = dict(
    hidden_size=32, intermediate_size=24, moe_intermediate_size=8, head_dim=16, v_head_dim=12,
    shared_expert_intermediate_size=12, num_experts=4, num_local_experts=4, n_routed_experts=4,
    num_experts_per_tok=2, num_experts_per_token=2, top_k_experts=2, q_lora_rank=10,
    kv_lora_rank=32, qk_nope_head_dim=6, qk_rope_head_dim=8, index_head_dim=12,
    linear_value_head_dim=8, o_lora_rank=10, routed_expert_hidden_size=16, global_head_dim=24,
    linear_key_head_dim=6, rotary_dim=8, n_group=2, topk_group=1, num_heads=4,
)  # fmt: skip
_MXFP4 = dict(moe_intermediate_size=32, expert_dtype="fp4")
# What the converter needs, and what it has no key for.
_CHANGES = {
    "olmoe": dict(clip_qkv=None),
    "mixtral": dict(sliding_window=None),
    "qwen3_moe": dict(mlp_only_layers=[]),
    "gpt_oss": dict(swiglu_limit=7.0),
    "deepseek_v4": _MXFP4 | dict(hc_mult=2),
    "glm5_next": dict(hc_mult=2, mla_use_nope=True),
    "mimo_v2_flash": dict(
        swa_head_dim=24, head_dim=24, swa_v_head_dim=12, swa_num_attention_heads=4,
        topk_method="noaux_tc",
    ),
    "gemma4": dict(num_kv_shared_layers=0),
}  # fmt: skip
# The fixture's tokenizer goes under a real one's name, where that tells the family.
_TOKENIZERS = {"glm4_moe_lite": "glm4", "kimi_k2": "kimi-k2", "kimi_k25": "kimi-k2"}


def write_small(folder, family):
    """A checkpoint that the converter can take. Its values are coarse, so that they compress."""
    family, _, head = family.partition("+")
    config, changes = _small(CONFIGS[family]), _CHANGES.get(family, {})
    if head:
        changes = changes | dict(num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    if "text_config" in config:
        changes = {"text_config": config["text_config"] | changes}
    config |= changes
    kind = ("common", 1) if head else None
    tensors = read_tensors(write_fixture(folder.with_suffix(".fine"), family, 0, kind, **config))
    for name, raw in list(tensors.items()):
        if family == "deepseek_v4" and ".experts." in name:  # Its converter takes only MXFP4.
            pairs = np.asarray(raw)[:, ::2].astype(np.uint8)
            tensors[name] = Raw.of("I8", pairs)
            tensors[name.replace("weight", "scale")] = Raw.of("F8_E8M0", pairs[:, ::16] % 3 + 121)
        elif raw.kind == "BF16" and raw.ndim > 1:
            tensors[name] = Raw.of("BF16", np.asarray(raw) & 0xFF80)
    write_checkpoint(folder, config, tensors)
    for name, text in conversation_files().items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def _small(config):
    return {
        key: _small(value) if isinstance(value, dict) else value and _SMALL.get(key, value)
        for key, value in config.items()
    }


def convert(folder, families, *flags, write=write_small):
    """Run llama.cpp's converter. Gives each family's checkpoint and GGUF file."""
    made = {f: (write(folder / f, f), folder / f"{f}.gguf") for f in families}
    jobs = [[*map(str, made[f]), _TOKENIZERS.get(f, "gpt-2"), *flags] for f in families]
    script = Path(__file__).with_name("gguf_converter.py")
    subprocess.run([llama_cpp.PYTHON, "-P", script, llama_cpp.SOURCE, json.dumps(jobs)], check=True)
    return made


def committed(folder, family):
    """What `make references` kept of the converter's work."""
    path = folder / f"{family}.gguf"
    path.write_bytes(lzma.decompress((CONVERTED / f"{path.name}.xz").read_bytes()))
    return path


def assert_same_model(file, checkpoint):
    """Only a logarithm of `-exp(A_log)`, or a sum in another order, may cost the last bits."""
    ours, theirs = (open_pack(packed(source, "f32")) for source in (file, checkpoint))
    got, expected = (local_generator(pack).logits(IDS) for pack in (ours, theirs))
    is_exact = not re.search("linear_|divisors", json.dumps(ours.config))
    assert np.abs(got - expected).max() <= (0 if is_exact else 2e-4)
    assert ours.max_context == theirs.max_context


def assert_keeps_values(file, pack, one_in=1):
    """Each row in the pack is one of the file's, as `gguf` dequantises it. Gives their formats.

    Rows that are no whole number of blocks cannot have been quantised, and F32 rounds nothing.
    `one_in` leaves out the other experts.
    """
    published, formats = set(), set()
    for tensor in gguf.GGUFReader(file).tensors:
        data = tensor.data[::one_in] if "_exps." in tensor.name else tensor.data
        rows = data.reshape(-1, data.shape[-1])
        for start in range(0, len(rows), 128):
            published.update(_digests(gguf.dequantize(rows[start:][:128], tensor.tensor_type)))
    for format, data, rows, cols in _matrices(file, pack, one_in):
        formats.add(format)
        panels = data.reshape(-1, panel_bytes(format, cols))
        for start in range(0, rows, 128) if cols % 32 == 0 and format != Format.F32 else ():
            values = untile(format, panels, cols, np.arange(start, min(start + 128, rows)))
            assert published.issuperset(_digests(values)), format
    return formats


def _digests(rows):
    return [xxhash.xxh3_64_intdigest(row) for row in rows + np.float32(0)]  # -0 becomes 0


def _matrices(file, pack, one_in):
    plan = plan_for(open_source(FolderShards(file)), pack.quant)
    for name, dense in plan.dense_files.items():
        data = np.fromfile(pack.store.path / name, np.uint8, offset=len(dense.header))
        for band in (band for stack in dense.matrices.values() for band in stack.bands):
            yield band.format, data[: band.size_bytes], *stacked_shape(band.parts)
            data = data[band.size_bytes :]
    numbers = range(0, pack.experts.count, one_in)
    for layer, number in itertools.product(pack.experts.layers, numbers):
        shape = pack.experts.shape_of(layer)
        data = np.frombuffer(pack.store.read(pack.experts.extent(layer, number)), np.uint8)
        (gate, up, down), inward = shape.formats, (shape.inner, shape.width)
        cut, end = np.cumsum([matrix_bytes(format, *inward) for format in (gate, up)])
        strips = data[:end].reshape(blocks_of(shape.inner), -1)  # of the gate and up in turn
        yield gate, strips[:, : cut // len(strips)].copy(), *inward
        yield up, strips[:, cut // len(strips) :].copy(), *inward
        yield down, data[end:][: matrix_bytes(down, *inward[::-1])], *inward[::-1]


def chat_format(folder, keys):
    """What a pack would make of a file's metadata."""
    metadata = Metadata("test.gguf", keys | {"general.architecture": "llama"})
    (folder := folder / "files").mkdir()
    for name, data in tokenizer.conversation_files(metadata).items():
        (folder / name).write_bytes(data)
    return ChatFormat(Folder(folder, folder.parent / "home"), "llama", {})


@dataclass
class Contents:
    """A GGUF file as the `gguf` package reads and writes it."""

    keys: dict  # each has its value and its types
    tensors: dict  # each has its type, and its array as the package takes it

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        fields = (field for key, field in reader.fields.items() if not key.startswith("GGUF."))
        return cls(
            {field.name: (field.contents(), *field.types) for field in fields},
            {tensor.name: (tensor.tensor_type, np.array(tensor.data)) for tensor in reader.tensors},
        )

    def set(self, key, value):
        kinds = gguf.GGUFValueType.get_type(value), *map(gguf.GGUFValueType.get_type, _first(value))
        self.keys[key] = (value, *kinds)
        return self

    def values(self, name):
        kind, data = self.tensors[name]
        return data if kind == Kind.I32 else gguf.dequantize(data, kind)

    def quantised(self, kind_of):
        """Each matrix that can be, in the type that `kind_of` gives for its name."""
        tensors = dict(self.tensors)
        for name in filter(re.compile(r"(?<!norm)\.weight$").search, self.tensors):
            if self.values(name).shape[-1] % 32 == 0:
                tensors[name] = kind_of(name), gguf.quantize(self.values(name), kind_of(name))
        return Contents(self.keys, tensors)

    def dequantised(self):
        plain = {name: self.values(name) for name in self.tensors}
        kinds = {name: Kind.I32 if it.dtype == np.int32 else Kind.F32 for name, it in plain.items()}
        return Contents(self.keys, {name: (kinds[name], plain[name]) for name in plain})

    def write(self, path, **splitting):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"][0], **splitting)
        for key, (value, kind, *item_kind) in self.keys.items():
            if key != "general.architecture" and value != []:
                writer.add_key_value(key, value, kind, *item_kind)
        for name, (kind, data) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def _first(value):
    return value[:1] if isinstance(value, list) else []
