"""Any history of feeds, rewinds and forks leaves a state that goes on as a fresh one would."""

from contextlib import ExitStack

from hypothesis import given, settings
from hypothesis import strategies as st

from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import EXACT_REWIND
from lumabri.rpc.span_wire import encode_reach, landing
from tests.support.families import every_design
from tests.support.layers_suite import Bench, text

rows = st.sampled_from([1, 2, 3, 15, 16, 17, 63, 65, 130])
# Which conversation, how far it goes back, whether as a fork, and how many rows come next.
steps = st.tuples(st.integers(0, 3), st.just(0) | rows, st.booleans(), st.just(0) | rows)


@every_design
@settings(max_examples=6)
@given(first=rows, history=st.lists(steps, min_size=4, max_size=8))
def test_any_history(zoo, family, first, history):
    pack = zoo.pack(family)
    with ExitStack() as stack:
        bench = Bench(pack, LocalLayers(pack, LocalExperts(pack)), stack)
        talks = [(bench.finish(bench.open(), text(first)), text(first), first)]
        for seed, (which, back, forks, more) in enumerate(history, start=1):
            state, ids, longest = talks.pop(which % len(talks))
            wanted = max(len(ids) - back, 0)
            promised = landing(encode_reach(state), wanted)  # by a span's holder to its chatter
            if forks:
                talks.append((state, ids, longest))
                state = state.fork(wanted)
            else:
                state.rewind(wanted)
            assert promised <= state.length <= wanted
            if wanted >= longest - EXACT_REWIND:
                assert state.length == wanted
            ids = ids[:wanted] + text(more, seed) if more else ids[: state.length]
            if more:
                bench.finish(state, ids)
            talks.append((state, ids, max(longest, len(ids))))
        for state, ids, _ in talks:
            bench.finish(state, [*ids, 1])
