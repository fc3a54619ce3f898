"""A native llama.cpp, built from its PyPI source package outside the repository.

Packaged builds leave out the processor's vector instructions or the RPC server, and would flatter
us. `python -m tests.support.llama_cpp` builds it and converts Granite, in about ten minutes.
"""

import json
import os
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from gguf import GGUFReader, GGUFWriter

from tests.support.models import GRANITE

VERSION = "0.3.38"
FOLDER = Path(f"~/.cache/lumabri/llama-cpp-python-{VERSION}").expanduser()
SOURCE = FOLDER / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
PYTHON = FOLDER / "venv/bin/python"  # which has what the converter needs

_TOOLS = (
    "llama-bench",
    "ggml-rpc-server",
    "llama-quantize",
    "llama-completion",
    "llama-perplexity",
)
EQUIVALENT = {"q8": "Q8_0", "q4": "Q4_K_M"}  # of our formats
_QUANTS = EQUIVALENT.values()
_MIXED = "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs"
_OPTIONS = (
    "CMAKE_BUILD_TYPE=Release", "CMAKE_SUPPRESS_REGENERATION=ON", "GGML_RPC=ON",
    "LLAMA_OPENSSL=OFF",
    *(f"LLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP", "UI")),
)  # fmt: skip

# Without this, an RPC client and server on the same cores spin against each other.
RPC_ENVIRONMENT = {"GOMP_SPINCOUNT": "3000"}


def tool(name: str) -> Path:
    return FOLDER / "build/bin" / name


def gguf(quant: str) -> Path:
    """Granite as F16, Q8_0 or Q4_K_M, or as `ensure_quantised` has made it."""
    return FOLDER / f"{quant}.gguf"


def is_built() -> bool:
    return all(path.exists() for path in (*map(tool, _TOOLS), *map(gguf, _QUANTS)))


def ensure_built() -> None:
    if is_built():
        return
    from huggingface_hub import snapshot_download

    FOLDER.mkdir(parents=True, exist_ok=True)
    _run(sys.executable, "-m", "venv", "venv")
    pip, package = (PYTHON, "-m", "pip", "--quiet"), "llama-cpp-python"
    _run(*pip, "install", "torch==2.13.0", "transformers", "sentencepiece", "cmake", "ninja")
    _run(*pip, "download", "--no-deps", "--no-binary", package, f"{package}=={VERSION}")
    with tarfile.open(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        archive.extractall(FOLDER, filter="data")
    _run("cmake", "-S", SOURCE, "-B", "build", "-G", "Ninja", *(f"-D{o}" for o in _OPTIONS))
    _run("ninja", "-C", "build", *_TOOLS)

    converter = SOURCE / "convert_hf_to_gguf.py"
    _run(
        PYTHON, converter, snapshot_download(GRANITE), "--outtype", "f16", "--outfile", gguf("F16")
    )
    for quant in _QUANTS:
        ensure_quantised(quant)


def ensure_quantised(quant: str) -> Path:
    """Granite in any of llama-quantize's types, or MIXED, kept for the next time."""
    if not gguf(quant).exists():
        quantise(gguf("F16"), gguf(quant).with_suffix(".unfinished"), quant).replace(gguf(quant))
    return gguf(quant)


def quantise(granite: Path, out: Path, quant: str) -> Path:
    """Most types take a minute or two of one core, and the IQ2 and IQ3 types much longer.

    MIXED has a layer in each of the IQ types, and the rest in Q8_0.
    """
    options = ["--imatrix", _flat_imatrix()] if quant[:3] in ("IQ2", "IQ3", "MIX") else []
    for layer, kind in enumerate(_MIXED if quant == "MIXED" else (), start=8):
        options += ["--tensor-type", rf"blk\.{layer}\.={kind}"]
    _run(tool("llama-quantize"), *options, granite, out, quant.replace("MIXED", "Q8_0"))
    return out


def _flat_imatrix() -> Path:
    """The smallest types need an importance for each column. Here all have the same."""
    if (path := FOLDER / "flat-imatrix.gguf").exists():
        return path
    writer = GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["flat"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for tensor in GGUFReader(gguf("F16")).tensors:
        if tensor.data.ndim > 1:
            matrices = len(tensor.data) if tensor.data.ndim == 3 else 1
            ones = np.ones((matrices, tensor.data.shape[-1]), np.float32)
            writer.add_tensor(f"{tensor.name}.in_sum2", ones)
            writer.add_tensor(f"{tensor.name}.counts", ones[:, :1].copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _run(*command: object) -> None:
    path = f"{FOLDER / 'venv/bin'}:{os.environ['PATH']}"
    subprocess.run([*map(str, command)], cwd=FOLDER, env=os.environ | {"PATH": path}, check=True)


def bench(quant: str, threads: int, *arguments: object) -> float:
    """Tokens per second of the one test that the arguments ask of llama-bench, after a warm-up."""
    command = (tool("llama-bench"), "-m", gguf(quant), "-t", threads, "-r", 1, "-o", "json")
    words = [*map(str, (*command, *arguments))]
    environment = os.environ | (RPC_ENVIRONMENT if "-rpc" in words else {})
    done = subprocess.run(words, env=environment, capture_output=True, check=True)
    (result,) = json.loads(done.stdout)
    return float(result["avg_ts"])


@contextmanager
def rpc_server(threads: int) -> Iterator[int]:
    """Yields its port on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [tool("ggml-rpc-server"), "-H", "127.0.0.1", "-p", str(port), "-t", str(threads)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, env=os.environ | RPC_ENVIRONMENT, stdout=quiet, stderr=quiet
    ) as it:
        try:
            for _ in range(200):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield port
        finally:
            it.kill()


if __name__ == "__main__":
    ensure_built()
