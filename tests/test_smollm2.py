"""A real model with no experts: right against transformers, and the same bits on a span."""

from pathlib import Path

import numpy as np
import pytest

from lumabri import kernels
from lumabri.engine.packing import ensure_pack
from tests.support.models import LASTING_HOME, SMOLLM2, local_generator, open_pack

pytestmark = pytest.mark.granite

REFERENCE = np.load(Path(__file__).parent / "references/smollm2.npz")


def test_f32_matches_transformers():
    pack = open_pack(ensure_pack(SMOLLM2, "f32", LASTING_HOME))
    logprobs = kernels.log_softmax(local_generator(pack).logits(REFERENCE["input_ids"]))
    ours = np.take_along_axis(logprobs, REFERENCE["top_ids"], axis=1)
    assert np.abs(ours - REFERENCE["top_logprobs"]).max() < 2e-4


def test_it_answers_alike_here_and_on_a_span(swarm):
    pack, prompt = ensure_pack(SMOLLM2, "q8", LASTING_HOME), "What is the capital of France?"
    local = swarm.chat("--local", pack, prompt=prompt)
    assert "Paris" in local["text"]
    origin = swarm.serve("--model", pack)
    remote = swarm.chat("--tracker", origin.address, "--spans", "always", prompt=prompt)
    assert (remote["logits_sha256"], remote["text"]) == (local["logits_sha256"], local["text"])
    assert remote["bytes_fetched"] < 40e6  # the embedding and the tokenizer, and no layer
