"""Colibri's containers of the tiny checkpoints, each beside a plain checkpoint of its values.

tests/references/colibri.json has digests of what Colibri's own converters made of the same input.
"""

import hashlib
import json
import re
import shutil

import ml_dtypes
import numpy as np

from lumabri.engine.pack.tensor_file import make_header
from tests.support.families import Raw, read_tensors, write_checkpoint

CONTAINERS = ["olmoe", "glm_moe_dsa", "inkling_mm_model", "kimi_k3", "qwen3_5_moe"]

_INKLING_NAMES = {
    r"llm\.embed\.": "embed_tokens.", r"model\.llm\.unembed": "lm_head", r"llm\.": "",
    r"\.attn\.": ".self_attn.", "wq_du": "q_proj", "wk_dv": "k_proj", "wv_dv": "v_proj",
    "wr_du": "r_proj", "wo_ud": "o_proj", "sconv": "sconv.conv1d", "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm", r"gate\.bias": "gate.e_score_correction_bias",
    "w2_md|(shared_)?w2_weight": "down_proj",
}  # fmt: skip


def floats(raw):
    return np.asarray(raw.view(ml_dtypes.bfloat16) if raw.kind == "BF16" else raw, np.float32)


def digest_of(folder):
    """Of the tensors' names, types, shapes and bytes, whichever files they are in."""
    tensors = sorted(read_tensors(folder).items())
    listed = [(n, t.kind, t.shape, hashlib.sha256(bytes(t)).hexdigest()) for n, t in tensors]
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()


def quantise(matrix, bits, group=None, by_reciprocal=False):
    """Codes, scales, and the values that those stand for once a pack has the scales as f16."""
    rows, cols = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, -cols % (group or cols)))).reshape(rows, -1, group or cols)
    scales = np.abs(padded).max(axis=2, keepdims=True) / np.float32((1 << bits - 1) - 1)
    codes = np.rint(padded * (1 / scales) if by_reciprocal else padded / scales).astype(np.int8)
    values = (codes * scales.astype(np.float16).astype(np.float32)).reshape(rows, -1)[:, :cols]
    return codes.reshape(rows, -1)[:, :cols], scales[..., 0], values


def packed_codes(codes, bits, signed=False):
    """Each row's bytes."""
    if bits == 8:
        return codes.view(np.uint8)
    if bits == 3:
        fields = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 64))).reshape(-1, 64) + 4
        low, top = packed_codes((fields & 3) - 2, 2), np.packbits(fields >> 2, 1, "little")
        return np.hstack([low, top]).reshape(len(codes), -1)
    fields = (codes & 15 if signed else codes + (1 << bits - 1)).view(np.uint8)
    fields = np.pad(fields, ((0, 0), (0, -codes.shape[1] % (8 // bits))))
    return sum(fields[:, at :: 8 // bits] << at * bits for at in range(8 // bits))


def write_container(checkpoint, folder, **options):
    """Returns the container, and a checkpoint that has the same values in f32."""
    config = json.loads((checkpoint / "config.json").read_text())
    family, plain, stored = config["model_type"], read_tensors(checkpoint), {}
    file, kept = _CONVERTERS[family](plain, stored, **options)

    folder.mkdir()
    header = make_header({name: (raw.kind, raw.shape) for name, raw in stored.items()})
    (folder / file).write_bytes(header + b"".join(map(bytes, stored.values())))
    for name in ("config.json", "tokenizer.json", *kept):
        shutil.copy(checkpoint / name, folder)
    if family == "qwen3_5_moe":
        (folder / "config.json").rename(folder / "config.hf.json")
        (folder / "config.json").write_text(json.dumps(config["text_config"]))
        (folder / "qwen36_meta.json").write_text(json.dumps({"expert_gs": options.get("group", 0)}))
    if family == "kimi_k3":
        index = {"weight_map": dict.fromkeys(stored, file)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder, write_checkpoint(folder.with_name(f"{folder.name}-plain"), config, plain)


def _store(stored, name, codes, scales, flat=True):
    stored[name] = Raw.of("U8", codes.reshape(-1) if flat else codes)
    stored[f"{name}.qs"] = Raw.of("F32", scales.reshape(-1) if flat else scales.squeeze())


def _merge(stored, expert, matrices, bits, group=None):
    """Returns the matrices' values."""
    codes, scales, values = zip(*map(quantise, matrices, bits, [group] * 3), strict=True)
    parts = [packed_codes(*it, signed=True).reshape(-1) for it in zip(codes, bits, strict=True)]
    stored[f"{expert}.merged_weight"] = Raw.of("I8" if min(bits) == 8 else "U8", np.hstack(parts))
    stored[f"{expert}.qs"] = Raw.of("F32", np.hstack([part.reshape(-1) for part in scales]))
    return values


def _olmoe(plain, stored):
    stored |= {name: raw for name, raw in plain.items() if ".experts." not in name}
    for expert in {name.rsplit(".", 2)[0] for name in plain if ".experts." in name}:
        names = [f"{expert}.{part}_proj.weight" for part in ("gate", "up", "down")]
        values = _merge(stored, expert, [floats(plain[name]) for name in names], (8, 8, 8))
        plain |= {name: Raw.of("F32", it) for name, it in zip(names, values, strict=True)}
    return "model-00000.safetensors", ["tokenizer_config.json", "generation_config.json"]


def _qwen(plain, stored, bits=(4, 4, 4), group=0):
    for name, raw in list(plain.items()):
        short = name.replace("language_model.", "")
        if name.endswith("experts.gate_up_proj"):
            down = name.replace("gate_up", "down")
            both, downs = floats(raw).copy(), floats(plain[down]).copy()
            for number, matrices in enumerate(zip(*np.split(both, 2, 1), downs, strict=True)):
                expert = short.replace("gate_up_proj", str(number))
                values = _merge(stored, expert, matrices, bits, group)
                both[number], downs[number] = np.vstack(values[:2]), values[2]
            plain |= {name: Raw.of("F32", both), down: Raw.of("F32", downs)}
        elif ".experts." not in name:
            stored[short] = plain[name] = Raw.of("F16", floats(raw).astype(np.float16))
    return "model-00000.safetensors", []


def _glm(plain, stored, bits=4, group=64, indexer=False):
    for name, raw in list(plain.items()):
        if ".indexer." in name and not indexer:
            continue
        if raw.ndim != 2 or name.endswith("mlp.gate.weight"):
            stored[name] = Raw.of("F32", floats(raw))
            continue
        own = (8, None) if re.search("embed_tokens|lm_head|indexer", name) else (bits, group)
        codes, scales, values = quantise(floats(raw), *own)
        _store(stored, name, packed_codes(codes, own[0]), scales)
        plain[name] = Raw.of("F32", values)
    return "out-00000.safetensors", ["generation_config.json"]  # GLM's template is never copied.


def _inkling(plain, stored, bits=4):
    for name, raw in list(plain.items()):
        new = name
        for pattern, spelling in _INKLING_NAMES.items():
            new = re.sub(pattern, spelling, new)
        if ".experts." in name:
            codes, scales, values = quantise(floats(raw).reshape(-1, raw.shape[2]), bits)
            plain[name], order = Raw.of("F32", values.reshape(raw.shape)), np.arange(len(codes))
            if "w13" in name:
                order = order.reshape(len(raw), -1, 2).transpose(0, 2, 1).reshape(-1)
            new = new.replace("w13_weight", "gate_up_proj")
            _store(stored, new, packed_codes(codes[order], bits), scales[order])
        elif "w13" in name:
            for first, part in enumerate(("gate_proj", "up_proj")):
                half = Raw.of("BF16", raw[..., first::2, :])
                stored[re.sub("shared_w13_weight|w13_dn", part, new)] = half
        else:
            is_exact = re.search(r"norm\.|proj\.proj|conv1d|scale|bias|\.gate\.weight", new)
            stored[new] = Raw.of("F32", floats(raw)) if is_exact else raw
    return "out-00001.safetensors", ["tokenizer_config.json"]


def _kimi(plain, stored, bits=8):
    large = r"(attn\.([qkvog]|q_[ab]|kv_b)_proj|_mqa|(gate|up|down)_proj|lm_head)\.weight"
    random = np.random.default_rng(0)
    for name, raw in sorted(plain.items()):
        if ".experts." in name:  # As published, in MXFP4.
            pairs = random.integers(256, size=(len(raw), raw.shape[1] // 2), dtype=np.uint8)
            scales = np.full((len(raw), raw.shape[1] // 32), 122, np.uint8)
            parts = {f"{name}_packed": Raw.of("U8", pairs), f"{name}_scale": Raw.of("U8", scales)}
            del plain[name]
            plain |= parts
            stored |= parts
        elif re.search(large, name):
            own = (4, 64) if bits == 4 and raw.shape[1] % 64 == 0 else (8, None)
            codes, scales, values = quantise(floats(raw), *own, by_reciprocal=True)
            _store(stored, name, packed_codes(codes, own[0]), scales, flat=False)
            plain[name] = Raw.of("F32", values)
        else:
            stored[name] = raw
    return "model-00001-of-000094.safetensors", ["tokenizer_config.json", "generation_config.json"]


_CONVERTERS = dict(zip(CONTAINERS, (_olmoe, _glm, _inkling, _kimi, _qwen), strict=True))
