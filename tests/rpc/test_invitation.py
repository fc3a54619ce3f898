import os
import shlex
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lumabri.errors import BadInput
from lumabri.rpc.address import Address
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.invitation import Invitation, parse_trackers
from lumabri.settings import Settings

PIN, OPERATOR = b"\xab" * 32, b"\xcd" * 32
PRIVATE = Invitation(Address("origin", 7300), PIN, OPERATOR, "s3cret, #/with odd parts")
KEYS = st.none() | st.binary(min_size=32, max_size=32)
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(
    st.sampled_from(["origin", "10.0.0.5", "::1"]),
    KEYS,
    KEYS,
    st.none() | st.text(min_size=1),
    KEYS,
)
def test_round_trip(host, pin, operator_key, token, origin_key):
    invitation = Invitation(Address(host, 7400), pin, operator_key, token, origin_key)
    assert parse_trackers(invitation.line()) == (invitation,)
    assert shlex.split(invitation.line()) == [invitation.line()]


@seeded
@given(st.integers(0, 200), st.integers(0, 9), st.text(max_size=4))
def test_a_mangled_line_is_read_or_refused_and_never_quoted(start, length, noise):
    line = PRIVATE.line()
    with suppress(BadInput):
        assert parse_trackers(line[:start] + noise + line[start + length :])
    with pytest.raises(BadInput) as refusal:
        parse_trackers(line[: start % 150] + "/ /" + line[start % 150 :])
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("copied", ['"{}"', "<{}>", "`{}`", "invitation: {}"])
def test_a_line_as_people_copy_it(copied):
    assert parse_trackers(copied.format(PRIVATE.line())) == (PRIVATE,)


def test_a_token_that_is_not_utf8():
    invitation = Invitation(Address("origin", 1), token=os.fsdecode(b"caf\xe9"))
    assert parse_trackers(invitation.line()) == (invitation,)


@pytest.mark.parametrize(("text", "words"), [("a\nb:c", "line 2: that is"), ("# a", "lists no")])
def test_a_bad_file_is_named(tmp_path, text, words):
    (path := tmp_path / "trackers").write_text(text)
    with pytest.raises(BadInput, match=f"trackers,? {words}"):
        parse_trackers(f"@{path}")


def test_a_file_of_trackers_as_editors_save_it(tmp_path):
    shouted = Invitation(Address("other", 1), PIN).line().upper()
    path = tmp_path / "trackers"
    path.write_bytes(f"\ufeff# ours\r\n\r\n{PRIVATE.line()}  # main\r\n{shouted}\r\n::1".encode())
    assert parse_trackers(f"@{path}") == (
        PRIVATE,
        Invitation(Address("other", 1), PIN),
        Invitation(Address("::1", 7300)),
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no tracker"),
        (PRIVATE.line()[:100], "cut short"),
        (f"origin,{PRIVATE.line()}", "listed twice"),
        (f"lumabri://other/-/-/another,{PRIVATE.line()}", "different tokens"),
        (",".join("abcdefghi"), "at most 8"),
        ("./invitation", "@FILE"),
        ("@/nonexistent", "cannot read"),
    ],
)
def test_bad_lists(text, words):
    with pytest.raises(BadInput, match=words):
        parse_trackers(text)


def test_an_invitation_fills_in_settings_but_leaves_the_users_ring(tmp_path):
    filled = accept_invitations(Settings(tmp_path, tracker=PRIVATE.line(), token="stale"))
    assert (filled.token, filled.pubkey) == (PRIVATE.token, OPERATOR.hex())
    assert "s3cret" not in repr(filled) + repr(PRIVATE)
    own = Settings(tmp_path, tracker=PRIVATE.line(), pubkey="ring")
    assert accept_invitations(own).pubkey == "ring"
