"""Each family gives the same bits, however its rows are cut, batched or rewound."""

import functools
from itertools import pairwise

import numpy as np
import pytest

from lumabri import kernels
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import EXACT_REWIND, Feed
from lumabri.errors import BadInput
from tests.support.families import IDS, every_design, every_family, feed
from tests.support.models import local_generator

OTHER_IDS = IDS[::-1]


class Engine:
    def __init__(self, pack):
        self.pack, self.ends = pack, pack.ends()
        self.layers = LocalLayers(pack, LocalExperts(pack))
        self.feed = functools.partial(feed, self.layers, self.ends)

    def whole(self, ids):
        return self.feed(self.layers.open(), ids)

    def in_pieces(self, state, ids, cuts):
        return np.concatenate([self.feed(state, ids[a:b]) for a, b in pairwise(cuts)])


@pytest.fixture
def engine(zoo, family):
    return Engine(zoo.pack(family))


@pytest.fixture
def _kernels_restored():
    before = kernels.describe()
    yield
    kernels.configure(before.isa, before.threads)


@every_design
@pytest.mark.usefixtures("_kernels_restored")
def test_instruction_sets_and_threads(engine):
    ids, results = IDS[:48], set()
    for threads, isa in enumerate(reversed(kernels.runnable_isas()), start=1):
        kernels.configure(isa, threads)
        results.add(engine.whole(ids).tobytes())
    assert len(results) == 1


@every_design
@pytest.mark.usefixtures("_kernels_restored")
def test_q4s_in_any_pieces_on_every_instruction_set(zoo, family):
    engine, ids = Engine(zoo.pack(family, "q4s")), IDS[:24]
    expected = engine.whole(ids)
    for threads, isa in enumerate(reversed(kernels.runnable_isas()), start=1):
        kernels.configure(isa, threads)
        in_pieces = engine.in_pieces(engine.layers.open(), ids, (0, 17, 18, 19, 21, 24))
        assert np.array_equal(in_pieces, expected)


@every_design
def test_whole_prompt_and_token_by_token(engine):
    expected = engine.whole(IDS)
    for cuts in (range(len(IDS) + 1), (0, 3, 20, 21, 37, 127, 129, len(IDS))):
        assert np.array_equal(engine.in_pieces(engine.layers.open(), IDS, cuts), expected)


@every_family
def test_conversations_in_one_pass(engine):
    one, other = engine.layers.open(), engine.layers.open()
    engine.feed(one, IDS[:50])
    carry = engine.ends.embed(np.int32(OTHER_IDS[:33] + IDS[50:57]))
    logits = engine.ends.logits(engine.layers.run(carry, [Feed(other, 33), Feed(one, 7)]))
    assert np.array_equal(logits[:33], engine.whole(OTHER_IDS[:33]))
    assert np.array_equal(logits[33:], engine.whole(IDS[:57])[50:])


@every_design
def test_rejected_drafts_leave_no_trace(engine):
    expected, state = engine.whole(IDS), engine.layers.open()
    for step in range(len(IDS)):
        start, right, wrong = state.length, IDS[state.length :][: 1 + step % 5], step * 7 % 17
        if not right:
            break
        logits = engine.feed(state, right + OTHER_IDS[: min(wrong, EXACT_REWIND)])
        assert np.array_equal(logits[: len(right)], expected[start : start + len(right)])
        state.rewind(start + len(right))
        assert state.length == start + len(right)


@every_design
def test_any_rewind_or_fork_goes_on_exactly(engine):
    random, state, ids = np.random.default_rng(0), engine.layers.open(), []
    for _ in range(8):
        for rows in (random.integers(17, 90), 1, random.integers(1, 17)):
            ids += random.choice(IDS, rows).tolist()
            logits = engine.feed(state, ids[state.length :])
        assert np.array_equal(logits, engine.whole(ids)[-len(logits) :])
        del ids[max(0, len(ids) - random.integers(1, 70)) :]
        twin = state.fork(len(ids))
        state.rewind(len(ids))
        assert twin.length == state.length <= len(ids)
        engine.feed(twin, OTHER_IDS[:20])


@every_design
def test_a_next_turn_reuses_the_prompt_before_a_long_reply(zoo, family):
    generator, greedy = local_generator(zoo.pack(family), speculate=False), Sampling(temperature=0)
    assert len(list(generator.generate(IDS[:100], greedy, 170))) == 170
    prompt = IDS[:97] + OTHER_IDS[:30]
    second = generator.generate(prompt, greedy, 1)
    assert np.array_equal(next(second).logits, generator.logits(prompt)[-1])
    assert second.reused == 97


@every_family
def test_the_carry_is_as_declared_at_every_layer(engine):
    pack, carry = engine.pack, engine.ends.embed(np.int32(IDS[:40]))
    for index in range(pack.layer_count + 1):
        found = {name: (array.dtype, array.shape[1:]) for name, array in carry.items()}
        assert found == pack.family.carry(index)
        if index < pack.layer_count:
            layers = LocalLayers(pack, LocalExperts(pack), range(index, index + 1))
            for array in carry.values():
                array.flags.writeable = False
            carry = layers.run(carry, [Feed(layers.open(), 40)])
    assert np.array_equal(engine.ends.logits(carry), engine.whole(IDS[:40]))


@pytest.mark.parametrize(("family", "name"), [("glm_moe_dsa", "chosen"), ("deepseek_v4", "ids")])
@pytest.mark.parametrize("number", [-1, 288, 2**31 - 1])
def test_a_carry_that_points_nowhere_is_refused(zoo, family, name, number):
    pack = zoo.pack(family)
    carry = {key: np.ones((2, *shape), kind) for key, (kind, shape) in pack.family.carry(1).items()}
    carry[name][:] = number
    layers = LocalLayers(pack, LocalExperts(pack), range(1, 2))
    with pytest.raises(BadInput, match=r"position|token id"):
        layers.run(carry, [Feed(layers.open(), 2)])


@pytest.mark.parametrize(
    ("family", "bytes_per_position"),
    [
        ("mixtral", 0),  # windows only
        ("deepseek_v3", 4 * 80 * 2),  # four layers' latents, padded to 80 halves
        ("kimi_linear", 2 * 80 * 2),  # the other two are recurrent
        ("deepseek_v4", 2 * (64 + 32) * 2 / 4 + 64 * 2 / 128),  # pooled entries and index keys
    ],
)
def test_a_state_grows_only_as_the_architecture_requires(engine, bytes_per_position):
    state, sizes = engine.layers.open(), []
    for _ in range(8):
        engine.feed(state, IDS)
        sizes.append(state.size_bytes)
    spare_room = 1.5
    assert sizes[-1] - sizes[1] <= bytes_per_position * state.length * spare_room
