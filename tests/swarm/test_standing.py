"""Whom a chatter trusts, whatever a tracker lists."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from lumabri.errors import BadInput
from lumabri.rpc.access import membership_proof, token_proof
from lumabri.rpc.invitation import Invitation
from lumabri.settings import Settings
from lumabri.swarm.peers.standing import Standing, Standings
from lumabri.tracker.holdings import Offer
from lumabri.trust.keys import SecretKey
from lumabri.trust.roster import SavedRosters
from tests.support.nodes import OPERATOR, holding, register, version

VOUCHED, MEMBER, STRANGER, UNLISTED = Standing
ORIGIN, ADA, BOB = (SecretKey.generate() for _ in range(3))

pytestmark = pytest.mark.usefixtures("long_leases")


class Listed:
    """A real tracker, on which the test registers whatever it likes."""

    def __init__(self, nodes, home, **fields):
        self.nodes, self.fields = nodes, fields
        self.tracker = nodes.tracker(**fields)
        self.link = nodes.link(self.tracker, **fields)
        self.settings = Settings(home, **fields)

    def add(self, key, **claims):
        claims = {"membership": membership_proof(self.settings, key.public)} | claims
        assert register(self.link, key, Offer(files=(holding(),), **claims)).accepted

    def roster(self, *peers, origin=ORIGIN, everyone=False, operators=()):
        proof = membership_proof(self.settings, origin.public) if everyone else b""
        keys = [peer.public for peer in peers]
        return SavedRosters(self.settings.home).sign_next(origin, keys, proof, operators)

    def chatter(self, invited=ORIGIN, **fields):
        """A function that gives the standings of some keys, as they are now."""
        invitation = Invitation(self.tracker.tracker, origin_key=invited and invited.public)
        directory = self.nodes.directory(invitation.line(), **self.fields | fields)
        standings = Standings(directory, version())

        def ask(*keys):
            directory.refresh("tiny")
            peers = {peer.key: peer for peer in directory.peers("tiny")}
            return [standings.of(peers[key.public]) for key in keys]

        return ask


@pytest.fixture
def public(nodes, tmp_path):
    return Listed(nodes, tmp_path / "origin")


@pytest.fixture
def private(nodes, tmp_path):
    return Listed(nodes, tmp_path / "origin", token="secret")


def test_an_open_swarm_has_an_origin_and_strangers(public):
    public.add(ORIGIN)
    public.add(ADA)
    assert public.chatter()(ORIGIN, ADA) == [VOUCHED, STRANGER]
    assert public.chatter(trusted_peers="Anyone")(ORIGIN, ADA) == [VOUCHED, MEMBER]
    assert public.chatter(invited=None)(ORIGIN, ADA) == [STRANGER, STRANGER]


def test_having_a_token_does_not_make_an_open_swarm_private(public):
    public.add(ADA)
    assert public.chatter(token="for another swarm")(ADA) == [STRANGER]


def test_membership_is_proved_for_one_key(private):
    private.add(ADA)
    assert private.chatter()(ADA) == [MEMBER]
    for proof in (
        b"",
        membership_proof(private.settings, ADA.public),
        membership_proof(replace(private.settings, token="guess"), BOB.public),
        bytes.fromhex(token_proof(private.settings, BOB.public)),  # what a caller would show it
    ):
        private.add(BOB, membership=proof)
        assert private.chatter()(BOB) == [STRANGER]


def test_the_operators_signature_names_the_origin(public):
    endorsed = public.roster(operators=[OPERATOR])
    public.add(ORIGIN, roster=endorsed)
    public.add(ADA, roster=public.roster(origin=ADA, operators=[ADA]))
    copied = replace(public.roster(origin=BOB), endorsements=endorsed.endorsements)
    public.add(BOB, roster=replace(copied, signature=BOB.sign("roster", copied.message())))
    assert public.chatter(invited=None)(ORIGIN, ADA, BOB) == [VOUCHED, STRANGER, STRANGER]


def test_a_tracker_that_the_inviter_only_joined_is_not_vouched_for(public):
    tracker = SecretKey.load(public.tracker._settings.home / "peer.key")
    public.add(tracker)
    for origin_key, standing in ((None, VOUCHED), (ORIGIN.public, STRANGER)):
        line = Invitation(public.tracker.tracker, tracker.public, origin_key=origin_key).line()
        with closing(public.nodes.directory(line)) as directory:
            assert Standings(directory, version()).of(*directory.peers("tiny")) is standing


def test_a_roster_cannot_be_altered_or_signed_by_a_member(private):
    private.add(BOB)
    private.add(ADA, roster=private.roster(BOB, origin=ADA, everyone=True))
    genuine = private.roster(ADA)
    for change in (
        {"peers": (BOB.public,)},
        {"peers": (ADA.public + BOB.public,)},
        {"all_members": membership_proof(private.settings, ORIGIN.public)},
        {"serial": genuine.serial + 1},
    ):
        private.add(ORIGIN, roster=replace(genuine, **change))
        assert private.chatter()(ADA, BOB) == [MEMBER, MEMBER]
    private.add(ORIGIN, roster=genuine)
    assert private.chatter()(ADA, BOB) == [VOUCHED, MEMBER]


def test_a_roster_outlasts_its_origin_and_is_never_turned_back(private, tmp_path):
    def restarted():
        return private.chatter(invited=None, home=tmp_path / "chatter")

    private.add(ADA)
    private.add(BOB)
    private.add(ORIGIN, roster=(old := private.roster(ADA, operators=[OPERATOR])))
    running = restarted()
    assert running(ADA, BOB) == [VOUCHED, MEMBER]
    private.add(ORIGIN, roster=private.roster(BOB, operators=[OPERATOR]))
    assert running(ADA, BOB) == [MEMBER, VOUCHED]
    for roster in (old, None):
        private.add(ORIGIN, roster=roster)
        assert running(ADA, BOB) == restarted()(ADA, BOB) == [MEMBER, VOUCHED]


@pytest.mark.parametrize("everyone", [True, False])
@pytest.mark.parametrize("inviter", ["old", "new", "nobody"])
def test_a_vouch_is_withdrawn_after_the_origin_changes_its_key(
    private, nodes, tmp_path, everyone, inviter
):
    new_key, home = SecretKey.generate(), tmp_path / "chatter"
    old = private.roster(*[ADA] * (not everyone), everyone=everyone, operators=[OPERATOR])
    private.add(ORIGIN, roster=old)
    private.add(ADA)
    assert private.chatter(home=home)(ADA) == [VOUCHED]

    restarted = Listed(nodes, private.settings.home, token="secret" if everyone else "new")
    restarted.add(new_key, roster=restarted.roster(origin=new_key, operators=[OPERATOR]))
    invited = {"old": ORIGIN, "new": new_key, "nobody": None}[inviter]
    for replayed in (None, old):
        restarted.add(ADA, roster=replayed)
        assert restarted.chatter(invited, home=home)(new_key, ADA) == [VOUCHED, MEMBER]


def test_the_inviters_roster_stands_beside_a_newer_one(private):
    other = SecretKey.generate()
    private.add(ORIGIN, roster=private.roster(ADA, operators=[OPERATOR]))
    private.add(other, roster=private.roster(BOB, origin=other, operators=[OPERATOR]))
    private.add(ADA)
    private.add(BOB)
    assert private.chatter()(ADA, BOB) == [VOUCHED, VOUCHED]
    assert private.chatter(invited=None)(ORIGIN, ADA, BOB) == [VOUCHED, MEMBER, VOUCHED]


def test_an_origin_that_returns_to_a_key_signs_the_newest_roster(private):
    first = private.roster(operators=[OPERATOR])
    assert private.roster(operators=[OPERATOR]) == first
    between = private.roster(ADA, origin=BOB, operators=[OPERATOR])
    assert first.serial < between.serial < private.roster(operators=[OPERATOR]).serial


def test_vouching_for_all_covers_the_members_of_that_swarm_alone(private, nodes, tmp_path):
    private.add(ORIGIN, roster=(roster := private.roster(everyone=True)))
    private.add(ADA)
    private.add(BOB, membership=b"")
    assert private.chatter()(ADA, BOB) == [VOUCHED, STRANGER]
    other = Listed(nodes, tmp_path / "other", token="another")
    other.add(ORIGIN, roster=roster)
    other.add(ADA)
    assert other.chatter()(ADA) == [MEMBER]


def test_without_tls_a_key_proves_nothing(nodes, tmp_path):
    clear = Listed(nodes, tmp_path / "origin", token="secret", encrypt=False)
    clear.add(ORIGIN, roster=clear.roster(ADA, operators=[OPERATOR]))
    clear.add(ADA)
    assert clear.chatter()(ORIGIN, ADA) == [STRANGER, STRANGER]
    assert clear.chatter(trusted_peers="anyone")(ORIGIN, ADA) == [MEMBER, MEMBER]
    with pytest.raises(BadInput, match="LUMABRI_ENCRYPT"):
        clear.chatter(trusted_peers=ADA.public.hex())


def test_the_users_list_outranks_the_origin(private, tmp_path):
    private.add(ORIGIN, roster=private.roster(BOB, everyone=True))
    private.add(ADA)
    private.add(BOB)
    file = tmp_path / "friends"
    file.write_bytes(f"\ufeff# ours\r\n\r\n\t{ADA.public.hex().upper()}  # Ada".encode())
    for spec in (f"{ADA.public.hex()}, {'0' * 64}", str(file)):
        standings = private.chatter(trusted_peers=spec)(ORIGIN, ADA, BOB)
        assert standings == [UNLISTED, VOUCHED, UNLISTED]


def test_an_empty_list_is_an_error_wherever_it_is_given(public, tmp_path):
    (tmp_path / "nobody").write_text("# nobody yet\n")
    (tmp_path / "config").write_text("trusted_peers=\n")
    assert Settings.load({}, home=tmp_path / "new").trusted_peers is None
    for spec in (
        [],
        " , ",
        str(tmp_path / "nobody"),
        Settings.load({}, home=tmp_path).trusted_peers,
        Settings.load({}, home=tmp_path / "new", trusted_peers="").trusted_peers,
        Settings.load({"LUMABRI_TRUSTED_PEERS": " "}, home=tmp_path / "new").trusted_peers,
    ):
        with pytest.raises(BadInput, match="lists no peer"):
            public.chatter(trusted_peers=spec)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format": 2}, "upgrade"), ({"peers": ["00" * 32]}, "damaged"), ({"serial": []}, "damaged")],
)
def test_a_saved_roster_that_was_changed_is_refused(public, change, words):
    public.roster(ADA)
    path = public.settings.home / "rosters" / ORIGIN.public.hex()
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(BadInput, match=words):
        public.chatter(home=public.settings.home)
