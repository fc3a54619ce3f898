"""A peer's lease on one tracker, renewed in the background."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from lumabri.errors import LumabriError, Unavailable
from lumabri.peer.relay import RelayListener
from lumabri.routine import Retry, Routine
from lumabri.tracker import registration, wire
from lumabri.tracker.client import CALL_TIMEOUT_S, TrackerClient
from lumabri.tracker.holdings import Offer
from lumabri.trust.keys import SecretKey
from lumabri.v1.tracker_pb2 import RegisterReply, RegisterRequest
from lumabri.v1.tracker_pb2_grpc import TrackerStub

_RETRY_S = 1.0
_LEAVE_TIMEOUT_S = 1.0
# These hold however often the offer changes, and whatever the tracker asks for.
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.05, 60.0

log = logging.getLogger(__name__)


class Heartbeat:
    """`error` is why the last beat failed, and `beats` counts those that have been tried."""

    def __init__(
        self,
        tracker: TrackerClient,
        identity: SecretKey,
        offer: Callable[[], Offer],
        on_beat: Callable[["Heartbeat", RegisterReply | None], None],
        relay: RelayListener,
    ) -> None:
        self.error: LumabriError | None = None
        self.beats_begun = self.beats = 0
        self.tracker, self._relay = tracker, relay
        self._identity, self._offer, self._on_beat = identity, offer, on_beat
        self._nonce = b""
        self._retry_s = _RETRY_S
        self._ended_at = 0.0
        self._routine = Routine("heartbeat")

    def start(self) -> None:
        self._routine.start(self._step, at_end=self._leave)

    def hurry(self) -> int:
        """Beat now. The tracker has the present offer once `beats` reaches the number returned."""
        wanted = self.beats_begun + 1
        self._routine.wake()
        return wanted

    def stop(self) -> None:
        """Begin to give up the lease."""
        self._routine.stop()

    def close(self) -> None:
        self._routine.stop(wait=True, timeout_s=2 * _LEAVE_TIMEOUT_S)
        self.tracker.close()
        self._relay.close()

    def _step(self) -> float | Retry:
        time.sleep(max(self._ended_at + _MIN_PAUSE_S - time.monotonic(), 0))
        started = time.monotonic()
        self.beats_begun += 1
        reply = self._beat()
        self.beats += 1
        self._on_beat(self, reply)
        self._ended_at = time.monotonic()
        if reply is None:
            assert self.error
            return Retry(self.error, self._retry_s)
        interval_s = min(reply.heartbeat_ms / 1e3, _MAX_PAUSE_S)
        # A large swarm must not rush at a tracker that restarts.
        self._retry_s = max(_RETRY_S, interval_s / 2)
        # A slow link has already used up part of the lease, and of the nonce's life.
        return max(interval_s - (self._ended_at - started), interval_s / 4)

    def _leave(self) -> None:
        if self.beats and not self.error:
            with suppress(LumabriError):
                self._register(Offer(), _LEAVE_TIMEOUT_S)

    def _beat(self) -> RegisterReply | None:
        try:
            reply = self._register(self._offer(), CALL_TIMEOUT_S)
        except LumabriError as error:
            self.error = error
            return None
        if self.error:
            log.info("registered with the tracker at %s", self.tracker.address)
        self._relay.listen(reply.relay_ticket)
        self.error = None
        return reply

    def _register(self, offer: Offer, stall_s: float) -> RegisterReply:
        """A nonce that is missing or stale costs one more call."""
        body = wire.offer_to_wire(offer).SerializeToString()
        with self.tracker.calling() as link:
            for _ in range(3):
                request = RegisterRequest(peer_key=self._identity.public)
                if self._nonce:
                    request = registration.sign(self._identity, self._nonce, link.key, body)
                reply = link.call(TrackerStub(link.channel).Register, request, stall_s)
                self._nonce = reply.nonce
                if reply.accepted:
                    return reply
        raise Unavailable(
            f"the tracker at {self.tracker.address} is too slow to register with; "
            "check its load, and that no other machine has a copy of this peer's key"
        )
