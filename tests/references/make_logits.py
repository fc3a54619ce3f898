"""Remake the other engines' results for the tiny checkpoints: logits/ and resaved.json.

    python -m tests.references.make_logits PYTHON [FAMILY...]

PYTHON has torch, transformers and accelerate, and mlx-lm for Kimi K3. It need not have Lumabri.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from lumabri.engine.fixture import write_fixture
from tests.support.families import FAMILIES, IDS, KEPT_LOGITS, REFERENCES, RESAVED, read_tensors


def renamings(folder, copy):
    """For one tensor of each kind that the copy names differently: its name in the copy."""
    saved = {tensor.tobytes(): name for name, tensor in read_tensors(copy).items()}
    kinds = {}
    for name, tensor in sorted(read_tensors(folder).items()):
        if (other := saved.get(tensor.tobytes(), name)) != name:
            kinds.setdefault(re.sub(r"\.\d+\.", ".", name), (name, other))
    return dict(kinds.values())


def main(python, *families):
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write_fixture(Path(scratch) / family, family) for family in families or FAMILIES]
        for folder in folders:
            np.savez(folder / "reference.npz", input_ids=IDS)
        subprocess.run([python, "-P", REFERENCES / "other_engines.py", *folders], check=True)

        resaved = dict(RESAVED)
        (REFERENCES / "logits").mkdir(exist_ok=True)
        for folder in folders:
            logits = np.load(folder / "reference.npz")["logits"]
            np.save(REFERENCES / "logits" / f"{folder.name}.npy", logits[:, KEPT_LOGITS])
            if (copy := folder / "resaved").exists():
                resaved[folder.name] = {
                    "config": json.loads((copy / "config.json").read_text()),
                    "names": renamings(folder, copy),
                }
    lines = (f"{json.dumps(family)}: {json.dumps(it)}" for family, it in resaved.items())
    (REFERENCES / "resaved.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
