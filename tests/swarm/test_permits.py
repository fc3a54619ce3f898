import pytest

from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.swarm.peers.permits import Permits

A, B, C = (bytes([n]) * 32 for n in (0xAA, 0xBB, 0xCC))


def test_without_a_list_every_peer_may_compute(tmp_path):
    assert A in Permits(Settings(tmp_path))


def test_a_list_is_keys_with_commas_or_a_file_as_people_edit_it(tmp_path):
    file = tmp_path / "friends"
    file.write_bytes(f"\ufeff# ours\r\n\r\n{A.hex().upper()}  # Ada\r\n\t{B.hex()}".encode())
    for spec in (f"{A.hex()}, {B.hex().upper()}", str(file)):
        permits = Permits(Settings(tmp_path, trusted_peers=spec))
        assert [key in permits for key in (A, B, C)] == [True, True, False]


@pytest.mark.parametrize(
    ("text", "cause"), [("# nobody yet\n", "lists no peer"), (f"{A.hex()}\nada\n", "line 2")]
)
def test_a_bad_list_never_means_trust_everybody(tmp_path, text, cause):
    (tmp_path / "friends").write_text(text)
    with pytest.raises(BadInput, match=cause):
        Permits(Settings(tmp_path, trusted_peers=str(tmp_path / "friends")))


@pytest.mark.parametrize("spec", [A.hex()[:-1], ",", "/no/such/file"])
def test_a_mistyped_list_is_refused(tmp_path, spec):
    with pytest.raises(BadInput):
        Permits(Settings(tmp_path, trusted_peers=spec))


def test_a_list_is_refused_when_no_key_can_be_proved(tmp_path):
    with pytest.raises(BadInput, match="LUMABRI_ENCRYPT"):
        Permits(Settings(tmp_path, trusted_peers=A.hex(), encrypt=False))


def test_a_ban_outlasts_the_run_and_beats_trust(tmp_path):
    settings = Settings(tmp_path, trusted_peers=f"{A.hex()},{B.hex()},{C.hex()}")
    Permits(settings).ban(A)
    path = tmp_path / "banned_peers"
    path.write_text(path.read_text() + "# an editor left no newline here")
    Permits(settings).ban(B)
    assert [key in Permits(settings) for key in (A, B, C)] == [False, False, True]


def test_a_file_may_have_a_name_that_looks_like_hex(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2026").write_text(A.hex())
    assert Permits(Settings(tmp_path, trusted_peers="2026")).trusted == {A}
