"""Undoing what llama.cpp's converter does to tensors.

A row of a quantised matrix is a run of whole blocks, so rows can be picked and reordered as bytes.
Nothing here is rounded a second time.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri import kernels
from lumabri.engine.packing.gguf.names import Spelling
from lumabri.engine.weights import Tensor
from lumabri.kernels import Floats

_Order = NDArray[np.intp]


class Place(NamedTuple):
    """Where the file has the part of a published tensor that a family asks for."""

    tensor: Tensor  # with the file's name, and the shape that it must have there
    order: Callable[[], _Order] | None = None  # the stored row of each, to apply before picking
    undo: Callable[[Floats], Floats] | None = None


def place(
    wanted: Tensor, spelling: Spelling, height: int, architecture: str, c: Mapping[str, Any]
) -> Place:
    """`height` is that of the spelling's first tensor in the file, and `c` is the config."""
    role, stored, expert = spelling
    if role.startswith("ffn.experts."):
        return Place(_in_stack(wanted, role, stored, expert, c))
    if len(stored) == 2:
        split = _in_latent_halves if role == "attn.kv_b_proj" else _in_delta_halves
        return Place(split(wanted, stored, c))

    found = Place(replace(wanted, name=stored[0]))
    if role in ("attn.q_proj", "attn.k_proj") and architecture in ("llama", "granitemoe"):
        found = found._replace(order=lambda: _unpaired(wanted.shape[0], c["head_dim"]))
    if role in ("attn.q_proj", "attn.k_proj", "attn.v_proj") and ".attn_qkv." in stored[0]:
        return _in_qkv(found, role, height, c)
    if role == "attn.A_log":
        return _in_decays(found, wanted, architecture, c)
    if role.endswith("_res_proj"):  # The file has its product with `_res_norm`, as we use them.
        return found._replace(undo=np.ones_like)
    if architecture == "qwen35moe" and (size := _value_head_rows(role, c)):
        return found._replace(order=lambda: _untiled(wanted.shape[0], size, c))
    is_norm = stored[0].endswith("norm.weight") and role != "attn.norm"
    if is_norm and architecture in ("qwen35moe", "qwen3next"):
        return found._replace(undo=lambda weight: weight - np.float32(1))
    return found


def _in_stack(
    wanted: Tensor, role: str, stored: tuple[str, ...], expert: int | None, c: Mapping[str, Any]
) -> Tensor:
    """The file stacks a layer's experts, each with a row for each output."""
    rows, height = wanted.rows, len(replace(wanted, picked=None).rows)
    is_up, start = role == "ffn.experts.up_proj", rows.start
    if role == "ffn.experts.gate_up_proj":
        height //= 2
        half, start = (start % 2, start // 2) if rows.step == 2 else divmod(start, height)
        is_up = half == 1
    name = stored[-1] if is_up else stored[0]
    if ".ffn_gate_up_exps." in name:
        start, height = start + is_up * height, 2 * height
    count = c.get("n_routed_experts") or c.get("num_local_experts") or c["num_experts"]
    shape = (count, height) if name.endswith(".bias") else (count, height, wanted.cols)
    item = wanted.item if expert is None else expert
    return Tensor(name, shape, item, picked=range(start, start + len(rows)))


def _in_latent_halves(wanted: Tensor, stored: tuple[str, ...], c: Mapping[str, Any]) -> Tensor:
    """Each head's keys come transposed, which is how absorbed attention wants them."""
    heads, rank = c["num_attention_heads"], c["kv_lora_rank"]
    own, value = c["qk_nope_head_dim"], c["v_head_dim"]
    if wanted.transposed:
        head = wanted.columns.start // (own + value)
        return Tensor(stored[0], (heads, rank, own), head, picked=wanted.rows)
    head, start = divmod(wanted.rows.start - own, own + value)
    return Tensor(stored[1], (heads, value, rank), head)[start : start + len(wanted.rows)]


def _in_delta_halves(wanted: Tensor, stored: tuple[str, ...], c: Mapping[str, Any]) -> Tensor:
    """Qwen3-Next publishes q, k, v and z head by head. The file has each whole, and z apart."""
    heads, key = c["linear_num_key_heads"], c["linear_key_head_dim"]
    value = c["linear_num_value_heads"] // heads * c["linear_value_head_dim"]
    head, start = divmod(wanted.rows.start, 2 * key + 2 * value)
    name, height, before = stored[0], heads * (2 * key + value), 0
    for size in (key, key, value):
        if start < size:
            break
        start, before = start - size, before + heads * size
    else:
        name, height, before = stored[1], heads * value, 0
    return Tensor(name, (height, wanted.cols))[before + head * size + start :][: len(wanted.rows)]


def _in_qkv(found: Place, role: str, height: int, c: Mapping[str, Any]) -> Place:
    """The converter's `--fuse-qkv` stacks the three, in `height` rows."""
    own, *rest = found.tensor.shape
    values = own * c["v_head_dim"] // c["head_dim"] if {"v_head_dim", "head_dim"} <= {*c} else own
    start = {"attn.q_proj": 0, "attn.k_proj": height - own - values}.get(role, height - own)
    start = max(start, 0)
    stack = replace(found.tensor, shape=(max(height, start + own), *rest), picked=found.tensor.rows)
    return Place(stack, lambda: start + (found.order() if found.order else np.arange(own)))


def _in_decays(found: Place, wanted: Tensor, architecture: str, c: Mapping[str, Any]) -> Place:
    """The file has `-exp(A_log)`, without the padding that Kimi K3 publishes."""
    heads = c.get("linear_num_value_heads") or c["linear_attn_config"]["num_heads"]

    def undo(rates: Floats) -> Floats:
        logs = kernels.log(-rates.astype(np.float64)).astype(np.float32)
        return np.pad(logs, (0, int(np.prod(wanted.shape)) - heads)).reshape(wanted.shape)

    order = (lambda: _untiled(heads, 1, c)) if architecture == "qwen35moe" else None
    return Place(Tensor(found.tensor.name, (heads,)), order, undo)


def _unpaired(rows: int, head_dim: int) -> _Order:
    """The file has side by side the rows that turn together. Publishers have them in halves."""
    return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()


def _value_head_rows(role: str, c: Mapping[str, Any]) -> int:
    """How many rows each of Qwen3.5's value heads has, at the end of a tensor."""
    if role in ("attn.in_proj_qkv", "attn.in_proj_z", "attn.conv1d"):
        return int(c["linear_value_head_dim"])
    return int(role in ("attn.in_proj_a", "attn.in_proj_b", "attn.dt_bias"))


def _untiled(rows: int, head_rows: int, c: Mapping[str, Any]) -> _Order:
    """The file takes a value head from each key head in turn. Publishers keep those together."""
    first = rows - c["linear_num_value_heads"] * head_rows
    values = np.arange(first, rows).reshape(-1, c["linear_num_key_heads"], head_rows)
    return np.concatenate([np.arange(first), values.swapaxes(0, 1).ravel()])
