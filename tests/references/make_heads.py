"""Remake heads/: what other engines' draft heads give for the tiny checkpoints.

    python -m tests.references.make_heads PYTHON [HEAD...]

PYTHON has torch, transformers, accelerate and mlx-vlm. It need not have Lumabri.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support.families import IDS, KEPT_LOGITS, REFERENCES
from tests.support.heads import GUESSES, HEADS, LENGTHS, write_head_fixture


def main(python, *names):
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write_head_fixture(Path(scratch) / name, name) for name in names or HEADS]
        for folder in folders:
            np.savez(folder / "asked.npz", ids=IDS, lengths=LENGTHS, guesses=GUESSES)
        subprocess.run([python, "-P", REFERENCES / "other_heads.py", *folders], check=True)

        (REFERENCES / "heads").mkdir(exist_ok=True)
        for folder in folders:
            logits = np.load(folder / "logits.npy")[..., KEPT_LOGITS]
            np.save(REFERENCES / "heads" / f"{folder.name}.npy", logits)


if __name__ == "__main__":
    main(*sys.argv[1:])
