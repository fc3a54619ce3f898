"""How long it takes from one holder straight to another, as the first of them measures it."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from lumabri.bitset import Bitset
from lumabri.swarm.peers.backoff import Backoff, Fault
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.division import PEER_COST_S
from lumabri.v1.span_pb2 import MeetRequest
from lumabri.v1.span_pb2_grpc import SpanStub

_FRESH_S = 60.0
_MEETING_S = 30.0  # The holder may have to try an address that drops packets, and then the relay.
_MEETINGS_AT_ONCE = 8


def forwarding_saves_s(back_s: float, out_s: float, between_s: float) -> float:
    """From the round trips to the sender, to the receiver, and between the two. It may be 0."""
    # Whatever the sender says, it is no nearer to the other than their distances allow.
    straight_s = max(between_s, abs(back_s - out_s)) / 2
    return max((back_s + out_s) / 2 + PEER_COST_S - straight_s, 0)


def followers(holders: Sequence[Contact]) -> Iterator[tuple[Contact, Contact]]:
    """Each holder, with each that could go on where its layers end."""
    for sender in holders:
        ends = Bitset(run.stop for run in sender.whole_layers.runs())
        yield from ((sender, receiver) for receiver in holders if ends & receiver.whole_layers)


@dataclass
class _Hop:
    round_trip_s: float = math.inf
    ask_at: float = 0
    backoff: Backoff = field(default_factory=Backoff)


class Hops:
    """It never waits. A hop saves nothing until it has been measured."""

    def __init__(self) -> None:
        self._hops: WeakKeyDictionary[Contact, WeakKeyDictionary[Contact, _Hop]]
        self._hops = WeakKeyDictionary()
        self._meetings: set[Any] = set()

    def measure(self, pairs: Iterable[tuple[Contact, Contact]]) -> None:
        """Have each sender meet its receiver in the background, unless it has of late."""
        for sender, receiver in pairs:
            hop = self._hop(sender, receiver)
            is_due = time.monotonic() > hop.ask_at and self._is_usable(sender, receiver)
            if is_due and len(self._meetings) < _MEETINGS_AT_ONCE:
                self._ask(sender, receiver, hop)

    def saving_s(self, sender: Contact, receiver: Contact) -> float:
        """What forwarding saves against going by this machine. It is 0 if it should not be used."""
        if not self._is_usable(sender, receiver):
            return 0
        back_s, out_s = sender.speed.latency.least, receiver.speed.latency.least
        return forwarding_saves_s(back_s, out_s, self._hop(sender, receiver).round_trip_s)

    def savings_s(self, holders: Sequence[Contact]) -> dict[tuple[str, str], float]:
        """By ids, for all the `followers`."""
        return {(a.id, b.id): self.saving_s(a, b) for a, b in followers(holders)}

    def fail(self, sender: Contact, receiver: Contact) -> None:
        """Nobody can tell which of the two is at fault, so only the hop is set aside."""
        self._fail(self._hop(sender, receiver))

    def _is_usable(self, sender: Contact, receiver: Contact) -> bool:
        return not (self._hop(sender, receiver).backoff.resting or sender.barred or receiver.barred)

    def _hop(self, sender: Contact, receiver: Contact) -> _Hop:
        onward = self._hops.setdefault(sender, WeakKeyDictionary())
        return onward.setdefault(receiver, _Hop())

    def _ask(self, sender: Contact, receiver: Contact, hop: _Hop) -> None:
        if link := sender.executor.link:
            with suppress(ValueError):  # This is how gRPC refuses a call on a closed channel.
                request = MeetRequest(peer_key=receiver.key)
                meeting = SpanStub(link.channel).Meet.future(request, timeout=_MEETING_S)
                hop.ask_at = time.monotonic() + _FRESH_S
                self._meetings.add(meeting)
                meeting.add_done_callback(partial(self._note, hop))

    def _note(self, hop: _Hop, meeting: Any) -> None:
        self._meetings.discard(meeting)
        if meeting.cancelled() or meeting.exception():
            self._fail(hop)
        else:
            hop.round_trip_s = meeting.result().round_trip_us / 1e6

    def _fail(self, hop: _Hop) -> None:
        hop.backoff.fail(Fault.REFUSED, "a carry was not forwarded")
        hop.round_trip_s, hop.ask_at = math.inf, 0
