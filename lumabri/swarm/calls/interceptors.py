"""The way that a reply's calls take to peers: a generated stub, behind its interceptors."""

from typing import Any

import grpc

from lumabri.swarm.calls.dispatch import Caller
from lumabri.swarm.calls.exec_channel import ExecChannel
from lumabri.swarm.calls.hedging import Hedging
from lumabri.swarm.calls.verification import Verification
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.executors import Executors
from lumabri.telemetry import Tally
from lumabri.v1.expert_pb2_grpc import ExpertStub


def reply_caller(
    executors: Executors,
    divider: Divider,
    verification: Verification,
    tally: Tally,
    *,
    hedge_ms: float | None,
    can_fall_back: bool,
) -> Caller:
    """A chatter that `can_fall_back` runs an expert itself before it calls a stalled peer."""
    ranks = {Status.READY: 0, Status.LATE: 1, Status.STALLED: None if can_fall_back else 2}

    def rank(contact: Contact) -> int | None:
        return ranks.get(contact.status)

    interceptors: list[grpc.UnaryUnaryClientInterceptor] = [verification]
    if hedge_ms:
        interceptors.append(Hedging(hedge_ms / 1000, divider, rank, tally))
    stub: Any = ExpertStub(grpc.intercept_channel(ExecChannel(executors), *interceptors))
    return Caller(rank, stub.Exec.future, executors, divider, tally)
