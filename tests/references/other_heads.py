"""Run checkpoints' draft heads through transformers, or mlx-vlm. make_heads.py calls this.

The trunk's rows always come from transformers. Each head loads its weights by their published
names, and reads the whole text again for every guess. Each folder gains a logits.npy.
"""

import json
import re
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers
from transformers.modeling_layers import MtpModel


def first_of(result):
    return result[0] if isinstance(result, tuple) else result


def run_trunk(folder, config, ids):
    """The model, its rows after the last norm, and what left each of its layers."""
    model = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    match_epsilons(model)
    decoder, outputs = model.get_decoder(), []
    for module in (*decoder.layers, decoder.norm):
        module.register_forward_hook(lambda _, __, result: outputs.append(first_of(result)))
    model(torch.tensor(ids)[None])
    return model, outputs[-1], outputs[:-1]


def match_epsilons(model):
    if model.config.model_type in ("glm4_moe_lite", "glm_moe_dsa"):  # See docs/checkpoints.md.
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = model.config.rms_norm_eps


def load_transformers_head(model):
    text = model.config.get_text_config()
    if not text.model_type.startswith("inkling"):
        text.num_mtp_layers, text.mtp_mlp_layer_types = 1, ["sparse"]
        is_indexed = hasattr(text, "index_topk")
        text.mtp_layer_types = ["indexed_attention" if is_indexed else "full_attention"]
    if text.model_type.startswith("qwen"):  # It copies the last layer, which must have attention.
        del model.get_decoder().layers[-1]
    # It knows only the real models' layer numbers.
    model._keys_to_ignore_on_load_unexpected = [
        rf"layers\.{text.num_hidden_layers}\.",
        r"^(model\.)?mtp\.",
    ]
    head = MtpModel.from_pretrained(model).eval()
    match_epsilons(head)
    for layer in head.layers:  # A layer with an indexer also returns its choice.
        layer.mtp_block.register_forward_hook(lambda _, __, result: first_of(result))
    return head


def by_transformers(model, rows):
    head, embed = load_transformers_head(model), model.get_input_embeddings()

    def run(depth, hidden, tokens):
        """Inkling's embedding passes the trunk's own norm too, as in vLLM and SGLang."""
        positions, embedded = torch.arange(len(tokens))[None], embed(torch.tensor(tokens)[None])
        return head.forward_layer(depth, hidden, positions, None, inputs_embeds=embedded)

    def guess(ids, length, count):
        hidden = rows[:, : length - 1]
        for n in range(count):
            if len(head.layers) > 1:
                hidden = output = run(n, hidden, ids[n + 1 : length + n])
            else:
                output = run(0, hidden, ids[1 : length + n])
                hidden = torch.cat([hidden, output[:, -1:]], dim=1)
            yield head._project_to_logits(output[:, -1])[0].numpy()

    return guess


def load_mlx_head(head, folder, pattern, rename=lambda tensors: tensors):
    tensors = {
        name: tensor.astype(mx.float32)
        for shard in folder.glob("*.safetensors")
        for name, tensor in mx.load(str(shard)).items()
        if re.match(pattern, name)
    }
    head.load_weights(list(head.sanitize(rename(tensors)).items()), strict=True)
    return head


def mlx_ends(model):
    embedding = mx.array(model.get_input_embeddings().weight.numpy())
    output = mx.array(model.get_output_embeddings().weight.numpy())
    return (lambda ids: embedding[ids]), (lambda rows: rows @ output.T)


def recycling_in_mlx(head, model, rows):
    embed, project = mlx_ends(model)

    def guess(ids, length, count):
        hidden = mx.array(rows[:, : length - 1].numpy())
        for n in range(count):
            tokens, head._next_position = mx.array(ids[1 : length + n])[None], 0
            last, output = head._forward_hidden(embed(tokens), hidden, tokens, head.make_cache())
            hidden = mx.concatenate([hidden, output[:, -1:]], axis=1)
            yield np.array(project(last[0, -1]))

    return guess


def glm5_next_by_mlx(folder, config, model, rows):
    from mlx_vlm.speculative.drafters.glm5_next_mtp import config as own
    from mlx_vlm.speculative.drafters.glm5_next_mtp import split

    text = config["text_config"]
    head = split.Glm5NextMTPDraftModel(own.Glm5NextMTPConfig(text_config=text))
    load_mlx_head(
        head, folder, "", lambda tensors: split.Glm5NextMTPSplitter().rename(tensors, text)
    )
    return recycling_in_mlx(head, model, rows)


def v4_text_config(config):
    return config | {"compress_ratios": config["compress_ratios"][: config["num_hidden_layers"]]}


def deepseek_v4_by_mlx(folder, config, model, streams):
    from mlx_vlm.speculative.drafters.deepseek_v4_mtp import deepseek_v4_mtp as own

    head = own.DeepseekV4MTPDraftModel(own.DeepseekV4MTPConfig(text_config=v4_text_config(config)))
    return recycling_in_mlx(load_mlx_head(head, folder, r"mtp\."), model, streams)


def dspark_by_mlx(folder, config, model, streams):
    from mlx_vlm.speculative.drafters.deepseek_v4_dspark import deepseek_v4_dspark as own

    settings = own.DeepseekV4DsparkConfig(
        text_config=v4_text_config(config),
        n_mtp_layers=3,
        target_layer_ids=config["dspark_target_layer_ids"],
        mask_token_id=config["dspark_noise_token_id"],
        markov_rank=config["dspark_markov_rank"],
    )
    head = load_mlx_head(own.DeepseekV4DsparkDraftModel(settings), folder, r"mtp\.")
    head._input_embed, head._lm_head_fn = mlx_ends(model)
    means = [streams[layer].mean(dim=2) for layer in config["dspark_target_layer_ids"]]
    rows = mx.array(torch.cat(means, dim=-1).numpy())

    def guess(ids, length, count):
        """Its cache keeps to the window only when it is given a single row."""
        logits, cache, block = [], head.make_cache(), config["dspark_block_size"] + 1

        def follow_the_text(row):
            logits.append(np.array(row[0]))
            return mx.array([ids[min(length + len(logits) - 1, len(ids) - 1)]])

        if length > 2:
            head._hidden(mx.array([[0]]), rows[:, : length - 2], cache)
        head.draft_block(
            ids[length - 1], rows[:, length - 2 : length - 1], cache, block, follow_the_text
        )
        return logits[:count]

    return guess


def guesser(folder, ids):
    config = json.loads((folder / "config.json").read_text())
    model, rows, layers = run_trunk(folder, config, ids)
    if "dspark_block_size" in config:
        return dspark_by_mlx(folder, config, model, layers)
    if config["model_type"] == "deepseek_v4":
        return deepseek_v4_by_mlx(folder, config, model, layers[-1])
    if config["model_type"] == "glm5_next":
        return glm5_next_by_mlx(folder, config, model, rows)
    return by_transformers(model, rows)


for folder in map(Path, sys.argv[1:]):
    asked = np.load(folder / "asked.npz")
    ids, lengths, count = (asked[key].tolist() for key in ("ids", "lengths", "guesses"))
    with torch.no_grad():
        guess = guesser(folder, ids)
        np.save(folder / "logits.npy", [[*guess(ids, length, count)] for length in lengths])
