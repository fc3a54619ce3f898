"""Fetching from maintainers that are partial, far, dead or lying."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from types import SimpleNamespace

import grpc
import pytest

from lumabri.bitset import Bitset
from lumabri.errors import BadInput, Unavailable
from lumabri.limits import MIB
from lumabri.rpc.status import Overloaded
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights import maintainers
from lumabri.tracker.holdings import Service
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version
from lumabri.v1.maintainer_pb2 import ReadHashesRequest, ReadRangeRequest
from lumabri.v1.maintainer_pb2_grpc import MaintainerStub
from tests.support.files import block, flip_bit, read_all, write_files
from tests.support.maintainers import Market, Stall
from tests.support.swarm import wait_until

SIZES = {"weights": 32 * MIB}


@pytest.fixture
def market(tmp_path, monkeypatch):
    monkeypatch.setattr(maintainers, "CALL_PATIENCE_S", 0)
    with Market(tmp_path) as market:
        market.path = tmp_path / "model"
        market.contents = write_files(market.path, SIZES)
        folder = market.folder(market.path)
        market.version = Version.sign(SecretKey.generate(), "model", folder.root, 1)
        market.stall = lambda **options: market.serve(Stall(folder, market.version, **options))
        yield market


def test_a_file_is_pieced_together_from_partial_holders(market):
    stripes = Bitset.from_bits(int("00011" * 7, 2) & (1 << 32) - 1)
    nodes = [market.stall(held=held) for held in (stripes, Bitset.below(32) - stripes)]
    assert read_all(market.open()) == market.contents
    assert [len(node.role.served) for node in nodes] == [14, 18]


def test_a_long_range_comes_from_several_maintainers_at_once(market):
    """Neither answers until both have been asked."""
    asked = [threading.Event(), threading.Event()]

    def wait_for_the_other(number, data):
        asked[number].set()
        assert asked[1 - number].wait(60)
        return data

    market.stall(tamper=lambda data: wait_for_the_other(0, data))
    market.stall(tamper=lambda data: wait_for_the_other(1, data))
    mirror = market.open()
    contacts = mirror.table.contacts.values()
    wait_until(lambda: all(contact.maintainer.link for contact in contacts))
    for contact in contacts:
        contact.speed.block.value = 100
    assert read_all(mirror) == market.contents
    assert all(event.is_set() for event in asked)


def test_the_nearest_maintainer_does_the_work(market):
    far = market.stall(tamper=lambda data: time.sleep(2) or data)
    near = market.stall()
    mirror = market.open()
    for number in range(32):
        mirror.fetch(block(number))
    assert len(far.role.served) <= 3
    assert len(near.role.served) >= 29


def test_a_peer_that_sits_on_calls_is_waited_for_once(market, monkeypatch):
    monkeypatch.setattr(maintainers, "MOVE_PATIENCE_S", 3)
    released = threading.Event()
    market.stall(tamper=lambda data: time.sleep(0.1) or data)
    sitter = market.stall(tamper=lambda data: released.wait() and data)
    market.callback(released.set)
    mirror = market.open()
    contacts = mirror.table.contacts
    wait_until(lambda: all(contact.maintainer.link for contact in contacts.values()))
    for number in range(4):
        contacts[sitter.key.hex()].speed.block.value = 0
        mirror.fetch(block(number))
    assert len(sitter.role.served) == 1


def flipped(data):
    return bytes([data[0] ^ 1]) + data[1:]


@pytest.mark.parametrize("tamper", [flipped, lambda data: data[:-1], lambda data: b""])
def test_a_liar_is_dropped_and_its_bytes_fetched_elsewhere(market, caplog, tamper):
    liar = market.stall(tamper=tamper)
    mirror = market.open()
    with pytest.raises(Unavailable, match="did not sign"):
        mirror.fetch(block(0))
    assert not any(mirror.present("weights"))
    assert mirror.path("weights").stat().st_blocks == 0
    assert f"peer {liar.key.hex()[:8]} sent bytes" in caplog.text

    market.stall()
    mirror.table.directory.refresh("model")
    assert read_all(mirror) == market.contents
    assert len(liar.role.served) == 1


@pytest.mark.parametrize("hashes", [bytes(32 * 32), bytes(64 * MIB)], ids=["wrong", "endless"])
def test_a_false_hash_list_is_refused(market, hashes):
    market.stall().role.hashes = lambda file: hashes
    mirror = market.open()
    with pytest.raises(Unavailable, match=r"hashes of weights.* sent"):
        mirror.fetch(block(0))
    assert not (mirror.folder / "hashes").exists()


def test_a_range_resumes_where_a_failing_peer_left_off(market):
    def fail_often(data):
        if len(node.role.served) % 3 == 0:
            raise Overloaded("not now")
        return data

    node = market.stall(tamper=fail_often)
    mirror = market.open()
    assert mirror.read(Extent("weights", 0, 8 * MIB)) == market.contents["weights"][: 8 * MIB]
    assert mirror.tally.read().bytes_fetched == 8 * MIB


def test_a_block_that_nobody_has_is_named(market):
    market.stall(held=[0, 1, 3])
    with pytest.raises(Unavailable, match="no peer can serve MiB 2 of weights of model; start"):
        market.open().read(Extent("weights", 0, 4 * MIB))


def test_closing_ends_a_fetch_that_hangs(market):
    released = threading.Event()
    node = market.stall(tamper=lambda data: released.wait(60) and data)
    mirror = market.open()
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(mirror.fetch, block(0))
        wait_until(lambda: node.role.served)
        mirror.close()
        assert isinstance(fetching.exception(), Unavailable)
    released.set()


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        (f"lumabri manifest 1\n{'0' * 64} 1 ../../escape\n".encode(), "not a safe file name"),
        (bytes(5 * MIB), "more than the 4194304 bytes allowed"),
    ],
    ids=["hostile", "oversized"],
)
def test_a_bad_manifest_is_refused_before_anything_is_written(market, tmp_path, encoded, cause):
    market.version = Version.sign(SecretKey.generate(), "model", sha256(encoded).digest(), 1)
    market.stall().role.manifest = SimpleNamespace(root=market.version.root, encoded=encoded)
    with pytest.raises((BadInput, Unavailable), match=cause):
        market.open(home="victim")
    assert {path.name for path in (tmp_path / "victim").iterdir()} <= {"known_hosts", "known_peers"}


def test_a_file_changed_under_the_server_is_a_loud_error(market, caplog):
    market.publish(market.path)
    mirror = market.open()
    flip_bit(market.path / "weights", 9 * MIB)
    with pytest.raises(Unavailable, match=r"weights changed .* on the server"):
        mirror.fetch(block(0))
    assert "weights changed on disk" in caplog.text


def test_only_what_the_manifest_lists_is_served(market):
    write_files(market.path, {".env": 9, "a.key": 9})
    root = market.publish(market.path).role.version.root
    write_files(market.path, {"later": 9})
    with Directory(market.settings()) as directory:
        link = directory.connect(directory.peers("model")[0], Service.MAINTAINER)
        market.callback(link.close)
        stub = MaintainerStub(link.channel)
        chunks = stub.ReadRange(ReadRangeRequest(root=root, file="weights", offset=MIB - 2, size=5))
        assert [len(chunk.data) for chunk in chunks] == [2, 3]

        names = [".env", "a.key", "later", "../model/weights", str(market.path / "weights")]
        calls = [stub.ReadRange(ReadRangeRequest(root=root, file=n, size=1)) for n in names]
        calls += [stub.ReadHashes(ReadHashesRequest(root=root, file=n)) for n in names]
        calls += [stub.ReadRange(ReadRangeRequest(root=root, file="weights", size=2**64 - 1))]
        assert {call.code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_read_ahead_keeps_out_of_expert_files(market):
    write_files(market.path, {"experts-000.safetensors": 8 * MIB})
    market.publish(market.path)
    mirror = market.open()
    for number in range(3):
        mirror.read(block(number, "experts-000.safetensors"))
        mirror.read(block(number))
    wait_until(lambda: mirror.has(block(4)))
    assert mirror.tally.read().expert_bytes_fetched == 3 * MIB


def test_with_nobody_to_tell_an_expert_comes_alone_from_another_mirror(market, tmp_path):
    write_files(market.path, {"experts-000.safetensors": 8 * MIB})
    origin, expert = market.publish(market.path), block(3, "experts-000.safetensors")
    market.open(home="user").fetch(expert)
    mirror = market.open(home="user", discreet=True, cache=tmp_path / "another")
    mirror.hashes(expert.file)
    origin.close()
    wait_until(lambda: not mirror.table.directory.peers("model"))
    mirror.fetch(expert)
    assert mirror.tally.read().expert_bytes_fetched == 0


def test_a_stranger_cannot_tell_which_experts_a_chatter_fetches(market):
    write_files(market.path, {"experts-000.safetensors": 8 * MIB})
    folder = market.folder(market.path)
    signed = Version.sign(SecretKey.generate(), "model", folder.root, 1)
    stranger = market.serve(Stall(folder, signed))
    market.open(discreet=True).fetch(block(3, "experts-000.safetensors"))
    assert sum(extent.size for extent in stranger.role.served) == 8 * MIB

    friend = market.serve(Stall(folder, signed, tamper=lambda data: time.sleep(0.1) or data))
    stranger.role.served.clear()
    mirror = market.open(discreet=True, trusted_peers=friend.key.hex())
    mirror.fetch(block(3, "experts-000.safetensors"))
    assert (len(friend.role.served), stranger.role.served) == (1, [])

    friend.role._tamper = flipped
    mirror.fetch(block(5, "experts-000.safetensors"))
    assert sum(extent.size for extent in stranger.role.served) == 7 * MIB
