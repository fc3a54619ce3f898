"""Which swarm: the last one, one on this network, one that is typed, or a new one."""

import enum
from dataclasses import dataclass

import click
from rich.console import Console

from lumabri.cli.guide.questions import ask, picked, say, show_menu
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.pairing.client import pair
from lumabri.pairing.code import read_code
from lumabri.pairing.discovery import lan_hosts, look_for_codes
from lumabri.rpc.address import Address
from lumabri.rpc.credentials import invitation_path
from lumabri.rpc.invitation import parse_trackers
from lumabri.rpc.status import Denied
from lumabri.settings import Settings, typed_path
from lumabri.terminal import inert
from lumabri.trust.identity import is_serving


class Way(enum.Enum):
    STAY = enum.auto()  # with the swarm of the settings
    TYPED = enum.auto()
    PAIRED = enum.auto()
    MAKE = enum.auto()
    RESTART = enum.auto()  # the swarm that was made here
    RESTART_WITH_CODE = enum.auto()
    SERVED_HERE = enum.auto()  # by a server that is running already
    LOOK = enum.auto()


@dataclass(frozen=True)
class SwarmChoice:
    """`tracker` is set for a swarm that was typed or paired with."""

    way: Way
    tracker: str | None = None


def own_tracker(settings: Settings) -> str:
    """The `tracker` that stands for this home's swarm, whatever its address and keys become."""
    return f"@{invitation_path(settings)}"


def last_swarm(settings: Settings) -> SwarmChoice:
    """What Enter would choose."""
    return SwarmChoice(next((way for _, way in _known_swarms(settings)), Way.STAY))


def ask_swarm(settings: Settings) -> SwarmChoice:
    """Only a machine that knows no swarm looks for one without being asked to."""
    known = _known_swarms(settings)
    if not known:
        say("Welcome to Lumabri. To try it on this machine alone, run `lumabri demo`.")
    found = [] if known else _look(settings)
    while True:
        entries: list[tuple[str, Way | Address]] = []
        entries += [(f"Join the swarm at {_place(address, found)}", address) for address in found]
        entries += known
        if not is_serving(settings):
            entries.append(("Make a new swarm, which other machines can join", Way.MAKE))
        if lan_hosts(settings):
            entries.append(("Look for a swarm on this network", Way.LOOK))
        answer = _pick(entries)
        if answer is Way.LOOK:
            found = _look(settings)
        elif isinstance(answer, Way):
            return SwarmChoice(answer)
        elif isinstance(answer, str):
            is_known = answer == _addresses(settings.tracker)  # It must not lose its invitation.
            return SwarmChoice(Way.STAY) if is_known else SwarmChoice(Way.TYPED, answer)
        elif tracker := _ask_code(settings, answer):
            return SwarmChoice(Way.PAIRED, tracker)
        else:
            found = _look(settings)


def _known_swarms(settings: Settings) -> list[tuple[str, Way]]:
    """The one that was used last comes first."""
    own: list[tuple[str, Way]] = []
    is_own = settings.tracker == own_tracker(settings)
    if is_serving(settings):
        if invitation_path(settings).exists():
            own = [("Chat with the swarm that runs on this machine", Way.SERVED_HERE)]
    elif settings.origin_flags:
        own = [("Start this machine's swarm", Way.RESTART)]
        if lan_hosts(settings):
            own.append(("Start it, and let another machine join", Way.RESTART_WITH_CODE))
    if (own and is_own) or not (addresses := _addresses(settings.tracker)):
        return own
    return [(f"Go on with the swarm at {addresses}", Way.STAY), *own]


def _look(settings: Settings) -> list[Address]:
    if not lan_hosts(settings):
        return []
    try:
        with Console(stderr=True).status("Looking for swarms", spinner_style="cyan"):
            found = look_for_codes(settings)
    except Unavailable as error:
        say(f"error: {error}")
        return []
    if not found:
        click.echo()
        say(
            "No swarm on this network is showing a code. To join one that exists, "
            "run `lumabri invite --code` on its origin, and look again."
        )
    return found


def _pick(entries: list[tuple[str, Way | Address]]) -> Way | Address | str:
    def check(text: str) -> Way | Address | str:
        if (index := picked(text, len(entries))) is not None:
            return entries[index][1]
        parse_trackers(text)
        return f"@{typed_path(text[1:]).absolute()}" if text.startswith("@") else text

    show_menu([text for text, _ in entries])
    return ask("Swarm (a number, an address or an invitation)", "1" if entries else None, check)


def _ask_code(settings: Settings, address: Address) -> str | None:
    """The invitation, or `None` if the user gives up or the code is no longer good."""
    click.echo()
    while digits := ask("Code (or Enter to go back)", "", lambda text: text and read_code(text)):
        try:
            return pair(settings, address, digits)
        except LumabriError as error:
            click.echo(f"error: {inert(str(error))}")
            if not isinstance(error, Denied):
                break
    return None


def _place(address: Address, found: list[Address]) -> str:
    is_alone = sum(other.host == address.host for other in found) == 1
    return address.host if is_alone else str(address)


def _addresses(trackers: str | None) -> str | None:
    """An invitation may hold a token, which is not for the screen."""
    try:
        return ",".join(str(invitation.address) for invitation in parse_trackers(trackers))
    except BadInput:
        return None
