"""Stand-ins for Colibri's engines, played by colibri_engine.py, and a model for them to read."""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer

from tests.support.mount import WEIGHTS

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>"


def write_engines(folder):
    source = Path(__file__).with_name("colibri_engine.py").read_text()
    folder.mkdir()
    for name in ("olmoe", "colibri", "glm53", "deepseek_v4", "kimi_k3", "inkling", "qwen36"):
        (folder / name).write_text(f"#!{sys.executable} -S\n{source}")
        (folder / name).chmod(0o755)
    return folder


def write_model(folder, model_type, checkpoint):
    folder.mkdir()
    tokenizer = Tokenizer.from_str((checkpoint / "tokenizer.json").read_text())
    tokenizer.add_special_tokens(["<|user|>", "<|assistant|>", "<think>", "</think>"])
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "weights.bin").write_bytes(WEIGHTS)
    return folder
