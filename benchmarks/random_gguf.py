"""A Q4_K_M GGUF of any Qwen3-MoE shape, from random blocks, for `llama-bench` to time.

It has no vocabulary, which `llama-bench` does not need. Its weights are spread like those of
`lumabri fixture --shape`: around zero, and so that a product keeps the size of its input.
"""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, LlamaFileType
from numpy.typing import NDArray

F32, Q4_K, Q6_K = GGMLQuantizationType.F32, GGMLQuantizationType.Q4_K, GGMLQuantizationType.Q6_K

Shape = tuple[int, ...]


def write_random_gguf(config: Mapping[str, Any], path: Path) -> Path:
    """`config` is as transformers has it. A file that is there already is kept."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    writer, random = GGUFWriter(unfinished, "qwen3moe"), np.random.default_rng(0)
    _describe(config, writer)
    for name, kind, shape in tensors(config):
        block_weights, block_bytes = GGML_QUANT_SIZES[kind]
        size_bytes = math.prod(shape) // block_weights * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, kind, shape in tensors(config):
        writer.write_tensor_data(random_tensor(kind, shape, random))
    writer.close()
    return unfinished.replace(path)


def _describe(config: Mapping[str, Any], writer: GGUFWriter) -> None:
    writer.add_file_type(LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def tensors(config: Mapping[str, Any]) -> Iterator[tuple[str, GGMLQuantizationType, Shape]]:
    """The types are those that `llama-quantize` picks for Q4_K_M, but for eight experts."""
    width, inner, dim = config["hidden_size"], config["moe_intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    layers, experts = config["num_hidden_layers"], config["num_experts"]
    yield "token_embd.weight", Q4_K, (config["vocab_size"], width)
    yield "output_norm.weight", F32, (width,)
    yield "output.weight", Q6_K, (config["vocab_size"], width)
    middle = range(layers // 8, 7 * layers // 8)
    for layer in range(layers):
        # The first and last eighths of the layers get more bits, and every third one between.
        wider = Q6_K if layer not in middle or layer in middle[2::3] else Q4_K
        for name, kind, shape in (
            ("attn_norm", F32, (width,)),
            ("attn_q", Q4_K, (queries, width)),
            ("attn_k", Q4_K, (keys, width)),
            ("attn_v", wider, (keys, width)),
            ("attn_q_norm", F32, (dim,)),
            ("attn_k_norm", F32, (dim,)),
            ("attn_output", Q4_K, (width, queries)),
            ("ffn_norm", F32, (width,)),
            ("ffn_gate_inp", F32, (experts, width)),
            ("ffn_gate_exps", Q4_K, (experts, inner, width)),
            ("ffn_up_exps", Q4_K, (experts, inner, width)),
            ("ffn_down_exps", wider, (experts, width, inner)),
        ):
            yield f"blk.{layer}.{name}.weight", kind, shape


def random_tensor(
    kind: GGMLQuantizationType, shape: Shape, random: np.random.Generator
) -> NDArray[Any]:
    rms = 1 / math.sqrt(shape[-1])
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    if kind == F32:
        return random.standard_normal(shape, np.float32) * np.float32(rms)
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    count = math.prod(shape) // block_weights
    words = random.bit_generator.random_raw(-(-count * block_bytes // 8))
    blocks = words.view(np.uint8)[: count * block_bytes].reshape(count, block_bytes)
    if kind == Q4_K:  # A scale and a min that centre the codes, and then factors that are all 1.
        step = rms / np.arange(16).std()
        blocks[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
        blocks[:, 4:16] = [1] * 8 + [0x11] * 4
    else:  # The codes do not average zero, so the factors are 1 and -1 in turn.
        blocks[:, -18:-2] = [1, 255] * 8
        blocks[:, -2:] = np.array([rms / np.arange(64).std()], np.float16).view(np.uint8)
    return blocks
