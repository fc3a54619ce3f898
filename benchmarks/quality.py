"""What quantising costs each engine on real Granite, against one reference.

The reference is llama.cpp's own F16 run over Python's language reference. Both engines are scored
on the same tokens, in the second half of each chunk of 512.
"""

import re
import tempfile
from pathlib import Path

from lumabri.engine.packing import ensure_pack
from tests.support import llama_cpp
from tests.support.divergence import make_base, our_kl, perplexity
from tests.support.models import GRANITE, LASTING_HOME

CHUNKS = 4


def main() -> None:
    llama_cpp.ensure_built()
    with tempfile.TemporaryDirectory() as scratch:
        tokens, reference = make_base(llama_cpp.gguf("F16"), base := Path(scratch, "base"), CHUNKS)
        print("| Weights | Mean KL | Size, MB |\n|---|---|---|")
        for quant in ("q8", "q4", "q4s"):
            pack = ensure_pack(GRANITE, quant, LASTING_HOME)
            size_mb = sum(file.stat().st_size for file in pack.iterdir()) / 1e6
            print(f"| Lumabri `{quant}` | {our_kl(pack, tokens, reference):.4f} | {size_mb:.0f} |")
        for quant in ("Q8_0", "Q4_K_M"):
            report = perplexity(llama_cpp.gguf(quant), base, "--kl-divergence")
            kl = float(re.search(r"Mean +KLD: +([\d.]+)", report)[1])
            size_mb = llama_cpp.gguf(quant).stat().st_size / 1e6
            print(f"| llama.cpp {quant} | {kl:.4f} | {size_mb:.0f} |")


if __name__ == "__main__":
    main()
