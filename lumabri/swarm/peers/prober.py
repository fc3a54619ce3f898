"""Keeps the executors that are worth it connected and measured, in the background.

No call ever waits for a tracker or a handshake: a peer is used only after a probe has connected to
it, compared fingerprints and timed it.
"""

import random
import threading
import time

import numpy as np

from lumabri.engine.fingerprint import check_fingerprint
from lumabri.engine.seams import ExpertCall
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.routine import Routine
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.executors import PROBE_CALLS, Executors, set_aside
from lumabri.swarm.peers.shortlist import shortlist
from lumabri.swarm.peers.standing import Standing
from lumabri.swarm.peers.waiting import MOVE_PATIENCE_S, Wait
from lumabri.tracker.holdings import Service

_TICK_S = 0.1
_SHORTLIST_S = 1.0
_PROBES_AT_ONCE = 16
_CONNECTED_PER_EXPERT, _CONNECTED_PER_SPAN = 4, 2
# Every peer that is this near may be given a share of each call, up to so many of them.
_NEAR_S, _MOST_NEAR = 0.003, 16
_SPARE_S = 30.0  # Spare peers are tried this often, and needed ones are kept this long.
_QUIET_S = 10.0  # A chatter that has made no call for this long stops measuring healthy peers.
_AWAITED_S = 1.0  # A probe's bytes would make a peer that sits on a call look busy with it.


class Prober:
    """With `spans` it also keeps the longest spans. Without `dialling` it only follows listings."""

    def __init__(self, executors: Executors, *, spans: bool, dialling: bool) -> None:
        self._executors, self._table = executors, executors.table
        self._spans, self._dialling = spans, dialling
        self._table.refresh()
        self._contacts, self._shortlisted_at = self._table.contacts, time.monotonic()
        self._wanted = self._shortlist()
        self._routine = Routine("prober")
        self._routine.start(self._step)

    def is_done(self) -> bool:
        """Whether every peer that is worth a connection has been tried."""
        return all(contact.status is not Status.NEW for contact in self._wanted)

    def close(self) -> None:
        self._routine.stop(wait=True)

    def _step(self) -> float:
        table = self._table
        table.refresh()
        is_stale = time.monotonic() > self._shortlisted_at + _SHORTLIST_S
        if is_stale or table.contacts is not self._contacts:
            table.drop_silent()
            self._contacts, self._shortlisted_at = table.contacts, time.monotonic()
            self._wanted = self._shortlist()
            table.notify()
        for contact in self._wanted:  # An idle chatter makes no call that would show this.
            if contact.is_ready and (link := contact.executor.link) and link.is_lost:
                set_aside(contact, Unavailable(f"lost the connection to {contact.name}"))
        room = _PROBES_AT_ONCE - sum(contact.executor.dialling for contact in self._wanted)
        for contact in [contact for contact in self._wanted if self._is_due(contact)][:room]:
            contact.executor.dialling = True
            # It is a daemon, so that dialling a frozen peer does not hold up the program's exit.
            threading.Thread(target=self._probe, args=[contact], name="probe", daemon=True).start()
        return _TICK_S

    def _shortlist(self) -> list[Contact]:
        """The quickest few for each expert, near ones, those that checks prefer, and one to try."""
        now, work = time.monotonic(), self._executors.usual_work
        offering = [contact for contact in self._table.contacts.values() if contact.held]
        for contact in offering:
            if contact.barred:
                contact.executor.hang_up()
        usable = [contact for contact in offering if self._dialling and not contact.barred]
        ailing = [contact for contact in usable if contact.experts_backoff.fault]
        healthy = sorted(
            set(usable).difference(ailing),
            key=lambda c: (c.status is Status.NEW, c.speed.predict_experts_s(work)),
        )
        vouched = [contact for contact in healthy if contact.standing is Standing.VOUCHED]
        best = shortlist(((c, c.held) for c in healthy), _CONNECTED_PER_EXPERT)
        best += shortlist(((c, c.held) for c in vouched), 1)
        best += [c for c in healthy if c.probed and c.speed.latency.least < _NEAR_S][:_MOST_NEAR]
        for group, depth in ((healthy, _CONNECTED_PER_SPAN), (vouched, 1)) if self._spans else ():
            longest = sorted(group, key=lambda contact: -len(contact.whole_layers))
            best += shortlist(((c, c.whole_layers) for c in longest), depth)
        best += [contact for contact in healthy if now < contact.needed_at + _SPARE_S]
        surplus = sorted(set(healthy).difference(best), key=lambda contact: contact.probe_at)
        for contact in surplus:
            is_idle = contact.probe_at < now and not (contact.executor.in_use or contact.awaited_s)
            if contact.is_ready and is_idle:
                contact.probe_at = now + _SPARE_S
                contact.executor.hang_up()
        for contact in best:
            if contact.status is Status.SPARE:
                contact.probe_at = 0
        ailing.sort(key=lambda contact: contact.experts_backoff.failed_at)
        return [*dict.fromkeys(best), *ailing, *surplus[:1]]

    def _is_due(self, contact: Contact) -> bool:
        now, backoff = time.monotonic(), contact.experts_backoff
        if contact.executor.dialling or contact.barred or contact.awaited_s > _AWAITED_S:
            return False
        if backoff.fault:
            return not backoff.resting
        has_lease = contact.is_listed and not self._table.directory.outage(self._table.version.name)
        is_quiet = now > self._executors.used_at + _QUIET_S and contact.probed and has_lease
        return contact.probe_at <= now and not is_quiet

    def _probe(self, contact: Contact) -> None:
        was_ready = contact.is_ready
        try:
            self._check_offer(contact)
            if contact.status is Status.DOWN:
                contact.executor.hang_up()  # It may have moved, or be reachable only by relay now.
            self._table.connect(contact, Service.EXECUTOR)
            for _ in range(PROBE_CALLS):
                self._time_call(contact)
        except LumabriError as error:
            set_aside(contact, Unavailable(str(error)) if isinstance(error, BadInput) else error)
        else:
            self._executors.put_off_probe(contact, was_called=False)
            contact.probed = True
            contact.experts_backoff.recover()
            self._table.generation += not was_ready
        finally:
            contact.executor.dialling = False
            self._table.notify()

    def _check_offer(self, contact: Contact) -> None:
        holding, layout = contact.holding, self._executors.layout
        if not holding or not contact.experts:
            raise Unavailable(f"{contact.name} holds no expert")
        if holding.per_layer != layout.count or not contact.experts.keys() <= set(layout.layers):
            raise LumabriError("it offers experts that this model does not have")
        if holding.fingerprint:
            check_fingerprint(holding.fingerprint, self._executors.required)

    def _time_call(self, contact: Contact) -> None:
        """The row is of zeros, which say nothing of the conversation.

        The experts are picked at random, so that they are as cold as a real call's.
        """
        executors = self._executors
        if not (layers := list(contact.experts.items())):
            raise Unavailable(f"{contact.name} holds no expert")
        layer, held = random.choice(layers)
        experts = random.sample(list(held), min(len(held), executors.layout.top_k))
        row = np.zeros((1, executors.codec.row_bytes), np.uint8)
        gates = np.full((1, len(experts)), 1 / len(experts), np.float32)
        call = ExpertCall(layer, row, np.array([experts], np.int32), gates)
        pending = executors.send(contact, executors.codec.encode_call(call))
        wait = Wait(contact.name, contact.executor.link, 5 * executors.codec.width)
        try:
            wait.result(pending, lambda: MOVE_PATIENCE_S)
        finally:
            pending.cancel(late=False)
