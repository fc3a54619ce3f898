"""One demand on its way to peers: first tries and failovers, for a reply or a check alike."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple

from lumabri.bitset import Bitset
from lumabri.errors import BadInput, LumabriError
from lumabri.rpc.status import Overloaded
from lumabri.swarm.calls.exec_channel import PendingAnswers
from lumabri.swarm.calls.shares import D, Rank, Share, ShareAnswer, deal
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.costs import charge
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.executors import Executors, set_aside
from lumabri.swarm.peers.waiting import CALL_PATIENCE_S, LAST_PATIENCE_S, Stalled, Wait
from lumabri.telemetry import Tally

_log = logging.getLogger(__name__)


class Caller(NamedTuple):
    """Whom to ask, through what, and on whose account."""

    rank: Rank
    send: Callable[[Share[Any]], PendingAnswers]
    executors: Executors
    divider: Divider
    tally: Tally


class Dispatch(Generic[D]):
    """This machine could do the parts in `here` itself, so no peer is long awaited for those."""

    def __init__(self, demand: D, caller: Caller, here: Bitset = Bitset()) -> None:
        self.demand: D = demand
        self.answers: list[ShareAnswer[D]] = []
        self.missing = Bitset()  # No peer that is left holds these parts.
        self.rejections: dict[Contact, BadInput] = {}  # These peers called the demand malformed.
        self._caller, self._here = caller, here
        self._failed: set[Contact] = set()
        self._pending: deque[tuple[Share[D], PendingAnswers, Wait]] = deque()
        self._sent_at = time.monotonic()

    def send(self, shares: list[Share[D]]) -> None:
        """To all their peers at once."""
        executors = self._caller.executors
        executors.used_at = now = time.monotonic()
        for share in shares:
            pending, contact = self._caller.send(share), share.contact
            contact.busy_until = now + share.usual_s
            # Bytes that trickle earn more time only for what this machine could not do itself.
            codec, rows = executors.codec, self.demand.whole.row_count
            awaited_bytes = 0 if share.is_held_here else rows * (codec.row_bytes + 4 * codec.width)
            wait = Wait(contact.name, contact.executor.link, awaited_bytes, share.usual_s)
            self._pending.append((share, pending, wait))

    def deal(self, parts: Bitset) -> None:
        """Send these parts to as few peers as can be."""
        if parts:
            shares, missing = self._shares(self.demand.only(parts), self._rank_untried)
            self.missing |= missing
            self.send(shares)

    def __enter__(self) -> None:
        """An error in the `with` block withdraws the calls that are in flight."""

    def __exit__(self, error: object, *_: object) -> None:
        for share, pending, _wait in self._pending if error else ():
            pending.cancel(late=False)
            share.contact.busy_until = 0

    def gather(self) -> None:
        """Wait until each part that was sent is in `answers` or in `missing`."""
        with self:
            self._await_all()

    def retry(self) -> None:
        """Deal the missing parts again, even to peers that have failed."""
        missing, self.missing = self.missing, Bitset()
        self._failed, self._sent_at = set(self.rejections), time.monotonic()
        self.deal(missing)

    def _await_all(self) -> None:
        blocked_at, timings, rows_sent = time.monotonic(), [], 0
        while self._pending:
            share, pending, wait = self._pending[0]
            try:
                for answer in wait.result(pending, partial(self._patience_s, share)):
                    self.answers.append(answer)
                    timings.append(answer.timing)
                    rows_sent += len(answer.result)
            except LumabriError as error:
                pending.cancel(late=False)
                self._fail_over(share, error)
            share.contact.busy_until = 0
            self._pending.popleft()
        if timings or self._failed:
            tally = self._caller.tally
            charge(tally, timings, self._sent_at, blocked_at, round_trips=1, rows_sent=rows_sent)

    def _shares(self, demand: D, rank: Rank) -> tuple[list[Share[D]], Bitset]:
        return deal(self._caller.divider, demand, rank, self._here)

    def _rank_untried(self, contact: Contact) -> int | None:
        return None if contact in self._failed else self._caller.rank(contact)

    def _patience_s(self, share: Share[D]) -> float:
        _, irreplaceable = self._shares(
            share.demand,
            lambda contact: None if contact is share.contact else self._rank_untried(contact),
        )
        return LAST_PATIENCE_S if irreplaceable - self._here else CALL_PATIENCE_S

    def _fail_over(self, share: Share[D], error: LumabriError) -> None:
        contact = share.contact
        self._failed.add(contact)
        if isinstance(error, Stalled):  # The stream itself reports every other failure.
            set_aside(contact, error)
        if isinstance(error, BadInput):
            self.rejections[contact] = error
        elif not (contact.barred or self._caller.executors.table.closed):
            self._caller.tally.add(failovers=1)
            if not isinstance(error, Overloaded):
                _log.warning("%s stopped answering; carrying on without it", contact.name)
        self.deal(share.demand.parts)
