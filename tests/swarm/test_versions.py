"""Whose version a client takes."""

from dataclasses import replace

import pytest

from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.versions import list_models
from lumabri.tracker.leases import Leases
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version
from tests.support.files import read_all
from tests.support.maintainers import Market, Stall

OLD, NEW, STRANGER = (SecretKey.generate() for _ in range(3))


def ring(*keys):
    return ",".join(key.public.hex() for key in keys)


@pytest.fixture
def market(tmp_path):
    def offer(key, serial, text, name="model"):
        (tmp_path / text).mkdir(exist_ok=True)
        (tmp_path / text / "file").write_text(text)
        folder = market.folder(tmp_path / text)
        return market.serve(Stall(folder, Version.sign(key, name, folder.root, serial)))

    def read(home="chatter", **options):
        return read_all(market.open(home=home, **options))["file"].decode()

    with Market(tmp_path) as market:
        market.offer, market.read = offer, read
        yield market


def test_the_first_key_is_trusted_aloud_and_remembered(market, caplog):
    origin = market.offer(OLD, 1, "genuine")
    market.offer(STRANGER, 99, "forged")
    assert market.read() == "genuine"
    assert f"trusting operator key {OLD.public.hex()}" in caplog.text
    assert f"key {STRANGER.public.hex()} publishes other files as model" in caplog.text

    caplog.clear()
    origin.close()
    assert market.read() == market.read(name=None) == "genuine"
    assert "trusting" not in caplog.text
    assert "another signer" in caplog.text


def test_an_older_serial_never_displaces_a_newer(market):
    market.offer(OLD, 1, "one")
    assert market.read() == "one"
    second = market.offer(OLD, 2, "two")
    assert market.read() == "two"
    second.close()
    market.offer(OLD, 2, "same serial")
    assert market.read() == "two"


def test_an_older_key_never_displaces_a_newer(market):
    market.offer(OLD, 5, "old")
    second = market.offer(NEW, 1, "new")
    assert market.read(home="behind", pubkey=ring(OLD)) == "old"
    assert market.read(pubkey=ring(OLD, NEW)) == "new"
    second.close()
    market.offer(OLD, 2**63, "stolen key")
    assert market.read(pubkey=ring(OLD, NEW)) == market.read() == "new"


def test_a_key_outside_the_ring_is_refused_even_if_once_trusted(market, tmp_path):
    market.offer(OLD, 1, "old")
    assert market.read() == "old"
    for home in ("chatter", "fresh"):
        for name in ("model", None):
            with pytest.raises(BadInput, match=f"no key that you trust.*{OLD.public.hex()}"):
                market.read(home=home, name=name, pubkey=ring(NEW))
    assert {path.name for path in (tmp_path / "fresh").iterdir()} <= {"known_hosts", "known_peers"}


def test_a_wrong_signature_from_a_lying_tracker_is_refused(market, tmp_path, monkeypatch):
    genuine = market.offer(OLD, 1, "one").role.holdings()[0].version
    monkeypatch.setattr(Leases, "versions", lambda self: [replace(genuine, serial=2)])
    for pubkey in (None, ring(OLD)):
        with pytest.raises(LumabriError, match="no model"):
            market.read(pubkey=pubkey)
    assert {path.name for path in (tmp_path / "chatter").iterdir()} <= {
        "known_hosts",
        "known_peers",
    }


def test_choosing_among_models(market):
    with pytest.raises(Unavailable, match="no model yet"):
        market.read(name=None)
    market.offer(OLD, 1, "one", name="a")
    assert market.read(name=None) == "one"
    market.offer(STRANGER, 1, "two", name="b")
    assert (
        market.read(name=None) == market.read(home="ringed", name=None, pubkey=ring(OLD)) == "one"
    )
    with pytest.raises(BadInput, match="several models: a, b; name one"):
        market.read(home="fresh", name=None)
    with pytest.raises(Unavailable, match="no model c; it offers a, b"):
        market.read(name="c")
    with pytest.raises(BadInput, match="not a model name"):
        market.read(name="../a")
    with Directory(market.settings(pubkey=ring(STRANGER))) as directory:
        assert list_models(directory) == ["b"]


def test_an_edited_list_of_operators_reads_the_same(market, tmp_path):
    market.offer(STRANGER, 1, "forged")
    market.offer(OLD, 1, "genuine")
    (tmp_path / "chatter").mkdir()
    line = (
        f"\ufeff# mine\r\n\r\n{market.tracker.tracker}\tmodel {OLD.public.hex().upper()} # ok\r\n"
    )
    (tmp_path / "chatter/known_operators").write_bytes(line.encode())
    assert market.read() == "genuine"
