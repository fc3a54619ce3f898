"""Remakes gguf/: a small checkpoint of each family, through llama.cpp's converter.

python -m tests.references.make_gguf [FAMILY...]
"""

import lzma
import sys
import tempfile
from pathlib import Path

from tests.support import ggufs, llama_cpp

if __name__ == "__main__":
    llama_cpp.ensure_built()
    with tempfile.TemporaryDirectory() as scratch:
        names = sys.argv[1:] or [*ggufs.FAMILIES, *ggufs.WITH_HEADS]
        for _, file in ggufs.convert(Path(scratch), names).values():
            (ggufs.CONVERTED / f"{file.name}.xz").write_bytes(lzma.compress(file.read_bytes()))
