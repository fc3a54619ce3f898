"""Each draft head against another engine's, however it is shown the conversation."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from lumabri.engine.generate.drafts.head import DraftHead
from lumabri.engine.heads import chain
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed
from tests.support import ggufs
from tests.support.families import IDS, KEPT_LOGITS, REFERENCES, packed
from tests.support.heads import DESIGNS, GUESSES, HEADS, LENGTHS
from tests.support.models import open_pack


class Shown:
    """A head, and what the trunk makes of `IDS`."""

    def __init__(self, pack_dir):
        pack = open_pack(pack_dir)
        layers = LocalLayers(pack, LocalExperts(pack))
        self.rows = layers.run(pack.ends().embed(np.int32(IDS)), [Feed(layers.open(), len(IDS))])
        experts = pack.head.experts and LocalExperts(pack, layout=pack.head.experts)
        self.head = DraftHead(pack, experts, len(IDS))
        self.head.load()

    def show(self, state, first, length):
        rows = {name: array[first : length - 1] for name, array in self.rows.items()}
        state.observe(IDS[:length], first, rows)
        return state

    def logits(self, state, length, guesses):
        while (row := state.logits(IDS[:length], guesses)) is None:
            pass
        return row[KEPT_LOGITS]

    def guesses(self, state, length):
        return np.stack([self.logits(state, length, IDS[length:][:n]) for n in range(GUESSES)])


class Compared(Shown):
    def __init__(self, heads, name):
        super().__init__(heads.pack_dir(name, "f32"))
        self.reference = dict(zip(LENGTHS, np.load(REFERENCES / f"heads/{name}.npy"), strict=True))

    def check(self, state, length):
        assert np.abs(self.guesses(state, length) - self.reference[length]).max() < 2e-4


@pytest.mark.parametrize("name", HEADS)
def test_logits_are_another_engine_s(heads, name):
    """One state guesses on the way, so entries made from guesses must give way to true ones."""
    shown = Compared(heads, name)
    state = shown.head.open()
    for length in LENGTHS:
        shown.check(shown.show(state, state.length, length), length)


@pytest.mark.parametrize("name", DESIGNS)
class TestState:
    def test_wrong_guesses_leave_no_trace(self, heads, name):
        shown = Compared(heads, name)
        state = shown.head.open()
        for length in range(2, 31):
            shown.logits(shown.show(state, state.length, length), length, [5, 6][: length % 3])
        shown.logits(state, 30, [IDS[30], 7])
        shown.check(state, 30)

    def test_a_fork_goes_its_own_way(self, heads, name):
        shown = Compared(heads, name)
        state = shown.show(shown.head.open(), 0, 9)
        shown.check(state, 9)
        twin = state.fork(6)
        shown.check(shown.show(twin, twin.length, 30), 30)
        shown.check(shown.show(state, 8, 101), 101)

    def test_it_begins_afresh_after_a_gap(self, heads, name):
        shown = Compared(heads, name)
        state = shown.show(shown.head.open(), 0, 30)
        shown.guesses(state, 30)
        after_gap, new = (shown.show(it, 96, 101) for it in (state, shown.head.open()))
        assert np.array_equal(shown.guesses(after_gap, 101), shown.guesses(new, 101))
        assert not np.allclose(shown.guesses(new, 101), shown.reference[101], atol=1e-3)


def test_rows_do_not_pile_up_for_a_depth_that_never_guesses(heads, monkeypatch):
    monkeypatch.setattr(chain, "STEP_ROWS", 8)
    monkeypatch.setattr(chain, "MOST_WAITING_ROWS", 20)
    shown = Compared(heads, "inkling")
    state = shown.head.open()
    for length in range(2, 102):
        shown.show(state, state.length, length)
        assert max(len(reader.waiting) for reader in state._readers) <= 20
    assert np.abs(shown.guesses(state, 101)[0] - shown.reference[101][0]).max() < 2e-4


@pytest.mark.system
@pytest.mark.parametrize("name", ggufs.WITH_HEADS)
def test_llama_cpp_s_converter_keeps_a_head_as_it_was(name, tmp_path):
    def guesses(source, quant):
        shown = Shown(packed(source, quant))
        return shown.guesses(shown.show(shown.head.open(), 0, 30), 30)

    file = ggufs.committed(tmp_path, name)
    expected = guesses(ggufs.write_small(tmp_path / name, name), "f32")
    assert np.abs(guesses(file, "f32") - expected).max() < 2e-4

    # Its formats are named apart from the trunk's.
    contents = ggufs.Contents.read(file).quantised(
        lambda it: Kind.Q5_1 if "nextn" in it else Kind.Q8_0
    )
    kept = guesses(contents.write(tmp_path / "quantised.gguf"), None)
    assert np.median(np.abs(kept - expected)) < expected.std() / 5
