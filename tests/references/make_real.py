"""Remake granite.npz and smollm2.npz: a real model's likeliest tokens, by transformers."""

from pathlib import Path

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
# Each file's model, and how many positions and how many of each one's tokens it keeps.
MODELS = {
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", 256, 64),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 128, 16),
}


@torch.no_grad()
def remake(name, text):
    hub_id, positions, kept = MODELS[name]
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(hub_id).encode(text)[:positions])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        hub_id, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    top = model(ids[None]).logits[0].log_softmax(-1).topk(kept)
    np.savez(
        HERE / f"{name}.npz",
        text=text,
        input_ids=ids.numpy(),
        top_ids=top.indices.int().numpy(),
        top_logprobs=top.values.numpy(),
    )


if __name__ == "__main__":
    for name in MODELS:
        remake(name, str(np.load(HERE / "granite.npz")["text"]))
