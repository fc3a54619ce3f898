"""Decode speed of each family at its real widths, as a share of this machine's memory bandwidth.

    python -m benchmarks.families [MODEL...]

The weights are random. A few layers stand for the model, with fewer experts and a small
vocabulary, so the time is nearly all in layers. A token reads its dense weights and its experts
once. The caches that it reads too are not counted as bytes, so they lower the share.

Reading 4,096 tokens at these widths would take minutes. So the long context is filled by a pass
in which noise stands in for the products. The tokens that are timed run in full.
"""

import argparse
import math
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from lumabri import kernels
from lumabri.engine.fixture import real
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.fixture.tiny import VOCAB_SIZE
from lumabri.engine.pack import Pack
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed
from lumabri.kernels import ExpertTable, Latents, Matrix, MatrixGroup
from lumabri.store.folder import Folder

SHORT, LONG = 32, 4096
STEPS, ROUNDS, CHUNK_ROWS = 8, 5, 64  # some caches do their work once in 8 steps

# Each kind of layer with experts. Where a whole period of a model's pattern would be too large,
# the layers that cost most at long context have more than their share.
# fmt: off
SLICES = {
    "OLMoE-1B-7B": dict(num_hidden_layers=4, num_experts=16),
    "GLM-5.2": dict(num_hidden_layers=3, first_k_dense_replace=0, n_routed_experts=9,
                    indexer_types=["full", "shared", "shared"]),
    "GLM-5.3-Flash": dict(num_hidden_layers=4, first_k_dense_replace=0, n_routed_experts=9),
    "Inkling": dict(num_hidden_layers=3, dense_mlp_idx=0, n_routed_experts=7,
                    local_layer_ids=[0, 1]),
    "Kimi-K3": dict(num_hidden_layers=3, first_k_dense_replace=0, n_routed_experts=17,
                    layer_types=["linear_attention"] * 2 + ["full_attention"],
                    attn_res_block_size=1),
    "DeepSeek-V4-Flash": dict(num_hidden_layers=4, num_hash_layers=0, n_routed_experts=8,
                              compress_ratios=[4, 128] * 2),
    "Qwen3.6-35B-A3B": dict(num_hidden_layers=8, num_experts=16),
}
# fmt: on


class Conversation:
    def __init__(self, pack):
        self.ends, self.layers = pack.ends(), LocalLayers(pack, LocalExperts(pack))
        self.state, self.random = self.layers.open(), np.random.default_rng(0)
        self.width = pack.experts.shape.width

    def feed(self, rows):
        carry = self.ends.embed(self.random.integers(VOCAB_SIZE, size=rows, dtype=np.int32))
        return self.ends.logits(self.layers.run(carry, [Feed(self.state, rows)]))

    def timing(self):
        """A token's seconds and the memory's bytes a second, in the round of the median share.

        The host's speed drifts, so each round is held against the better of the two readings of the
        bandwidth on either side of it.
        """
        threads = kernels.describe().threads
        rounds, before = [], machine.memory_bytes_s(threads)
        for _ in range(ROUNDS):
            started = time.perf_counter()
            logits = [self.feed(1) for _ in range(STEPS)]
            token_s, after = (
                (time.perf_counter() - started) / STEPS,
                machine.memory_bytes_s(threads),
            )
            assert np.isfinite(logits).all()
            rounds.append((token_s, max(before, after)))
            before = after
        return sorted(rounds, key=math.prod)[ROUNDS // 2]

    def skip_to(self, length):
        pool = self.random.standard_normal(1 << 23, np.float32)

        def noise(*shape):
            return pool[self.random.integers(1 << 20) :][: np.prod(shape)].reshape(shape).copy()

        stand_ins = [
            (Matrix, "__call__", lambda matrix, x: noise(len(x), matrix.rows)),
            (MatrixGroup, "__call__", lambda group, x: noise(*x.shape[:2], group.rows)),
            (Latents, "attend", lambda _, q, first, dim, *__, **___: noise(*q.shape[:2], dim)),
            (Latents, "choose", lambda _, q, w, first, count: np.zeros((len(q), count), np.int32)),
            (
                ExpertTable,
                "run",
                lambda table, rows, *_: np.zeros((len(rows), self.width), np.int64),
            ),
        ]
        with ExitStack() as stack:
            for stand_in in stand_ins:
                stack.enter_context(mock.patch.object(*stand_in))
            while self.state.length < length:
                self.feed(min(CHUNK_ROWS, length - self.state.length))


def measure(model, quant, scratch):
    """The bytes of weights that a token reads, and its timing at each context."""
    config = real.CONFIGS[model] | SLICES[model] | dict(vocab_size=VOCAB_SIZE)
    folder = write_random_pack(config, quant, scratch / "pack", mxfp4=model in real.MXFP4_EXPERTS)
    with closing(Folder(folder, scratch / "home")) as store:
        pack = Pack(store)
        experts, conversation = pack.experts, Conversation(pack)
        size_bytes = sum(pack.dense_extent(layer).size for layer in range(pack.layer_count))
        size_bytes += len(experts.layers) * experts.top_k * experts.shape.size_bytes
        conversation.feed(SHORT)
        short = conversation.timing()
        conversation.skip_to(LONG)
        return size_bytes, short, conversation.timing()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(SLICES))
    parser.add_argument("--quant", default="q8")
    options = parser.parse_args()

    build = kernels.describe()
    title = f"{options.quant}, {build.threads} threads, {build.isa}"
    columns = "Model", "Layers", "MB a token", "Short, ms", "Share", f"At {LONG:,}, ms", "Share"
    table = Table(*columns, title=f"Decode, and its share of so many GB/s: {title}", box=None)
    for model in options.models or SLICES:
        with tempfile.TemporaryDirectory() as scratch:
            size_bytes, *timings = measure(model, options.quant, Path(scratch))
        cells = []
        for token_s, ceiling in timings:
            cells += (
                f"{token_s * 1e3:.1f}",
                f"{size_bytes / token_s / ceiling:.0%} of {ceiling / 1e9:.0f}",
            )
        layers = SLICES[model]["num_hidden_layers"]
        table.add_row(model, str(layers), f"{size_bytes / 1e6:,.0f}", *cells)
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
