"""The real model: right against transformers, and the same bits however it is run."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from lumabri import kernels
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.packing import ensure_pack
from tests.support.models import GRANITE, LASTING_HOME, local_generator, open_pack
from tests.support.swarm import Swarm

pytestmark = [pytest.mark.granite, pytest.mark.timeout(1200)]

REFERENCE = np.load(Path(__file__).parent / "references/granite.npz")
PROMPT = f"{REFERENCE['text']}\n" * 2 + "Say what the two texts above have in common."


def mean_kl(logits):
    """Over the reference's 64 likeliest tokens, with all the others as one more."""
    ours = np.take_along_axis(kernels.log_softmax(logits), REFERENCE["top_ids"], axis=1)
    p, q = (np.exp(logs.astype(float)) for logs in (REFERENCE["top_logprobs"], ours))
    p, q = (np.c_[x, (1 - x.sum(axis=1)).clip(1e-9)] for x in (p, q))
    return (p * np.log(p / q)).sum(axis=1).mean()


@pytest.mark.parametrize(("quant", "most"), [("q8", 0.004), ("q4", 0.09), ("q4s", 0.07)])
def test_divergence_from_transformers(quant, most):
    generator = local_generator(open_pack(ensure_pack(GRANITE, quant, LASTING_HOME)))
    assert 0 < mean_kl(generator.logits(REFERENCE["input_ids"])) <= most


def test_token_by_token_equals_the_whole_prompt(granite_pack):
    generator = local_generator(open_pack(granite_pack), speculate=False)
    reply = generator.generate([318], Sampling(temperature=1), 640)
    ids = [318, *(token.id for token in reply)]
    assert len(ids) == 641
    assert reply.logits_sha256 == hashlib.sha256(generator.logits(ids[:-1])).hexdigest()


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("granite")) as swarm:
        yield swarm


@pytest.fixture(scope="module")
def chat(swarm, granite_pack):
    def chat(*flags, **variables):
        env = {f"LUMABRI_{k}": v for k, v in ({"THREADS": 2} | variables).items()}
        home = None if flags else LASTING_HOME
        return swarm.chat(*flags or ("--local", granite_pack), prompt=PROMPT, env=env, home=home)

    return chat


@pytest.fixture(scope="module")
def local(chat):
    reply = chat()
    assert len(reply["prompt_ids"]) > 600
    return reply


def test_one_thread_equals_two(chat, local):
    assert chat(THREADS=1)["logits_sha256"] == local["logits_sha256"]


@pytest.mark.parametrize("isa", kernels.runnable_isas()[1:])
def test_every_instruction_set_agrees(chat, local, isa, monkeypatch):
    monkeypatch.setattr("tests.support.swarm.TIMEOUT_S", 900)  # for scalar
    assert chat(ISA=isa)["logits_sha256"] == local["logits_sha256"]


def test_a_swarm_equals_one_machine(swarm, granite_pack, chat, local):
    origin = swarm.serve("--model", granite_pack, "--stride", "2:0")
    donor = swarm.serve("--join", origin.address, "--stride", "2:1")
    vouched = f"{origin.key.hex()},{donor.key.hex()}"  # Otherwise the donor is checked here.
    remote = chat("--tracker", origin.address, "--experts", "remote", TRUSTED_PEERS=vouched)
    assert (remote["logits_sha256"], remote["text"]) == (local["logits_sha256"], local["text"])
    assert remote["model_root"] == local["model_root"]
    assert remote["round_trips"] >= 24
    assert remote["expert_bytes_fetched"] == 0
