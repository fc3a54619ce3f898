from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lumabri.bitset import Bitset, MemberCounts

plain_sets = st.sets(st.integers(0, 40)) | st.sets(st.integers(0, 3000))
sets = st.integers(0, 2**40).map(Bitset.from_bits)


@given(plain_sets, plain_sets, st.integers(0, 45))
def test_it_agrees_with_pythons_own_sets(one, other, number):
    left, right = Bitset(one), Bitset(np.array([*other], np.int32))
    assert list(left) == sorted(one)
    assert (len(left), bool(left), left.end) == (len(one), bool(one), max(one, default=-1) + 1)
    assert set(left | right) == set(left.union(right)) == one | other
    assert set(left & right) == one & other
    assert set(left - right) == one - other
    assert (left <= right, left == right) == (one <= other, one == other)
    assert left & right <= right
    assert len({left, Bitset(one), right}) == 1 + (one != other)
    assert [n for n in np.arange(-2, 45) if n in left] == [n for n in range(45) if n in one]
    assert left.mask(number).tolist() == [n in one for n in range(number)]
    assert Bitset.from_mask(left.mask(3001)) == left
    assert list(left.lowest(number)) == sorted(one)[:number]
    assert set(left.window(number, 9)) == {n - number for n in one if 0 <= n - number < 9}
    assert set(left.shifted(number)) == {n + number for n in one}
    assert Bitset.below(number) == Bitset(range(number))


@given(st.lists(sets), st.lists(sets), sets.filter(bool), st.data())
def test_counts_agree_with_counting_one_by_one(kept, removed, among, data):
    counts, plain = MemberCounts(), Counter(member for members in kept for member in members)
    for members in removed + kept:
        counts.add(members)
    for members in removed:
        counts.remove(members)
    assert counts.present() == Bitset(plain)
    assert counts.repeated() == Bitset(member for member in plain if plain[member] > 1)

    count = data.draw(st.integers(1, len(among)))
    level = sorted(plain[member] for member in among)[count - 1]
    assert counts.rarest(among, count) == (
        Bitset(member for member in among if plain[member] < level),
        Bitset(member for member in among if plain[member] == level),
    )
