"""The context of a model that is opened without one."""

import pytest

import lumabri
from lumabri.engine import context
from lumabri.engine.fixture import write_fixture

TOKEN_BYTES = 32 << 10


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return write_fixture(
        tmp_path_factory.mktemp("model") / "long", max_position_embeddings=131072,
        num_attention_heads=8, num_key_value_heads=8, head_dim=256,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("spare_gb", "expected"),
    # Of conversations' half, a reply has one half and the cache the other.
    [(20, 131072), (4, pytest.approx(1e9 / TOKEN_BYTES, rel=0.02)), (0.1, 8192)],
)
def test_the_default_is_the_models_own_as_far_as_memory_allows(
    long, monkeypatch, spare_gb, expected
):
    monkeypatch.setattr(context, "spare_ram_bytes", lambda settings: int(spare_gb * 1e9))
    with lumabri.load(long, settings=lumabri.Settings(long.parent / "home", threads=1)) as model:
        assert model.context == expected
