"""`lumabri vouch` on a running origin, as a chatter comes to see it."""

from contextlib import contextmanager

import pytest

from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.standing import Standing, Standings
from lumabri.swarm.weights.versions import Trust
from lumabri.trust.vouched import Vouched
from tests.support.swarm import Swarm, wait_until

VOUCHED, MEMBER, STRANGER, _ = Standing


@pytest.fixture
def swarm(tmp_path):
    with Swarm(tmp_path / "swarm", defaults=True) as swarm:
        yield swarm


@contextmanager
def chatter(swarm, tracker):
    """Yields a function that gives a server's standing now."""
    with Directory(Settings(swarm.new_home(), tracker=tracker)) as directory:
        version = Trust(directory, directory.settings).choose(None)
        standings = Standings(directory, version)
        yield lambda server: next(
            standings.of(peer) for peer in directory.peers(version.name) if peer.key == server.key
        )


def test_a_household_vouches_once_and_can_take_it_back(swarm, pack_dir):
    origin = swarm.serve("--model", pack_dir)

    def vouch(*words, status=0, home=origin.home):
        result = swarm.run("vouch", *words, home=home)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout.split()

    assert vouch("--all") == ["all"]
    donor = swarm.serve("--join", origin.invitation, "--hold", "auto")
    assert "no origin has run" in vouch("--all", status=1, home=donor.home)
    with chatter(swarm, origin.invitation) as standing:
        wait_until(lambda: standing(donor) is VOUCHED)
        assert "--undo --all" in vouch("--undo", donor.key.hex(), status=1)
        assert vouch("--undo", "--all") == []
        wait_until(lambda: standing(donor) is MEMBER)
        assert vouch(donor.key.hex().upper()) == vouch() == [donor.key.hex()]
        wait_until(lambda: standing(donor) is VOUCHED)
        assert vouch("--undo", donor.key.hex()) == []
        wait_until(lambda: standing(donor) is MEMBER)
        assert standing(origin) is VOUCHED

    (origin.home / "vouched_peers").write_text("format 1\nada\n")
    wait_until(lambda: "vouching for the same peers as before" in origin.log())


def test_an_open_swarm_vouches_by_key_alone(swarm, pack_dir):
    tracker = swarm.serve("--tracker-only", "--open")
    origin = swarm.serve("--join", tracker.address, "--model", pack_dir)
    donor = swarm.serve("--join", tracker.address, "--hold", "auto")
    assert f"/{tracker.key.hex()}+{origin.key.hex()}/" in origin.invitation
    assert "open swarm" in swarm.run("vouch", "--all", home=origin.home).stderr
    with chatter(swarm, tracker.address) as standing:
        assert (standing(origin), standing(donor)) == (VOUCHED, STRANGER)
        swarm.run("vouch", donor.key.hex(), home=origin.home)
        wait_until(lambda: standing(donor) is VOUCHED)


def test_the_file_as_editors_save_it_and_its_format(tmp_path):
    path = tmp_path / "vouched_peers"
    path.write_bytes(f"\ufeff# ours\r\nFormat  1\r\n\r\nALL\r\n {'AB' * 32} # Ada".encode())
    assert Vouched.load(tmp_path) == Vouched(frozenset([b"\xab" * 32]), all_members=True)
    path.write_text("format 2\nall\n")
    with pytest.raises(BadInput, match="upgrade lumabri"):
        Vouched.load(tmp_path)
