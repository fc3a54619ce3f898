"""Telling a checkpoint from one of Colibri's containers, whose config does not say so."""

from lumabri.engine import families
from lumabri.engine.packing.checkpoint import Checkpoint
from lumabri.engine.packing.colibri.container import Container
from lumabri.engine.packing.quantization import fp8_block
from lumabri.engine.packing.shards import Shards, has_colibri_names, matches, read_json
from lumabri.engine.packing.tensor_files import TensorFiles, checkpoint_files

_UNFLATTENED_CONFIG = "config.hf.json"  # Qwen's converter keeps the publisher's under this name.


def open_safetensors(shards: Shards, hurry: bool) -> Checkpoint:
    is_container = has_colibri_names(shards.sizes)
    is_flattened = is_container and _UNFLATTENED_CONFIG in shards.sizes
    config = read_json(shards, _UNFLATTENED_CONFIG if is_flattened else "config.json")
    families.from_config(config)
    fp8_block(config)  # These two refuse a model before its files are looked at.
    if is_container:
        files = TensorFiles(shards, [f for f in shards.sizes if matches(f, ["*.safetensors"])], {})
    else:
        files = checkpoint_files(shards, config)
    is_container = is_container or any(name.endswith(".qs") for name in files.places)
    return (Container if is_container else Checkpoint)(shards, config, files, hurry)
