import random
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lumabri import limits
from lumabri.bitset import Bitset
from lumabri.errors import BadInput
from lumabri.rpc.status import Denied, Overloaded, calling
from lumabri.tracker import service, wire
from lumabri.tracker.holdings import ExpertHolding, Offer, Service
from lumabri.trust.keys import SecretKey
from lumabri.v1 import tracker_pb2 as pb
from lumabri.v1.tracker_pb2_grpc import TrackerStub
from tests.support.nodes import holding, register, signed, version
from tests.support.swarm import wait_until

OFFER = Offer(ports={Service.MAINTAINER: 1}, files=(holding(),))


pytestmark = pytest.mark.usefixtures("long_leases")


@pytest.fixture
def link(nodes):
    return nodes.link(nodes.tracker())


def locate(link, model="tiny", **fields):
    return TrackerStub(link.channel).Locate(pb.LocateRequest(model=model, **fields))


def test_a_peer_is_its_key(link):
    peer = SecretKey.generate()
    assert register(link, peer, OFFER).accepted
    first = locate(link)
    assert register(link, peer, OFFER).accepted
    assert not locate(link, known_revision=first.revision).peers

    register(link, peer, replace(OFFER, ports={Service.MAINTAINER: 2}))
    [listed] = locate(link, known_revision=first.revision).peers
    assert (listed.key, listed.offer.maintainer_port) == (peer.public, 2)
    register(link, peer, Offer())
    assert not locate(link).peers
    assert not locate(link, "").versions


def test_a_registration_cannot_be_replayed_altered_or_forged(nodes, link):
    peer, stub = SecretKey.generate(), TrackerStub(link.channel)
    request = signed(link, peer, OFFER)
    assert not TrackerStub(nodes.link(nodes.tracker()).channel).Register(request).accepted
    assert stub.Register(request).accepted
    assert not stub.Register(request).accepted
    register(link, peer, Offer())
    assert not stub.Register(request).accepted

    altered = signed(link, peer, Offer())
    altered.offer = request.offer
    forged = signed(link, peer, OFFER)
    forged.signature = SecretKey.generate().sign("register", forged.nonce + link.key + forged.offer)
    for_another_tracker = signed(SimpleNamespace(channel=link.channel, key=bytes(32)), peer, OFFER)
    for request in (altered, forged, for_another_tracker):
        with pytest.raises(Denied), calling("tracker"):
            stub.Register(request)
    assert not locate(link).peers


def test_a_lease_expires_and_its_registration_stays_spent(link, monkeypatch):
    monkeypatch.setattr(service, "HEARTBEAT_S", 0.2)
    stub, peer = TrackerStub(link.channel), SecretKey.generate()
    request = wait_until(lambda: stub.Register(r := signed(link, peer, OFFER)).accepted and r)
    wait_until(lambda: not locate(link).peers)
    assert not stub.Register(request).accepted


def test_a_registration_stays_spent_when_leases_grow_longer(link, monkeypatch):
    monkeypatch.setattr(service, "HEARTBEAT_S", 0.2)
    stub, peer = TrackerStub(link.channel), SecretKey.generate()
    request = wait_until(lambda: stub.Register(r := signed(link, peer, OFFER)).accepted and r)
    wait_until(lambda: not locate(link).peers)
    monkeypatch.setattr(service, "HEARTBEAT_S", 1000)  # as in a swarm that has grown
    assert not stub.Register(request).accepted
    assert register(link, peer, OFFER).accepted


def test_a_larger_swarm_is_asked_to_call_less_often(link, monkeypatch):
    monkeypatch.setattr(service, "_CALLS_PER_S", 0.001)
    for _ in range(3):
        reply = register(link, SecretKey.generate(), OFFER)
    assert (reply.heartbeat_ms, reply.lease_ms) == (2_000_000, 8_000_000)
    assert locate(link).refresh_ms == 3_000_000


def test_a_partial_reply_has_only_the_news_of_its_model(link):
    steady, moving, leaving, joining = (SecretKey.generate() for _ in range(4))
    for peer in (steady, moving, leaving):
        register(link, peer, OFFER)
    known = locate(link).revision
    register(link, moving, replace(OFFER, ports={Service.MAINTAINER: 2}))
    register(link, leaving, Offer())
    register(link, SecretKey.generate(), Offer(files=(holding("other"),)))
    register(link, joining, OFFER)

    whole = locate(link, known_revision=known)
    news = locate(link, known_revision=known, accepts_partial=True)
    assert (whole.partial, news.partial, news.revision) == (False, True, whole.revision)
    assert (news.peers[:], news.gone, news.versions) == (
        whole.peers[1:],
        [leaving.public],
        whole.versions,
    )
    for unknown in (0, known - 10**6, whole.revision + 10**6):
        assert locate(link, known_revision=unknown, accepts_partial=True) == whole


def test_a_follower_of_partial_replies_agrees_with_the_whole_list(nodes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PEERS", 8)  # so that it sometimes falls too far behind
    tracker, rng = nodes.tracker(), random.Random(0)
    link, directory = nodes.link(tracker), nodes.directory(tracker)
    peers = [SecretKey.generate() for _ in range(8)]
    for _ in range(30):
        for peer in rng.choices(peers, k=rng.choice([1, 2, 3, 12])):
            names = rng.sample(["tiny", "other"], rng.randrange(3))
            register(
                link, peer, Offer(files=tuple(holding(n, range(rng.randrange(5))) for n in names))
            )
        directory.refresh("tiny")
        listed = {p.key: wire.offer_from_wire(p.offer).files for p in locate(link).peers}
        assert {peer.key: peer.files for peer in directory.peers("tiny")} == listed


def test_one_name_under_two_keys_is_two_models_in_order_of_arrival(link):
    origin, theirs = SecretKey.generate(), version(key=SecretKey.generate(), serial=9)
    register(link, origin, OFFER)
    register(link, SecretKey.generate(), Offer(files=(replace(holding(), version=theirs),)))
    register(link, origin, replace(OFFER, host="127.0.0.2"))
    assert [wire.version_from_wire(v) for v in locate(link).versions] == [version(), theirs]


def test_donors_get_disjoint_shares_and_a_liar_is_planned_apart(link):
    def share(**fields):
        donor = ExpertHolding(
            version(), **{"layers": Bitset.below(2), "per_layer": 4, "held": Bitset()} | fields
        )
        [assignment] = register(link, SecretKey.generate(), Offer(experts=(donor,))).experts
        return wire.set_from_wire(assignment.share)

    share(per_layer=1, capacity=2)
    assert {share(capacity=4), share(capacity=4)} == {Bitset(range(4)), Bitset(range(4, 8))}


def _offer(**fields):
    message = wire.offer_to_wire(OFFER)
    message.files[0].MergeFrom(pb.FileHolding(**fields))
    return message.SerializeToString()


def _experts(count=1, **fields):
    experts = ExpertHolding(
        version(), **{"layers": Bitset([0]), "per_layer": 4, "held": Bitset()} | fields
    )
    return Offer(experts=(experts,) * count)


BAD_OFFERS = {
    "not a serialised": b"\xff\xff",
    "over 262144 bytes": bytes(limits.MAX_OFFER_BYTES + 1),
    "over 16 holdings": Offer(files=(holding(),) * 17),
    "wrong signature": _offer(version=pb.ModelVersion(serial=2)),
    "bad name": _offer(version=pb.ModelVersion(name="../\x1b")),
    "not a zlib": _offer(held=b"junk"),
    "members past 4": _offer(held=zlib.compress(b"\x1f")),
    "cut short": _offer(held=zlib.compress(bytes(1 << 24))),
    "at most 524288": _offer(piece_count=limits.MAX_SET_MEMBERS + 1),
    "impossible address": Offer(ports={Service.EXECUTOR: 65536}),
    "from 1 to": _experts(per_layer=0),
    "inflates": _experts(16, layers=Bitset([100]), per_layer=4096),
    "fingerprint": _experts(fingerprint={"isa": "x" * 5000}),
}


def test_bad_requests_are_refused_by_name(link):
    for words, offer in BAD_OFFERS.items():
        with pytest.raises(BadInput, match=words), calling("tracker"):
            register(link, SecretKey.generate(), offer)
    with pytest.raises(BadInput, match="32 bytes"), calling("tracker"):
        TrackerStub(link.channel).Register(pb.RegisterRequest(peer_key=b"short"))
    with pytest.raises(BadInput, match="not a model name"), calling("tracker"):
        locate(link, "x" * (limits.MAX_MODEL_NAME_BYTES + 1))
    with pytest.raises(BadInput, match="not a valid message"), calling("tracker"):
        link.channel.unary_unary("/lumabri.v1.Tracker/Locate")(b"\xff\xff")
    assert not locate(link, "").versions


@pytest.mark.parametrize(
    ("limit", "words", "others_get_in"),
    [
        ("MAX_PEERS_PER_SOURCE", "2 peers from one address", True),
        ("MAX_MODELS_PER_SOURCE", "2 model versions from one address", True),
        ("MAX_PEERS", "2 peers;", False),
        ("MAX_MODELS", "2 model versions;", False),
    ],
)
def test_limits_on_leases(nodes, monkeypatch, limit, words, others_get_in):
    monkeypatch.setattr(limits, limit, 2)
    tracker = nodes.tracker()
    link, peers = nodes.link(tracker), [SecretKey.generate() for _ in range(3)]
    offers = [Offer(files=(holding(name),)) for name in "abc"]
    assert all(register(link, peers[i], offers[i]).accepted for i in (0, 1))
    with pytest.raises(Overloaded, match=words), calling("tracker"):
        register(link, peers[2], offers[2])
    assert register(link, peers[0], replace(offers[0], host="127.0.0.2")).accepted
    if others_get_in:
        assert register(nodes.link(tracker), peers[2], offers[2]).accepted


def test_one_source_cannot_fill_the_listing(nodes):
    tracker, members = nodes.tracker(), limits.MAX_SET_MEMBERS * 5 // 8
    bulky = replace(
        holding(), held=Bitset.from_bits(random.Random(0).getrandbits(members)), piece_count=members
    )
    greedy = nodes.link(tracker)
    with pytest.raises(Overloaded, match="bytes of offers from one"), calling("tracker"):  # noqa: PT012
        for _ in range(limits.MAX_PEERS_PER_SOURCE):
            register(greedy, SecretKey.generate(), Offer(files=(bulky, bulky)))
    register(link := nodes.link(tracker), latecomer := SecretKey.generate(), OFFER)
    assert locate(link).peers[-1].key == latecomer.public


def test_a_flood_of_large_offers_does_not_crowd_out_older_peers(link, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGE_BYTES", 2000)
    peers, empty = [SecretKey.generate() for _ in range(20)], locate(link)
    for peer in peers:
        register(link, peer, OFFER)
    reply = locate(link)
    assert 0 < len(reply.peers) < 20
    assert [listed.key for listed in reply.peers] == [p.public for p in peers[: len(reply.peers)]]
    assert reply.ByteSize() <= 2000
    assert locate(link, known_revision=empty.revision, accepts_partial=True) == reply


@pytest.mark.parametrize(
    ("origin", "advertised", "listed"),
    [
        ("8.8.8.8", "", "8.8.8.8"),
        ("8.8.8.8", "9.9.9.9", "9.9.9.9"),
        ("8.8.8.8", "10.0.0.5", "8.8.8.8"),
        ("8.8.8.8", "127.0.0.1", "8.8.8.8"),
        ("10.0.0.5", "169.254.169.254", "10.0.0.5"),
        ("127.0.0.1", "", ""),
    ],
)
def test_the_host_that_is_listed(origin, advertised, listed):
    assert service.listed_host(advertised, origin, is_tracker=False) == listed


def test_the_tracker_never_parses_the_list_that_it_sends(link, monkeypatch):
    first, second = SecretKey.generate(), SecretKey.generate()
    register(link, first, OFFER)
    known, made = locate(link).revision, []
    register(link, second, OFFER)
    stub, make = TrackerStub(link.channel), pb.LocateReply

    def watched(**fields):
        made.append(make(**fields))
        return made[-1]

    monkeypatch.setattr(pb, "LocateReply", watched)
    for partial, count in ((True, 1), (False, 2)):
        request = pb.LocateRequest(model="tiny", known_revision=known, accepts_partial=partial)
        assert len(stub.Locate(request).peers) == count
    assert sum(len(reply.peers) for reply in made) == 1  # the new peer's entry, made once
