import numpy as np
import pytest

from lumabri.engine.packing import ensure_pack
from lumabri.engine.run import layers
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.fusion import fuse
from lumabri.engine.seams import Feed
from tests.support.models import open_pack


def two_conversations(pack, experts):
    runner = layers.LocalLayers(pack, experts)
    first, second, outputs = runner.open(), runner.open(), []
    for rows in ((70, 3), (1, 1), (2, 40)):
        carry = pack.ends().embed(np.arange(sum(rows), dtype=np.int32))
        outputs.append(runner.run(carry, [Feed(first, rows[0]), Feed(second, rows[1])])["hidden"])
    return np.concatenate(outputs).tobytes()


@pytest.mark.parametrize("family_pack_dir", ["qwen3_moe", "minimax_m2"], indirect=True)
def test_layers_that_normalise_queries_and_keys_are_fused(family_pack_dir):
    pack = open_pack(family_pack_dir)
    layer = pack.layer(pack.experts.layers[0])
    assert fuse(layer, LocalExperts(pack)) is not layer


def test_granite_is_fused(pack):
    layer = pack.layer(0)
    assert fuse(layer, LocalExperts(pack)) is not layer


def check_fusing_changes_no_bit(pack, monkeypatch):
    experts = LocalExperts(pack)
    cold, warm = two_conversations(pack, experts), two_conversations(pack, experts)
    monkeypatch.setattr(layers, "fuse", lambda layer, experts: layer)
    assert two_conversations(pack, experts) == cold == warm


def test_fusing_changes_no_bit(family_pack_dir, monkeypatch):
    check_fusing_changes_no_bit(open_pack(family_pack_dir), monkeypatch)


@pytest.mark.parametrize("quant", ["q4", "q4s"])
def test_nor_in_other_formats(checkpoint, quant, tmp_path, monkeypatch):
    pack_dir = ensure_pack(str(checkpoint), quant, tmp_path)
    check_fusing_changes_no_bit(open_pack(pack_dir), monkeypatch)


@pytest.mark.parametrize("ram_bytes", [None, 1 << 30])
def test_only_a_ram_budget_needs_to_hear_of_experts_that_are_here(pack, monkeypatch, ram_bytes):
    experts, calls = LocalExperts(pack, ram_bytes), []
    two_conversations(pack, experts)
    start = experts.start
    monkeypatch.setattr(experts, "start", lambda call: calls.append(call) or start(call))
    two_conversations(pack, experts)
    assert len(calls) == (3 * pack.layer_count if ram_bytes else 0)


def test_a_pass_leaves_its_input_and_an_earlier_output_alone(pack):
    runner = layers.LocalLayers(pack, LocalExperts(pack))
    state, carry = runner.open(), pack.ends().embed(np.arange(2, dtype=np.int32))
    given = carry["hidden"].tobytes()
    first = runner.run(carry, [Feed(state, 2)])["hidden"]
    returned = first.tobytes()
    runner.run({"hidden": first}, [Feed(state, 2)])
    assert (carry["hidden"].tobytes(), first.tobytes()) == (given, returned)


@pytest.mark.parametrize("family_pack_dir", ["llama"], indirect=True)
def test_a_layer_without_experts_is_fused_too(family_pack_dir, monkeypatch):
    pack = open_pack(family_pack_dir)
    assert fuse(layer := pack.layer(0), None) is not layer
    check_fusing_changes_no_bit(pack, monkeypatch)
