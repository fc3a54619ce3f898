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
TEXT = " ".join((topics["objects"] + topics["execmodel"]).split())


def perplexity(file: Path, base: Path, *arguments: object) -> str:
    command = [llama_cpp.tool("llama-perplexity"), "-m", file, "-c", CHUNK]
    command += ["-t", kernels.describe().threads, "--no-warmup", "-fit", "off"]
    command += ["--kl-divergence-base", base, *arguments]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def make_base(file: Path, path: Path, chunks: int, *flags: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens [chunks, 512] and log-probabilities [chunks, 255, vocab] that llama.cpp saves."""
    text = path.with_suffix(".txt")
    text.write_text(TEXT)
    perplexity(file, path, "-f", text, "--chunks", chunks, *flags)
    data = path.read_bytes()
    length, vocab, chunks = np.frombuffer(data, "<i4", 3, offset=8)
    tokens = np.frombuffer(data, "<i4", chunks * length, offset=20).reshape(chunks, -1)
    row = [("step", "<f4"), ("least", "<f4"), ("levels", "<u2", vocab + vocab % 2)]
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes).reshape(chunks, -1)
    return tokens, rows["levels"][..., :vocab] * rows["step"][..., None] + rows["least"][..., None]


def our_logprobs(pack: Path, tokens: np.ndarray) -> np.ndarray:
    generator = local_generator(open_pack(pack))
    return np.stack([kernels.log_softmax(generator.logits(ids)[CHUNK // 2 : -1]) for ids in tokens])


def mean_kl(reference: np.ndarray, logprobs: np.ndarray) -> float:
    """As llama-perplexity does, this leaves out tokens whose log-probability is under -16."""
    terms = np.exp(reference) * (reference - logprobs) * (reference > -16)
    return float(terms.sum(axis=-1, dtype=float).mean())


def our_kl(pack: Path, tokens: np.ndarray, reference: np.ndarray) -> float:
    return mean_kl(reference, our_logprobs(pack, tokens))


def unrounded(file: Path, scratch: Path, chunks: int) -> np.ndarray:
    """The log-probabilities of a quantised file's values, which llama.cpp runs widened to F16.

    On the file itself, each engine rounds its activations to 8 bits, in a way of its own.
    """
    quantize = llama_cpp.tool("llama-quantize")
    command = [quantize, "--allow-requantize", file, wide := scratch / "wide.gguf", "F16"]
    try:
        subprocess.run(command, capture_output=True, check=True)
        return make_base(wide, scratch / "base", chunks)[1]
    finally:
        wide.unlink(missing_ok=True)
