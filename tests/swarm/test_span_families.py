"""Every family gives a local run's bits, wherever its layers run."""

import shutil
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed
from lumabri.errors import BadInput
from lumabri.rpc.span_wire import Boundary
from lumabri.swarm.spans.plan import HERE
from tests.support.holders import ONLY_THOSE, PROMPT, TWO_LETTERS, Holders, tokens_of
from tests.support.layers_suite import Bench, LayersSuite, bits, text


class Cast(Holders):
    """`whole` and the three `parts` run spans, and `experts` runs nothing but experts."""

    def __init__(self, folder, pack_dir):
        super().__init__(folder, pack_dir)
        self.whole, self.experts = self.holder(), self.holder(span_gb=0)
        self.parts = list(map(self.holder, self.thirds))
        self.one = self.chatter(self.whole)
        self.mixed = self.chatter(self.parts[0], self.parts[2], self.experts)
        self.expected = self.local_reply()


@pytest.fixture(scope="module")
def swarm(family_pack_dir, tmp_path_factory):
    with Cast(tmp_path_factory.mktemp("swarm"), family_pack_dir) as cast:
        yield cast


class TestReplies:
    def test_one_span(self, swarm):
        before = swarm.one.counts
        assert swarm.one.reply() == swarm.expected
        assert swarm.one.places == [swarm.whole.id]
        assert (swarm.one.counts - before).round_trips == 12

    def test_three_spans_that_forward_while_guesses_are_in_flight(self, swarm):
        chatter = swarm.chatter(*swarm.parts, speculate=True)
        chatter.wait_for_hops()
        for temperature in (0, 0.8):
            options = {"count": 24, "temperature": temperature}
            expected = chatter.draft(0.7, **options)
            reply = tokens_of(chatter.generator, **options)
            assert reply.logits_sha256 == expected
            assert 0 < reply.guesses[1] < reply.guesses[0]
        assert chatter.places == [part.id for part in swarm.parts]
        assert chatter.counts.forwards > 24

    def test_spans_mixed_with_remote_experts(self, swarm):
        assert swarm.mixed.reply() == swarm.expected
        assert swarm.mixed.places == [swarm.parts[0].id, HERE, swarm.parts[2].id]
        assert swarm.mixed.counts.expert_bytes_fetched == 0

    def test_a_holder_is_killed_mid_reply(self, swarm):
        """Its layers go to a shorter span and to remote experts, across new boundaries."""
        victim = swarm.holder()
        chatter = swarm.chatter(victim, swarm.parts[1], swarm.experts)
        assert victim.id in chatter.places
        assert chatter.reply(midway=victim.kill) == swarm.expected
        assert chatter.places == [HERE, swarm.parts[1].id, HERE]
        assert chatter.counts.failovers

    @pytest.mark.parametrize("route", ["span", "experts", "mixed"])
    def test_speculation_changes_nothing(self, swarm, route):
        peers = [*swarm.parts[::2], swarm.experts] if route == "mixed" else [swarm.whole]
        spans = "never" if route == "experts" else "always"
        drafting = swarm.chatter(*peers, spans=spans, speculate=True)
        for temperature in (0, 0.8):
            options = {"prompt": TWO_LETTERS, "logit_bias": ONLY_THOSE, "temperature": temperature}
            expected = swarm.local_reply(**options)
            reply = tokens_of(drafting.generator, **options)
            assert reply.logits_sha256 == expected
            assert reply.guesses[0]

    def test_a_holder_that_flips_one_bit_costs_only_a_pause(self, swarm):
        twins = swarm.holder(swarm.thirds[1]), swarm.holder(swarm.thirds[1])
        chatter = swarm.chatter(swarm.parts[0], *twins, swarm.parts[2], verify=100)
        [liar] = (twin for twin in twins if twin.id in chatter.places)
        liar.flip_a_bit(after=4)
        assert chatter.reply() == swarm.expected
        assert chatter.banned == {liar.id}


@pytest.mark.granite
class TestGraniteReplies(TestReplies):
    @pytest.fixture(scope="class")
    @staticmethod
    def swarm(granite_pack, tmp_path_factory):
        folder = tmp_path_factory.mktemp("granite")
        with Cast(folder, granite_pack) as cast:
            yield cast
        shutil.rmtree(folder)


def test_a_rewind_or_fork_costs_no_round_trip_and_no_more_rows_than_here(swarm):
    ids, chatter = text(280), swarm.one

    def rows_fed(layers):
        with ExitStack() as stack:
            bench, rows = Bench(swarm.pack, layers, stack), 0
            trunk = bench.open()
            for stop in (40, 41, 280):
                bench.finish(trunk, ids[:stop])
            branches = {n: bench.keep(trunk.fork(n)) for n in (279, 264, 263, 50, 38, 5)}
            trunk.rewind(60)
            for length, state in (branches | {60: trunk}).items():
                rows += length + 1 - state.length
                bench.finish(state, ids[: length + 1])
        return 280 + rows

    before = chatter.counts
    rows_fed(chatter.layers)
    spent = chatter.counts - before
    assert spent.round_trips == 10
    assert spent.rows_sent == rows_fed(LocalLayers(swarm.pack, LocalExperts(swarm.pack)))


class TestSwarmLayers(LayersSuite):
    has_peers = True

    @pytest.fixture
    def pack(self, swarm):
        return swarm.pack

    @pytest.fixture
    def layers(self, swarm):
        yield swarm.mixed.layers
        assert not swarm.mixed.counts.failovers


def test_the_carry_crosses_every_boundary_and_wild_integers_do_no_harm(swarm):
    pack, random = swarm.pack, np.random.default_rng(0)
    carry = pack.ends().embed(np.array(PROMPT, np.int32))
    for index in range(pack.layer_count + 1):
        boundary = Boundary(pack.family, index)
        arrived = boundary.decode(boundary.encode(carry), len(PROMPT))
        assert bits(arrived) == bits(carry)
        if index == pack.layer_count:
            break
        layer = LocalLayers(pack, LocalExperts(pack), range(index, index + 1))
        carry = layer.run(arrived, [Feed(layer.open(), len(PROMPT))])
        for name in (name for name in arrived if arrived[name].dtype == np.int32):
            for low, high in ((-(1 << 31), 1 << 31), (-3, 300)):
                wild = random.integers(low, high, arrived[name].shape).astype(np.int32)
                with suppress(BadInput):  # any other error, or a crash, fails the test
                    layer.run(arrived | {name: wild}, [Feed(layer.open(), len(PROMPT))])
