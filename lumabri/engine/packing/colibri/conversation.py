"""What a conversation needs, and Colibri's converters leave out."""

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources

# For each family, its format in templates/, and the token that ends a turn if no file will say.
_FORMATS = {
    "glm_moe_dsa": ("glm", None),
    "olmoe": ("olmoe", None),
    "qwen3_5_moe": ("qwen", "<|im_end|>"),
    "qwen3_5_moe_text": ("qwen", "<|im_end|>"),
}
_SETTINGS = "tokenizer_config.json"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", _SETTINGS)


def missing_files(model_type: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The family's template, if `files`, which are those of `TEMPLATE_FILES`, have none."""
    if model_type not in _FORMATS or _has_template(files):
        return {}
    name, end_token = _FORMATS[model_type]
    template = resources.files(__package__) / "templates" / f"{name}.jinja"
    missing = {"chat_template.jinja": template.read_bytes()}
    if end_token and _SETTINGS not in files:
        missing[_SETTINGS] = json.dumps({"eos_token": end_token}).encode()
    return missing


def _has_template(files: Mapping[str, bytes]) -> bool:
    with suppress(ValueError, AttributeError, RecursionError):  # Opening the model will say so.
        if json.loads(files.get(_SETTINGS, b"{}")).get("chat_template"):
            return True
    return "chat_template.jinja" in files or "chat_template.json" in files
