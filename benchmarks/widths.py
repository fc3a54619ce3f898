"""What it costs to hold one kind of matrix in 4 bits, while all the others have 8.

    python -m benchmarks.widths [MODEL]

The figure is the mean KL from the model in `q8`, over 960 positions of prose. It is the evidence
for engine/packing/widths.py. MODEL is the hub id of one whose head is its embedding.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

import lumabri
from lumabri import kernels
from lumabri.engine.packing import open_shards
from lumabri.engine.packing.contents import Quantizer
from lumabri.engine.packing.packer import open_source
from lumabri.engine.packing.plan import Plan
from lumabri.engine.packing.writer import PackWriter, working_on
from lumabri.kernels import Format
from lumabri.settings import Settings
from lumabri.telemetry import no_progress
from tests.support.divergence import CHUNK, TEXT, mean_kl
from tests.support.models import GRANITE

CHUNKS, SCORED = 4, slice(16, 256)  # the positions of each chunk
KINDS = {
    "Queries": ("q_proj",),
    "Keys": ("k_proj",),
    "Values": ("v_proj",),
    "Attention's output": ("o_proj",),
    "Embedding and head": ("embed_tokens",),
    "Experts": ("input_linear", "output_linear", "gate_proj", "up_proj", "down_proj"),
}


def logprobs(source, narrowed):
    """With the tensors of those names in k4."""

    def own_format(tensor):
        return Format.K4 if tensor.name.split(".")[-2] in narrowed else None

    with tempfile.TemporaryDirectory() as scratch:
        with working_on(pack := Path(scratch, "pack")):
            plan = Plan(source.config, "q8", source, kept=own_format)
            writer = PackWriter(plan, pack, source.shards.version, no_progress)
            for file, data in source.companions().items():
                writer.add(file, [data])
            for file in writer.missing:
                writer.write(file, Quantizer(source))
            writer.finish()
        with lumabri.load(pack, settings=Settings(Path(scratch, "home"))) as model:
            chunks = np.reshape(model.encode(TEXT)[: CHUNKS * CHUNK], (CHUNKS, CHUNK))
            logits = [model.logits(ids[: SCORED.stop].tolist())[SCORED] for ids in chunks]
    return np.stack([*map(kernels.log_softmax, logits)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=GRANITE)
    source = open_source(open_shards(snapshot_download(parser.parse_args().model)))
    reference = logprobs(source, ())
    print("| In `k4` | Mean KL |\n|---|--:|")
    for kind, names in KINDS.items():
        print(f"| {kind} | {mean_kl(reference, logprobs(source, names)):.3f} |", flush=True)


if __name__ == "__main__":
    main()
