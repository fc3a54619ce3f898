"""Mangled invitations are refused with a reason, or read as something that can be written again.

Nothing here is resolved or dialled. The parser is Python, so no sanitizer would see anything.
"""

import shlex

import pytest

from lumabri.errors import BadInput
from lumabri.rpc.access import token_proof
from lumabri.rpc.address import Address
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.invitation import Invitation, parse_trackers
from lumabri.settings import Settings
from tests.fuzz.mutation import SECONDS, rounds, spliced

KEY, TOKEN = bytes(range(32)), "s3cret t0ken/é"
LINES = [
    Invitation(Address("origin", 7300), KEY, KEY[::-1], TOKEN).line(),
    Invitation(Address("::1", 1), None, None, TOKEN).line(),
    Invitation(Address("127.0.0.1", 65535), KEY).line().upper(),
    "origin:7400,[::ffff:127.0.0.1]:80 ::1",
]
# Python reads a byte of a variable or an argument that is not UTF-8 as a lone surrogate.
NOISE = [
    *"/:[]%@,-.# \t\r\n\0\x1b\\'\"0fZé٣İKſ\u202e\ufeff\udcff",
    "%ff",
    "%00",
    "::",
    "//",
    "99999",
]
NOISE += ["lumabri://", "%lo", "a" * 5000]


@pytest.mark.timeout(300 + SECONDS)
def test_invitation(outcomes, tmp_path):
    for dice in rounds(10_000):
        text = ",".join(dice.choices(LINES, k=dice.choice([1, 1, 1, 2])))
        for _ in range(dice.choice([1, 1, 2, 5])):
            text = spliced(dice, text, dice.choice(NOISE))
        if text.strip().startswith("@"):  # it would name a file that is not ours
            continue
        if dice.random() < 0.05:
            (tmp_path / "trackers").write_bytes(text.encode(errors="surrogateescape"))
            text = f"@{tmp_path / 'trackers'}"
        invitations, refusal = (), ""
        try:
            invitations = parse_trackers(text)
            token_proof(accept_invitations(Settings(tmp_path, tracker=text)), KEY)
        except BadInput as error:
            refusal = str(error)
        assert "s3cret%20" not in refusal.lower(), text
        assert refusal.isprintable(), text
        for invitation in invitations:
            assert parse_trackers(line := invitation.line()) == (invitation,), text
            assert shlex.split(line) == [line]
        outcomes[not refusal] += 1
