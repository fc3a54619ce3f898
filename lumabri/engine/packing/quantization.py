"""What a config says of how its checkpoint is quantised."""

from collections.abc import Mapping
from typing import Any

from lumabri.engine.config import LARGEST_SIZE, unsupported
from lumabri.kernels import Format
from lumabri.kernels.quantized import integer_format
from lumabri.kernels.tiles import BLOCK

_USUAL_BLOCK = [128, 128]


def fp8_block(config: Mapping[str, Any]) -> tuple[int, int]:
    """The rows and columns that share a scale, if any do. Refuses a format that is not read."""
    match options := _option(config, "quantization_config") or {"quant_method": "fp8"}:
        case {"transform_config": rotations} if rotations:
            raise unsupported("transform_config", rotations)
        case {"quant_method": "fp8" | "fbgemm_fp8"}:
            block = options.get("weight_block_size")
        case {"format": "float-quantized" | "naive-quantized", "config_groups": dict(groups)}:
            blocks = [_block_of_group(group) for group in groups.values()]
            block = next(filter(None, blocks), None)
        case {"quant_method": "mxfp4"} | {"format": "mxfp4-pack-quantized"}:
            block = None
        case _ if int4_group(config):
            block = None
        case _:
            raise unsupported("quantization_config", options)
    match block or _USUAL_BLOCK:
        case [int(rows), int(cols)] if 0 < min(rows, cols) <= max(rows, cols) <= LARGEST_SIZE:
            return rows, cols
    raise unsupported("weight_block_size", block)


def int4_group(config: Mapping[str, Any]) -> int | None:
    """The columns that share a scale, if the checkpoint has compressed-tensors' packed integers."""
    match _option(config, "quantization_config"):
        case {"format": "pack-quantized", "config_groups": dict(groups)}:
            if len(sizes := set(map(_columns_of_group, groups.values()))) != 1:
                raise unsupported("config_groups", groups)
            return sizes.pop()
    return None


def declared_expert_format(config: Mapping[str, Any]) -> Format | None:
    """The format that the routed experts would be kept in, for sizing a model with no tensors."""
    if int4_group(config):
        return integer_format(4)
    match _option(config, "quantization_config"):
        case {"quant_method": "mxfp4"} | {"format": "mxfp4-pack-quantized"}:
            return Format.MXFP4
    return Format.MXFP4 if _option(config, "expert_dtype") == "fp4" else None


def _block_of_group(group: object) -> object:
    """Of compressed-tensors, which describes each group of layers by itself."""
    match group:
        case {"weights": {"type": "float", "num_bits": 8, **weights}}:
            return weights.get("block_structure")
    raise unsupported("config_groups", group)


def _columns_of_group(group: object) -> int:
    match group:
        case {
            "weights": {"type": "int", "num_bits": 4, "symmetric": True, "group_size": int(size)}
        } if 0 < size <= LARGEST_SIZE and size % BLOCK == 0:
            return size
    raise unsupported("config_groups", group)


def _option(config: Mapping[str, Any], key: str) -> Any:
    return config.get(key) or (config.get("text_config") or {}).get(key)
