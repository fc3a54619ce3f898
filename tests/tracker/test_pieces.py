from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from lumabri.bitset import Bitset
from lumabri.limits import MIB
from lumabri.tracker.holdings import FileHolding
from lumabri.tracker.pieces import assign_pieces

COUNT = 32
EVERY = Bitset.below(COUNT)


def holding(held=(), room=0, claimed=()):
    return FileHolding(None, COUNT, MIB, Bitset(held), room * MIB, Bitset(claimed))


def test_the_rarest_pieces_go_first():
    swarm = {
        b"origin": holding(EVERY),
        b"a": holding(EVERY - Bitset([6, 7]), room=30),
        b"b": holding(EVERY - Bitset([2, 6, 7]), room=29),
        b"new": holding(room=3),
    }
    assert assign_pieces(swarm) == {b"a": Bitset(), b"b": Bitset(), b"new": Bitset([2, 6, 7])}


def test_a_batch_stands_until_it_is_fetched():
    swarm = {b"origin": holding(EVERY), b"a": holding(Bitset([2]), room=9, claimed=Bitset([2, 3]))}
    assert assign_pieces(swarm) == {b"a": Bitset([3])}


def test_what_nobody_has_is_not_assigned():
    swarm = {b"a": holding(Bitset([0, 1]), room=2), b"b": holding(room=9, claimed=Bitset([2, 3]))}
    assert assign_pieces(swarm) == {b"a": Bitset(), b"b": Bitset([0, 1])}


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.randoms(use_true_random=True))
def test_at_any_pace_the_origin_sends_each_piece_once_and_donors_fill_up(rooms, chance):
    donors = {bytes([n]): holding(room=room) for n, room in enumerate(rooms)}
    from_origin = 0
    while any((shares := assign_pieces({b"origin": holding(EVERY), **donors})).values()):
        donors = {key: replace(donor, claimed=shares[key]) for key, donor in donors.items()}
        donated = Bitset().union(*(donor.held for donor in donors.values()))
        first_copies = [share - donated for share in shares.values()]
        assert sum(map(len, first_copies)) == len(Bitset().union(*first_copies))
        key = chance.choice([key for key in shares if shares[key]])
        from_origin += len(shares[key] - donated)
        donors[key] = replace(donors[key], held=donors[key].held | shares[key])
    assert [len(d.held) for d in donors.values()] == [min(room, COUNT) for room in rooms]
    assert from_origin == min(sum(rooms), COUNT)
