"""Placement for models of any shape, while donors come, go and change their room."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from lumabri.bitset import Bitset
from lumabri.tracker.holdings import ExpertHolding
from lumabri.tracker.placement import assign_experts
from lumabri.trust.version import Version

VERSION = Version("model", bytes(32), 1, bytes(32), b"")

# Any set of seven layers has experts.
models = st.builds(
    ExpertHolding,
    st.just(VERSION),
    st.integers(1, 127).map(Bitset.from_bits),
    st.integers(1, 11),
    st.just(Bitset()),
)
# A donor's key, and its new room as a percentage of the model. With none, it leaves.
churn = st.lists(
    st.tuples(
        st.binary(min_size=1, max_size=1).map(lambda key: bytes([key[0] % 6])),
        st.just(0) | st.integers(1, 110),
    ),
    max_size=15,
)


def union(shares):
    return Bitset().union(*shares)


# A donor that gives a speed takes stripes.
speeds = st.lists(st.sampled_from([0, 1, 20 * 10**9, 2**64 - 1]), min_size=6, max_size=6)


@given(models, churn, st.booleans(), speeds)
def test_churn(model, events, with_origin, speeds):
    every, donors = model.every_expert, {}
    origin = {b"origin": replace(model, held=every)} if with_origin else {}
    for key, percent in events:
        room = -(-len(every) * percent // 100)
        donors[key] = replace(donors.get(key, model), capacity=room, speed_bytes_s=speeds[key[0]])
        donors = {key: donor for key, donor in donors.items() if donor.capacity}
        shares = assign_experts(origin | donors)
        assert shares == assign_experts(dict(reversed((origin | donors).items())))

        for key, donor in donors.items():
            assert shares[key] <= every
            assert len(shares[key]) == min(donor.capacity, len(every))
        partial = [key for key in donors if shares[key] != every]
        room = sum(donors[key].capacity for key in partial)
        assert len(union(shares[key] for key in partial)) == min(room, len(every))

        # No more is given up than it takes to cover what nobody held.
        steady = [key for key in partial if len(donors[key].claimed) <= donors[key].capacity]
        given_up = sum(len(donors[key].claimed - shares[key]) for key in steady)
        assert given_up <= len(every - union(donors[key].claimed for key in steady))

        donors = {key: replace(donor, claimed=shares[key]) for key, donor in donors.items()}
        assert assign_experts(origin | donors) == shares
