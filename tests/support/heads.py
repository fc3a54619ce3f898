"""Tiny checkpoints with draft heads."""

import functools

import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.engine.generate.drafts import head
from tests.support.drafts import make_guessing_free
from tests.support.families import IDS, packed

_DSPARK = dict(
    dspark_target_layer_ids=[1, 2, 3],
    dspark_block_size=5,
    dspark_noise_token_id=280,
    dspark_markov_rank=24,
)
_COMMON = (
    "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next",
    "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next",
)  # fmt: skip

# Each has a family, the kind and the layers of its head, and changes to its config.
HEADS = {family: (family, ("common", 1), {}) for family in _COMMON} | {
    "inkling": (
        "inkling_mm_model",
        ("inkling", 3),
        {"mtp_config": {"num_nextn_predict_layers": 3, "local_layer_ids": [0, 2]}},
    ),
    "deepseek_v4": ("deepseek_v4", ("deepseek_v4", 1), {}),
    "dspark": ("deepseek_v4", ("dspark", 3), _DSPARK),
}
DESIGNS = ["qwen3_5_moe", "inkling", "deepseek_v4", "dspark"]

# A reference has the logits of three guesses after each of these many ids. The guesses before each
# are taken to have been the next ids.
GUESSES = 3
LENGTHS = [2, 9, 30, 101, len(IDS) - GUESSES]


def write_head_fixture(folder, name):
    family, kind, changes = HEADS[name]
    return write_fixture(folder, family, head=kind, **changes)


class HeadZoo:
    """Makes each checkpoint and pack when it is first asked for."""

    def __init__(self, folder):
        self.checkpoint = functools.cache(lambda name: write_head_fixture(folder / name, name))
        self.pack_dir = functools.cache(
            lambda name, quant="q8": packed(self.checkpoint(name), quant)
        )


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    return HeadZoo(tmp_path_factory.mktemp("heads"))


@pytest.fixture
def head_always_guesses(monkeypatch):
    """A random head is never right, and otherwise the clock would decide. Lookup makes none."""
    make_guessing_free(monkeypatch)
    monkeypatch.setattr(head.DraftHead, "step_s", 0)
    monkeypatch.setattr(head.Odds, "chance", lambda *_, **__: 0.7)
    monkeypatch.setattr("lumabri.engine.generate.drafts.lookup.LookupDrafter.least_chance", 2)
