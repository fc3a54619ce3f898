"""How far our predictions are from llama.cpp's, over Python's language reference.

Both engines are scored on the same tokens, in the second half of each chunk of 512.
"""

import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from lumabri import kernels
from tests.support import llama_cpp
from tests.support.models import local_generator, open_pack

CHUNK = 512


def perplexity(quant: str, base: Path, *arguments: object) -> str:
    command = [llama_cpp.tool("llama-perplexity"), "-m", llama_cpp.gguf(quant), "-c", CHUNK]
    command += ["-t", kernels.describe().threads, "--kl-divergence-base", base, *arguments]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def make_base(quant: str, path: Path, chunks: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens [chunks, 512] and log-probabilities [chunks, 255, vocab] that llama.cpp saves."""
    text = path.with_suffix(".txt")
    text.write_text(" ".join((topics["objects"] + topics["execmodel"]).split()))
    perplexity(quant, path, "-f", text, "--chunks", chunks)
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
