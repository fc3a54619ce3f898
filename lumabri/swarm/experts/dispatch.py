"""One demand on its way to peers: first tries and failovers, for a reply or a check alike."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from lumabri.bitset import Bitset
from lumabri.errors import BadInput, LumabriError
from lumabri.rpc.status import Overloaded
from lumabri.swarm.experts.exec_channel import PendingAnswers
from lumabri.swarm.experts.shares import Demand, Rank, Share, ShareAnswer, deal
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.costs import charge
from lumabri.swarm.peers.executors import Executors, set_aside
from lumabri.swarm.peers.waiting import CALL_PATIENCE_S, LAST_PATIENCE_S, Stalled, Wait
from lumabri.telemetry import Tally

_log = logging.getLogger(__name__)

Send = Callable[[Share], PendingAnswers]


class Dispatch:
    """It sends its shares as soon as it is made, to all their peers at once."""

    def __init__(
        self,
        demand: Demand,
        rank: Rank,
        send: Send,
        executors: Executors,
        tally: Tally,
        *,
        spread: bool = False,
    ) -> None:
        self.demand = demand
        self.answers: list[ShareAnswer] = []
        self.missing = Bitset()  # No peer that is left holds these experts.
        self.rejections: dict[Contact, BadInput] = {}  # These peers called the demand malformed.
        self._rank, self._send, self._spread = rank, send, spread
        self._executors, self._tally = executors, tally
        self._failed: set[Contact] = set()
        self._pending: deque[tuple[Share, PendingAnswers, Wait]] = deque()
        self._sent_at = time.monotonic()
        self._deal(demand)

    def gather(self) -> None:
        """Wait until each expert is in `answers` or in `missing`."""
        blocked_at, known, rows_sent = time.monotonic(), len(self.answers), 0
        try:
            while self._pending:
                share, pending, wait = self._pending[0]
                try:
                    answers = wait.result(pending, partial(self._patience_s, share))
                    rows_sent += sum(len(answer.sums) for answer in answers)
                    self.answers += answers
                except LumabriError as error:
                    pending.cancel(late=False)
                    self._fail_over(share, error)
                self._pending.popleft()
        finally:
            self.cancel()
        if rows_sent or self._failed:
            timings = (answer.timing for answer in self.answers[known:])
            charge(self._tally, rows_sent, timings, self._sent_at, blocked_at)

    def retry(self) -> None:
        """Deal the missing experts again, even to peers that have failed."""
        missing, self.missing = self.missing, Bitset()
        self._failed, self._sent_at = set(self.rejections), time.monotonic()
        self._deal(self.demand.only(missing))

    def cancel(self) -> None:
        while self._pending:
            self._pending.pop()[1].cancel(late=False)

    def _deal(self, demand: Demand) -> None:
        executors, codec = self._executors, self._executors.codec
        shares, missing = deal(executors.table, demand, self._rank_untried, spread=self._spread)
        self.missing |= missing
        executors.used_at = time.monotonic()
        size_bytes = len(demand.whole.rows) * (codec.row_bytes + 4 * codec.width)
        for share in shares:
            wait = Wait(share.contact.name, share.contact.executor.link, size_bytes, share.usual_s)
            self._pending.append((share, self._send(share), wait))

    def _rank_untried(self, contact: Contact) -> int | None:
        return None if contact in self._failed else self._rank(contact)

    def _patience_s(self, share: Share) -> float:
        _, irreplaceable = deal(
            self._executors.table,
            share.demand,
            lambda contact: None if contact is share.contact else self._rank_untried(contact),
        )
        return LAST_PATIENCE_S if irreplaceable else CALL_PATIENCE_S

    def _fail_over(self, share: Share, error: LumabriError) -> None:
        contact = share.contact
        self._failed.add(contact)
        if isinstance(error, Stalled):  # The stream itself reports every other failure.
            set_aside(contact, error)
        if isinstance(error, BadInput):
            self.rejections[contact] = error
        elif not (contact.barred or self._executors.table.closed):
            self._tally.add(failovers=1)
            if not isinstance(error, Overloaded):
                _log.warning("%s stopped answering; carrying on without it", contact.name)
        self._deal(share.demand)
