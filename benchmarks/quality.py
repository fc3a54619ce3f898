"""What quantising costs each engine on real Granite, against one reference.

The reference is llama.cpp's own F16 run over Python's language reference. Both engines are scored
on the same tokens, in the second half of each chunk of 512.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from lumabri import kernels
from lumabri.engine.packing import ensure_pack
from tests.support import llama_cpp
from tests.support.models import GRANITE, LASTING_HOME, local_generator, open_pack

CHUNK, CHUNKS = 512, 4


def perplexity(quant: str, base: Path, *arguments: object) -> str:
    command = [llama_cpp.tool("llama-perplexity"), "-m", llama_cpp.gguf(quant), "-c", CHUNK]
    command += ["-t", kernels.describe().threads, "--kl-divergence-base", base, *arguments]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def read_base(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The tokens [chunks, 512] and log-probabilities [chunks, 255, vocab] that it saved."""
    data = path.read_bytes()
    length, vocab, chunks = np.frombuffer(data, "<i4", 3, offset=8)
    tokens = np.frombuffer(data, "<i4", chunks * length, offset=20).reshape(chunks, -1)
    row = [("step", "<f4"), ("least", "<f4"), ("levels", "<u2", vocab + vocab % 2)]
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes).reshape(chunks, -1)
    return tokens, rows["levels"][..., :vocab] * rows["step"][..., None] + rows["least"][..., None]


def our_kl(pack: Path, tokens: np.ndarray, reference: np.ndarray) -> float:
    """As llama-perplexity does, this leaves out tokens whose log-probability is under -16."""
    generator, means = local_generator(open_pack(pack)), []
    for ids, expected in zip(tokens, reference, strict=True):
        ours = kernels.log_softmax(generator.logits(ids)[CHUNK // 2 : -1])
        terms = np.exp(expected) * (expected - ours) * (expected > -16)
        means.append(terms.sum(axis=1, dtype=float).mean())
    return float(np.mean(means))


def main() -> None:
    llama_cpp.ensure_built()
    with tempfile.TemporaryDirectory() as scratch:
        text, base = Path(scratch, "text"), Path(scratch, "base")
        text.write_text(" ".join((topics["objects"] + topics["execmodel"]).split()))
        perplexity("F16", base, "-f", text, "--chunks", CHUNKS)
        tokens, reference = read_base(base)
        print("| Weights | Mean KL | Size, MB |\n|---|---|---|")
        for quant, peer_quant in llama_cpp.EQUIVALENT.items():
            pack = ensure_pack(GRANITE, quant, LASTING_HOME)
            size_mb = sum(file.stat().st_size for file in pack.iterdir()) / 1e6
            print(f"| Lumabri `{quant}` | {our_kl(pack, tokens, reference):.4f} | {size_mb:.0f} |")
            report = perplexity(peer_quant, base, "--kl-divergence")
            kl = float(re.search(r"Mean +KLD: +([\d.]+)", report)[1])
            size_mb = llama_cpp.gguf(peer_quant).stat().st_size / 1e6
            print(f"| llama.cpp {peer_quant} | {kl:.4f} | {size_mb:.0f} |")


if __name__ == "__main__":
    main()
