from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from lumabri.bitset import Counts, lowest, members, set_of

sets = st.integers(0, 2**40)


@given(sets, st.integers(0, 45))
def test_lowest(bits, count):
    assert members(lowest(bits, count)) == members(bits)[:count]


@given(st.lists(sets), st.lists(sets), sets.filter(bool), st.data())
def test_counts_agree_with_counting_one_by_one(kept, removed, among, data):
    counts, plain = Counts(), Counter(member for bits in kept for member in members(bits))
    for bits in removed + kept:
        counts.add(bits)
    for bits in removed:
        counts.remove(bits)
    assert counts.present() == set_of(plain)
    assert counts.repeated() == set_of(member for member in plain if plain[member] > 1)

    count = data.draw(st.integers(1, among.bit_count()))
    level = sorted(plain[member] for member in members(among))[count - 1]
    assert counts.rarest(among, count) == (
        set_of(member for member in members(among) if plain[member] < level),
        set_of(member for member in members(among) if plain[member] == level),
    )
