"""Compute donors fetch from one another."""

from contextlib import closing

import pytest

from lumabri.bitset import Bitset
from lumabri.errors import Unavailable
from lumabri.peer.files.mirror_sharing import MirrorSharing
from lumabri.peer.shared_mirror import SharedMirror, own_turn
from lumabri.store.source import Extent
from lumabri.telemetry import no_progress
from tests.support.chatter import Chatter
from tests.support.maintainers import Market, Stall

KEYS = [bytes([n]) * 32 for n in range(1, 4)]


def test_each_wanted_piece_is_the_turn_of_exactly_one_donor():
    wants = dict(zip(KEYS, map(Bitset, (range(900), range(900), range(600, 1200))), strict=True))
    turns = [
        own_turn(key, wanted, {k: w for k, w in wants.items() if k != key}, 2)
        for key, wanted in wants.items()
    ]
    assert sorted(piece for turn in turns for piece in turn) == list(range(1200))
    assert all(turn <= wanted for turn, wanted in zip(turns, wants.values(), strict=True))
    assert all(300 < len(turn) < 500 for turn in turns)


@pytest.fixture
def market(tmp_path, pack_dir):
    with Market(tmp_path) as market:
        market.version = market.publish(pack_dir).role.version
        yield market


def _whole(mirror, *files):
    return [Extent(file, 0, mirror.sizes[file]) for file in files]


def test_a_donor_serves_its_share_and_not_what_a_chat_has_fetched(market):
    mirror = market.open()
    own, chats = _whole(mirror, *sorted(f for f in mirror.sizes if f.startswith("experts-"))[:2])
    mirror.fetch(chats)
    shared = SharedMirror(mirror, KEYS[0], lambda: None, no_progress)
    shared.bring([own])
    assert shared.read(own) == mirror.read(own)
    assert (len(shared.holding().held), shared.holding().coming) == (2, Bitset())
    with pytest.raises(Unavailable, match="lacks that part"):
        shared.read(chats)
    with pytest.raises(Unavailable, match="holds none"):
        shared.hashes(chats.file)
    assert MirrorSharing(lambda: shared, market.settings()).holdings() == [shared.holding()]


def test_a_peer_that_only_says_it_will_fetch_holds_nobody_up(market, pack_dir, monkeypatch):
    monkeypatch.setattr("lumabri.peer.shared_mirror._PATIENCE_S", 0.1)
    monkeypatch.setattr("lumabri.peer.shared_mirror._TURN_BYTES", 1)
    folder = market.folder(pack_dir)
    everything = Bitset.below(folder.manifest.block_count)
    for _ in range(3):
        market.serve(Stall(folder, market.version, held=(), is_copy=True, coming=everything))
    mirror = market.open()
    extents = _whole(mirror, *mirror.sizes)
    SharedMirror(mirror, KEYS[0], lambda: None, no_progress).bring(extents)
    assert all(map(mirror.has, extents))


@pytest.mark.system
def test_three_donors_that_each_hold_everything_take_it_from_the_origin_once(
    swarm, pack_dir, local_reply
):
    origin = swarm.serve("--model", pack_dir, "--no-exec", "--metrics", 0)
    flags = ("--join", origin.address, "--hold", "auto")
    first = swarm.serve(*flags)
    once_bytes = origin.metric("lumabri_maintainer_sent_bytes_total")
    others = [donor.wait_until_ready() for donor in [swarm.start(*flags) for _ in range(2)]]
    assert origin.metric("lumabri_maintainer_sent_bytes_total") == once_bytes > 0
    assert first.port("maintainer") == first.port("executor")
    with closing(Chatter(origin, swarm.new_home(), others)) as chatter:
        assert chatter.reply().logits_sha256 == local_reply.logits_sha256
