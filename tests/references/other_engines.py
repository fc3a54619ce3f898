"""Run checkpoints through transformers, or mlx-lm for Kimi K3. make_logits.py calls this.

Each folder's reference.npz gains `logits` for its `input_ids`, and transformers saves its own
copy of the checkpoint under resaved/.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np


def by_transformers(folder, architecture, ids):
    import torch
    import transformers

    # Moonshot ships code of its own, and transformers has other names for the same models.
    architecture = architecture.replace("KimiK25", "Kimi_K25")
    renamed = {"model_type": "deepseek_v3"} if folder.name == "kimi_k2" else {}
    model, report = getattr(transformers, architecture).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **renamed,
    )
    missing = [
        name
        for name in report["missing_keys"]
        if not re.search("visual|vision|audio|mm_projector", name)
    ]
    assert not missing, missing
    assert not report["unexpected_keys"], report
    if model.config.model_type in ("glm4_moe_lite", "glm_moe_dsa"):  # See docs/checkpoints.md.
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = model.config.rms_norm_eps
    with torch.no_grad():
        logits = model(torch.tensor(ids)[None]).logits[0].numpy()
    model.bfloat16().save_pretrained(folder / "resaved")
    return logits


def by_mlx(folder, ids):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(ids)[None])[0])


for folder in map(Path, sys.argv[1:]):
    ids = np.load(folder / "reference.npz")["input_ids"]
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "kimi_k3":
        logits = by_mlx(folder, ids)
    else:
        logits = by_transformers(folder, config["architectures"][0], ids)
    np.savez(folder / "reference.npz", input_ids=ids, logits=logits)
