from lumabri.swarm.peers.bans import Bans
from lumabri.tracker.holdings import Service

A, B, C = (bytes([n]) * 32 for n in (0xAA, 0xBB, 0xCC))


def test_a_ban_for_a_wrong_result_outlasts_the_run(tmp_path):
    Bans(tmp_path).add(A, Service.EXECUTOR)
    path = tmp_path / "banned_peers"
    path.write_text(path.read_text() + "# an editor left no newline here")
    Bans(tmp_path).add(B, Service.EXECUTOR)
    assert [Bans(tmp_path).has(key, Service.EXECUTOR) for key in (A, B, C)] == [True, True, False]


def test_a_ban_for_wrong_bytes_is_for_bytes_and_for_this_run(tmp_path):
    bans = Bans(tmp_path)
    bans.add(A, Service.MAINTAINER)
    assert [bans.has(A, service) for service in Service] == [True, False]
    assert not Bans(tmp_path).has(A, Service.MAINTAINER)
