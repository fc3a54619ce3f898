from contextlib import closing

import pytest

from lumabri.bitset import Bitset
from lumabri.errors import BadInput
from lumabri.limits import MIB
from lumabri.peer.donor_disk import DONOR_USER
from lumabri.peer.files import disk_donor
from lumabri.settings import Settings
from lumabri.store.cache import Cache
from lumabri.store.sparse import DURABLE, WRITTEN
from lumabri.swarm.weights import maintainers
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version
from tests.support.files import disk_usage, flip_bit, read_all, write_files
from tests.support.maintainers import Market, Stall
from tests.support.swarm import wait_until

pytestmark = pytest.mark.system

SIZES = {"config": 10, "empty": 0, "weights": 15 * MIB}
KEY = SecretKey.generate()


@pytest.fixture
def market(tmp_path):
    def origin(serial=1, key=KEY, **options):
        folder = market.folder(market.path)
        version = Version.sign(key, "model", folder.root, serial)
        return market.serve(Stall(folder, version, **options))

    with Market(tmp_path) as market:
        market.path, market.origin = tmp_path / "model", origin
        market.contents = write_files(market.path, SIZES)
        yield market


def held(node):
    return node.role.holdings()[0].held


def test_small_donors_share_one_file_between_them(market, tmp_path):
    origin = market.origin()
    donors = [market.donate(7 * MIB, home=f"donor{n}") for n in range(3)]
    assert all(len(held(donor)) >= 6 for donor in donors)
    assert len(origin.role.served) == 16
    assert all(disk_usage(tmp_path / f"donor{n}/donated") <= 7 * MIB for n in range(3))
    origin.close()
    assert read_all(market.open()) == market.contents


def test_a_restart_resumes_and_a_lowered_quota_is_kept(market, tmp_path):
    origin = market.origin()
    market.donate(7 * MIB, home="donor").close()
    market.donate(17 * MIB, home="donor").close()
    assert len(origin.role.served) == 16

    smaller = market.donate(4 * MIB, home="donor")
    assert disk_usage(tmp_path / "donor/donated") <= 4 * MIB
    assert held(smaller) == Bitset.below(4)


def test_what_a_crash_left_unmarked_does_not_break_the_quota(market, tmp_path):
    first = market.origin(held=range(8))
    market.donate(7 * MIB, home="donor").close()
    first.close()
    table = next(tmp_path.glob("donor/donated/v1/*/present"))
    table.write_bytes(table.read_bytes().replace(DURABLE, WRITTEN))
    market.origin(held=range(8, 16))
    assert held(market.donate(7 * MIB, home="donor")) == Bitset(range(8, 14))
    assert disk_usage(tmp_path / "donor/donated") <= 7 * MIB


def test_a_greedy_assignment_cannot_break_the_quota(market, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lumabri.tracker.service.assign_pieces",
        lambda holdings: dict.fromkeys(holdings, Bitset.below(99)),
    )
    market.origin()
    assert held(market.donate(5 * MIB, home="donor"))
    assert disk_usage(tmp_path / "donor/donated") <= 5 * MIB


def test_a_donor_that_never_fetches_its_share_holds_nobody_up(market, monkeypatch):
    monkeypatch.setattr(disk_donor, "_PATIENCE_S", 0.5)
    market.origin()
    market.origin(held=(), quota_bytes=99 * MIB, claimed=Bitset.below(4))
    assert held(market.donate(99 * MIB)) == Bitset.below(16)


def test_pieces_that_only_a_liar_offers_hold_nobody_up(market, monkeypatch):
    monkeypatch.setattr(maintainers, "CALL_PATIENCE_S", 0)
    market.origin(held=[0, 1], tamper=lambda data: bytes(len(data)))
    market.origin(held=Bitset(range(2, 16)))
    assert held(market.donate(99 * MIB)) == Bitset(range(2, 16))


def test_a_donor_checks_what_other_donors_send(market, caplog):
    origin = market.origin()
    market.origin(quota_bytes=99 * MIB, tamper=lambda data: bytes(len(data)))
    market.donate(99 * MIB)
    assert "dropped it" in caplog.text
    origin.close()
    assert read_all(market.open()) == market.contents


@pytest.mark.parametrize(("quota_mib", "most_downloads"), [(40, 1), (16, 16)])
def test_a_donor_follows_a_new_version_within_its_quota(
    market, tmp_path, quota_mib, most_downloads
):
    first = market.origin()
    donor = market.donate(quota_mib * MIB, home="donor")
    first.close()
    flip_bit(market.path / "weights", 3 * MIB)
    second = market.origin(serial=2)

    def followed():
        holding = donor.role.holdings()[0]
        return holding.version.serial == 2 and holding.held == Bitset.below(16)

    wait_until(followed)
    assert 1 <= len(second.role.served) <= most_downloads
    assert disk_usage(tmp_path / "donor/donated") <= quota_mib * MIB
    newest = second.role.holdings()[0].version.root.hex()
    wait_until(lambda: [p.name for p in (tmp_path / "donor/donated/v1").iterdir()] == [newest])


@pytest.mark.parametrize(
    ("signer", "serial", "is_kept"),
    [("same", 4, False), ("same", 6, True), ("earlier", 6, False), ("another", 4, True)],
)
def test_only_an_older_version_by_the_same_operator_is_dropped(
    market, tmp_path, signer, serial, is_kept
):
    keys = {"same": KEY, "earlier": SecretKey.generate(), "another": SecretKey.generate()}
    write_files(tmp_path / "other", {"weights": 10})
    other = market.folder(tmp_path / "other")
    folder = tmp_path / "donor/donated"
    with closing(Cache(Settings(tmp_path / "donor", cache=folder), DONOR_USER)) as cache:
        cache.open(Version.sign(keys[signer], "model", other.root, serial), other.manifest).close()
    market.origin(serial=5)
    ring = f"{keys['earlier'].public.hex()},{KEY.public.hex()}"
    assert held(market.donate(99 * MIB, home="donor", pubkey=ring)) == Bitset.below(16)
    assert (folder / "v1" / other.root.hex()).exists() == is_kept


def test_a_donor_drops_the_version_of_a_key_that_it_has_moved_on_from(market, tmp_path):
    new, ring = SecretKey.generate(), tmp_path / "ring"
    ring.write_text(KEY.public.hex())
    first = market.origin(serial=5)
    market.donate(99 * MIB, home="donor", pubkey=str(ring))
    first.close()
    flip_bit(market.path / "weights", 3 * MIB)
    ring.write_text(new.public.hex())
    newest = market.origin(key=new).role.holdings()[0].version.root.hex()
    wait_until(lambda: [p.name for p in (tmp_path / "donor/donated/v1").iterdir()] == [newest])


def test_a_running_donor_takes_a_new_ring_and_keeps_its_slice(market, tmp_path, caplog):
    new, ring = SecretKey.generate(), tmp_path / "ring"
    ring.write_text(KEY.public.hex())
    market.origin()
    donor = market.donate(99 * MIB, pubkey=str(ring))
    slice_ = donor.role._slice

    ring.write_text("a slip")
    wait_until(lambda: "keeping to the version in use" in caplog.text)
    ring.write_text(new.public.hex())
    resigned = market.origin(key=new).role.holdings()[0].version
    wait_until(lambda: donor.role.holdings()[0].version == resigned)
    assert donor.role._slice is slice_

    flip_bit(market.path / "weights", 0)
    second = market.origin(serial=2, key=new).role.holdings()[0].version
    wait_until(lambda: donor.role.holdings()[0].version == second)
    assert donor.role.ready()


def test_a_quota_below_one_piece_is_refused(market):
    market.origin()
    with pytest.raises(BadInput, match=r"give --donate at least 0\.002"):
        market.donate(MIB)
