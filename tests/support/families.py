"""A tiny checkpoint of every family, and ways to rewrite and run one."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors

from lumabri.engine.fixture import write_fixture
from lumabri.engine.fixture.tiny import CONFIGS, VOCAB_SIZE
from lumabri.engine.pack.tensor_file import DTYPES, make_header
from lumabri.engine.packing import ensure_pack
from lumabri.engine.seams import Feed
from tests.support.models import local_generator, open_pack

FAMILIES = list(CONFIGS)
REFERENCES = Path(__file__).parents[1] / "references"
RESAVED = json.loads((REFERENCES / "resaved.json").read_text())
IDS = [(7 * i * i + 31 * i + i // 5) % VOCAB_SIZE for i in range(140)]
KEPT_LOGITS = slice(11, None, 12)  # any error in a position's hidden row shows in each of them

# These keep no kind of state that another family does not. So they skip the slow cases, unless
# EVERY_CASE is set, as it is by `make test-engines`.
_REUSING = {
    "llama", "qwen3", "glm4_moe_lite", "kimi_k2", "kimi_k25", "deepseek_v32", "qwen3_next",
    "qwen3_5_moe_text", "qwen3_vl_moe", "minimax_m2", "mimo_v2_flash", "gemma4",
}  # fmt: skip
DESIGNS = [name for name in FAMILIES if name not in _REUSING or os.environ.get("EVERY_CASE")]

every_family = pytest.mark.parametrize("family", FAMILIES)
every_design = pytest.mark.parametrize("family", DESIGNS)


class Zoo:
    """Makes each checkpoint and pack when it is first asked for."""

    def __init__(self, folder):
        self.checkpoint = functools.cache(lambda family: write_fixture(folder / family, family))
        self.pack_dir = functools.cache(
            lambda family, quant: packed(self.checkpoint(family), quant)
        )

    def pack(self, family, quant="q8"):
        return open_pack(self.pack_dir(family, quant))


def packed(checkpoint, quant):
    return ensure_pack(str(checkpoint), quant, checkpoint.parent / "home")


def logits_of(checkpoint, quant="f32"):
    return local_generator(open_pack(packed(checkpoint, quant))).logits(IDS)


def feed(layers, ends, state, ids):
    """The logits of the next positions of a conversation."""
    return ends.logits(layers.run(ends.embed(np.int32(ids)), [Feed(state, len(ids))]))


class Raw(np.ndarray):
    """A tensor's bits, with the name of its type in a safetensors file."""

    @classmethod
    def of(cls, kind, array):
        raw = np.ascontiguousarray(array).view(DTYPES[kind]).view(cls)
        raw.kind = kind
        return raw


def read_tensors(folder):
    return {
        name: Raw.of(
            it["dtype"], np.frombuffer(it["data"], DTYPES[it["dtype"]]).reshape(it["shape"])
        )
        for shard in folder.glob("*.safetensors")
        for name, it in safetensors.deserialize(shard.read_bytes())
    }


def write_checkpoint(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    header = make_header({name: (raw.kind, raw.shape) for name, raw in tensors.items()})
    (folder / "model.safetensors").write_bytes(header + b"".join(map(bytes, tensors.values())))
    return folder
