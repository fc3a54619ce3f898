"""What a server prints for its operator and for scripts: its invitation, and that it is ready."""

import logging
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import click

from lumabri.disk import disk_errors, write_whole
from lumabri.peer.files.publisher import Publisher
from lumabri.peer.node import Node
from lumabri.peer.role import Role
from lumabri.rpc.address import Address, Scope, scope
from lumabri.rpc.credentials import invitation_path
from lumabri.rpc.invitation import LABEL, Invitation
from lumabri.settings import Settings
from lumabri.trust.ring import read_ring

log = logging.getLogger(__name__)

# Unlike an argument, a variable is never shown to the other users of the friend's machine.
_COMMANDS = """
A friend can paste this to chat:

  LUMABRI_TRACKER={invitation} lumabri chat

or this to lend spare RAM and cores:

  LUMABRI_TRACKER={invitation} lumabri serve --hold auto
"""


class Announcer:
    """`host` is this machine's own address, and `outside` the one that its operator gave."""

    def __init__(
        self,
        settings: Settings,
        node: Node,
        roles: Sequence[Role],
        host: str,
        outside: Address | None,
    ) -> None:
        self._settings, self._node, self._roles, self._host = settings, node, roles, host
        self._outside = outside or Address(host, 0)
        self._ring = read_ring(settings.pubkey)
        self._saved: list[Invitation] = []
        if node.tracker and not outside and scope(host) is Scope.PRIVATE:
            log.info("%s is a private address; to invite from outside, use --advertise", host)

    def invite(self) -> None:
        """Save and print the invitation if it is new, as when the operator's key is rotated."""
        invitations = self._invitations()
        if invitations == self._saved:
            return
        self._saved = invitations
        line = ",".join(invitation.line() for invitation in invitations)
        path = invitation_path(self._settings)
        with disk_errors(path):
            write_whole(path, f"{line}\n".encode(), mode=0o600)
        if sys.stdout.isatty():
            click.echo(f"{LABEL} {line}\n{_COMMANDS.format(invitation=shlex.quote(line))}")
        elif self._settings.token:  # what is not a terminal may be a log
            click.echo(f"{LABEL} it is secret, so it is only in {path}; `lumabri invite` prints it")
        else:
            click.echo(f"{LABEL} {line}")

    def ready(self, facts: Mapping[str, str]) -> None:
        """Print `ready`, and then `name=value` words."""
        node = self._node
        ports = {"tracker": node.tracker.port} if node.tracker else {}
        ports |= {service.name.lower(): port for service, port in node.ports.items()}
        words = {name: str(Address(self._host, port)) for name, port in ports.items()}
        if holdings := [holding for role in self._roles for holding in role.holdings()]:
            words["model"] = holdings[0].version.name
        words |= {**facts, "peer": node.key.hex()}
        click.echo(" ".join(["ready", *(f"{name}={value}" for name, value in words.items())]))

    def _invitations(self) -> list[Invitation]:
        """None for a donor, whose swarm is another's to invite to."""
        node, token = self._node, self._settings.token
        signers = [r.versions[0].operator_key for r in self._roles if isinstance(r, Publisher)]
        if node.tracker:
            operator_key = next(reversed(signers or self._ring), None)
            address = Address(self._outside.host, self._outside.port or node.tracker.port)
            return [Invitation(address, node.key, operator_key, token)]
        return [
            replace(tracker, operator_key=key, token=token, origin_key=node.key)
            for key in signers
            for tracker in node.joined
        ]
