"""Showing a code: all that runs for as long as it is good."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

from lumabri.errors import BadInput
from lumabri.limits import MAX_CODE_GUESSES
from lumabri.pairing.code import ANOTHER_CODE, Code
from lumabri.pairing.discovery import announcing, lan_hosts
from lumabri.pairing.server import PairingServer
from lumabri.rpc.address import Address, Scope, scope
from lumabri.rpc.invitation import Invitation
from lumabri.settings import Settings

DEFAULT_MINUTES = 10.0

_CHECK_S = 0.2
_LAST_WORD_S = 5.0  # Whoever made the last guess should still hear that it was wrong.


def why_no_code(settings: Settings, invitations: Sequence[Invitation]) -> str | None:
    if not settings.discovery:
        return "LUMABRI_DISCOVERY is off"
    if not settings.encrypt:
        return "LUMABRI_ENCRYPT is off"
    host = invitations[0].address.host
    if scope(host) is Scope.MACHINE or host.lower() == "localhost":
        return "this swarm listens only on loopback"
    if not lan_hosts(settings):
        return "this machine listens on no IPv4 network"
    return None


class ShownCode:
    """`report` is told, from any thread, who joins or fails to, and when the code ends."""

    def __init__(
        self,
        settings: Settings,
        invitations: Sequence[Invitation],
        report: Callable[[str], None],
        minutes: float = DEFAULT_MINUTES,
        port: int = 0,
    ) -> None:
        if reason := why_no_code(settings, invitations):
            raise BadInput(
                f"no machine could find a code, since {reason}; change that, "
                "or pass on the invitation that `lumabri invite` prints"
            )
        hosts, invited = lan_hosts(settings), invitations[0].address.host
        self._host = invited if invited in hosts else hosts[0]
        self._minutes, self._report = minutes, report
        self.code = Code(minutes * 60)
        with ExitStack() as stack:
            address = Address(self._host, port)
            server = PairingServer(settings, address, self.code, invitations, report)
            stack.callback(server.close, _LAST_WORD_S)
            stack.enter_context(announcing(server.address))
            self._running = stack.pop_all()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._end_with_the_code, name="code", daemon=True)
        self._thread.start()

    @property
    def instructions(self) -> str:
        return (
            f"On each other machine, type `lumabri`, and join the swarm at {self._host} with:\n\n"
            f"    {self.code.shown}\n\n"
            f"This code is good for {self._minutes:g} minute{'s' * (self._minutes != 1)}. "
            "Whoever has it can join."
        )

    def wait(self) -> None:
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self.wait()

    def _end_with_the_code(self) -> None:
        with self._running:
            while not (self.code.has_expired or self.code.is_withdrawn):
                if self._closing.wait(_CHECK_S):
                    return
        if self.code.is_withdrawn:
            self._report(
                f"The code is withdrawn after {MAX_CODE_GUESSES} wrong guesses; {ANOTHER_CODE}."
            )
        else:
            self._report(f"The code has expired; {ANOTHER_CODE}.")
