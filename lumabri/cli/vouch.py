"""`lumabri vouch`: which peers the operator answers for."""

import click

from lumabri.disk import disk_errors, locked
from lumabri.errors import BadInput
from lumabri.rpc.credentials import own_invitations
from lumabri.settings import Settings
from lumabri.trust.identity import load_identity
from lumabri.trust.keys import parse_public
from lumabri.trust.roster import SavedRosters
from lumabri.trust.vouched import Vouched


@click.command()
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@click.option("--all", "everyone", is_flag=True, help="Everyone with the invitation, from now on.")
@click.option("--undo", is_flag=True, help="Stop vouching for these, or with --all for any.")
def command(keys: tuple[str, ...], everyone: bool, undo: bool) -> None:
    """Vouch for peers, so that chatters only sample their results. Run it on the origin.

    A KEY is what `lumabri peer-key` prints on that peer. With no arguments, list them.
    """
    settings = Settings.load()
    words = " ".join(keys).replace(",", " ").split()
    peers = frozenset(parse_public(word, f"KEY {n}") for n, word in enumerate(words, start=1))
    if (undo or keys) and not peers and not everyone:
        raise BadInput("no peer is named; give what `lumabri peer-key` prints there, or --all")
    if peers or everyone:
        _check_home(settings, needs_members=everyone and not undo)
        with disk_errors(settings.home), locked(settings.home):
            change = _without if undo else _with
            change(Vouched.load(settings.home), peers, everyone).save(settings.home)
    vouched = Vouched.load(settings.home)
    click.echo(_summary(vouched), err=True)
    for line in vouched.lines():
        click.echo(line)


def _with(vouched: Vouched, peers: frozenset[bytes], everyone: bool) -> Vouched:
    return Vouched(vouched.peers | peers, vouched.all_members or everyone)


def _without(vouched: Vouched, peers: frozenset[bytes], everyone: bool) -> Vouched:
    if everyone:
        return Vouched()
    if vouched.all_members:
        raise BadInput(
            "every member is vouched for; run `lumabri vouch --undo --all`, "
            "and then vouch for the others by key"
        )
    if unknown := peers - vouched.peers:
        raise BadInput(f"{min(unknown).hex()} is not vouched for; `lumabri vouch` lists who is")
    return Vouched(vouched.peers - peers)


def _check_home(settings: Settings, needs_members: bool) -> None:
    """An origin signs a roster as it starts, so a home without one serves no model."""
    if not SavedRosters(settings.home).latest(load_identity(settings).public):
        raise BadInput(
            f"no origin has run from {settings.home}; vouch on the machine that runs "
            "`lumabri serve --model`, with the same LUMABRI_HOME, once that has started"
        )
    if needs_members and any(not invitation.token for invitation in own_invitations(settings)):
        raise BadInput(
            "anyone can join an open swarm; vouch for each peer by its key, "
            "or restart the origin without --open"
        )


def _summary(vouched: Vouched) -> str:
    if vouched.all_members:
        return "This origin vouches for every machine that has the invitation, now or later."
    if vouched.peers:
        return f"This origin vouches for {len(vouched.peers)} other peer(s)."
    return "This origin vouches for no other peer."
