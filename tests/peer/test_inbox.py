"""A span stream's requests, read ahead of their turn, when there are more than it holds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from lumabri.limits import MAX_SPAN_QUEUE, MIB
from lumabri.peer.compute import inbox as inbox_module
from lumabri.peer.compute.inbox import Inbox
from lumabri.rpc.handovers import sign_handover, ticket_of
from lumabri.trust.keys import SecretKey
from lumabri.v1.span_pb2 import Handover, Provenance, SpanRequest
from tests.support.swarm import wait_until

SENDER, SECRET, CARRY = SecretKey.generate(), b"a secret", {"hidden": b"rows"}


@pytest.fixture
def behind_a_forwarded_request():
    """Gives an inbox, and its requests to come. These arrive once the first is being waited for."""
    is_taking, is_over = threading.Event(), threading.Event()

    def arrivals(requests):
        yield SpanRequest(source=Provenance(peer_key=SENDER.public, ticket=ticket_of(SECRET)))
        wait_until(is_taking.is_set)
        yield from requests
        is_over.wait()

    def take(inbox, count):
        is_taking.set()
        return [next(inbox) for _ in range(count)]

    def begin(requests):
        inbox = Inbox(arrivals(requests))
        return inbox, ThreadPoolExecutor(1).submit(take, inbox, 1 + len(requests))

    yield begin
    is_over.set()


def test_reading_goes_on_after_it_was_full(behind_a_forwarded_request, monkeypatch):
    monkeypatch.setattr(inbox_module, "_FULL_PATIENCE_S", 0)
    requests = [SpanRequest(closed=[number]) for number in range(2 * MAX_SPAN_QUEUE)]
    inbox, taken = behind_a_forwarded_request(requests)
    with closing(inbox):
        assert taken.result(60)[1:] == requests


def test_a_large_request_does_not_cost_the_one_before_it_its_carry(
    behind_a_forwarded_request, monkeypatch
):
    monkeypatch.setattr(inbox_module, "_FULL_PATIENCE_S", 60)
    inbox, taken = behind_a_forwarded_request([SpanRequest(carry={"hidden": bytes(MIB)})])
    with closing(inbox):
        wait_until(lambda: inbox._is_full)
        inbox.hand_over(Handover(carry=CARRY, signature=sign_handover(SENDER, SECRET, CARRY)))
        assert taken.result(60)[0].carry == CARRY
