"""Small packs of every family in every format, and what they give.

As a script, it writes them to a folder with the Lumabri that runs it, and prints their results.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401, which teaches numpy bfloat16
import numpy as np
import safetensors.numpy

import lumabri
from lumabri.engine.fixture import write_fixture
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.fixture.tiny import CONFIGS, VOCAB_SIZE
from lumabri.engine.packing import ensure_pack

QUANTS = ("q8", "q4", "q4s", "f32")
MXFP4_FAMILIES = ("gpt_oss", "deepseek_v4", "kimi_k3")
IDS = [(5 * i * i + 17 * i + i // 3) % VOCAB_SIZE for i in range(140)]  # past every window and pool
SAMPLING = dict(seed=7, temperature=0.9, top_k=50, top_p=0.95, min_p=0.01, repetition_penalty=1.1)

# The packs are committed, so they are narrower than the fixtures. A row still has two blocks.
_AT_MOST = dict(
    hidden_size=40, intermediate_size=24, moe_intermediate_size=24, dense_intermediate_size=24,
    shared_expert_intermediate_size=24, routed_expert_hidden_size=32, q_lora_rank=24,
    num_experts=4, num_local_experts=4, n_routed_experts=4, num_experts_per_tok=2,
    num_experts_per_token=2, n_group=2, topk_group=1, index_n_heads=4,
)  # fmt: skip
_WHOLE_BLOCKS = dict(hidden_size=64, intermediate_size=32, moe_intermediate_size=32)  # for MXFP4


def results(pack):
    """The digests of a prompt's logits, and of those behind a sampled reply, with its tokens."""
    with lumabri.load(pack) as model:
        logits = model.logits(IDS)
        assert np.isfinite(logits).all()
        with model.complete(IDS[:20], max_new=8, **SAMPLING) as reply:
            reply.read()
            return {
                "root": model.root,
                "prompt": hashlib.sha256(logits.tobytes()).hexdigest(),
                "reply": reply.summary().logits_sha256,
                "tokens": " ".join(map(str, reply.token_ids)),
            }


def _narrowed(config, at_most):
    if "text_config" in config:
        return config | {"text_config": _narrowed(config["text_config"], at_most)}
    return config | {
        key: min(config[key], most) for key, most in at_most.items() if config.get(key)
    }


def _coarsen(checkpoint):
    """Keep one bit of each mantissa in the matrices, so that the packs compress well."""
    for shard in checkpoint.glob("*.safetensors"):
        tensors = safetensors.numpy.load_file(shard)
        for name, tensor in tensors.items():
            if tensor.ndim > 1 and tensor.dtype.name == "bfloat16":
                tensors[name] = (tensor.view(np.uint16) & 0xFFC0).view(tensor.dtype)
        safetensors.numpy.save_file(tensors, shard, {"format": "pt"})


def write_packs(folder, scratch):
    for family, config in CONFIGS.items():
        checkpoint = write_fixture(scratch / family, family, **_narrowed(config, _AT_MOST))
        _coarsen(checkpoint)
        for quant in QUANTS:
            ensure_pack(str(checkpoint), quant, scratch / "home", out=folder / f"{family}-{quant}")
    for family in MXFP4_FAMILIES:
        config = _narrowed(CONFIGS[family], _AT_MOST | _WHOLE_BLOCKS)
        write_random_pack(config, "q4", folder / f"{family}-mxfp4", mxfp4=True)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        write_packs(out, Path(scratch))
    print(json.dumps({pack.name: results(pack) for pack in sorted(out.iterdir())}, indent=1))
