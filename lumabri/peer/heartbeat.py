"""A peer's lease on one tracker, renewed by a thread."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from lumabri.errors import LumabriError, Unavailable
from lumabri.peer.relay import RelayListener
from lumabri.tracker import registration, wire
from lumabri.tracker.client import CALL_TIMEOUT_S, TrackerClient
from lumabri.tracker.holdings import Offer
from lumabri.trust.keys import SecretKey
from lumabri.v1.tracker_pb2 import RegisterReply, RegisterRequest
from lumabri.v1.tracker_pb2_grpc import TrackerStub

_RETRY_S = 1.0
_LEAVE_TIMEOUT_S = 1.0
# However often the offer changes, and whatever the tracker asks for.
_PAUSE_S = (0.05, 60.0)

log = logging.getLogger(__name__)


class Heartbeat:
    """`error` is why the last beat failed, and `beats` counts those that have been tried."""

    def __init__(
        self,
        tracker: TrackerClient,
        identity: SecretKey,
        offer: Callable[[], Offer],
        on_beat: Callable[["Heartbeat", RegisterReply | None], None],
        doorbell: RelayListener,
    ) -> None:
        self.error: LumabriError | None = None
        self.beats_begun = self.beats = 0
        self.tracker, self._doorbell = tracker, doorbell
        self._identity, self._offer, self._on_beat = identity, offer, on_beat
        self._nonce = b""
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def hurry(self) -> int:
        """Beat now. The tracker has the present offer once `beats` reaches the number returned."""
        wanted = self.beats_begun + 1
        self._wake.set()
        return wanted

    def stop(self) -> None:
        """Begin to give up the lease."""
        self._stopping.set()
        self._wake.set()

    def close(self) -> None:
        if self._thread.is_alive():
            self._thread.join(2 * _LEAVE_TIMEOUT_S)
        self.tracker.close()
        self._doorbell.close()

    def _run(self) -> None:
        retry_s = _RETRY_S
        while not self._stopping.is_set():
            self._wake.clear()
            self.beats_begun += 1
            reply = self._beat()
            self.beats += 1
            self._on_beat(self, reply)
            pause_s = min(reply.heartbeat_ms / 1e3, _PAUSE_S[1]) if reply else retry_s
            if reply:  # a large swarm must not rush at a tracker that restarts
                retry_s = max(_RETRY_S, pause_s / 2)
            if not self._stopping.wait(_PAUSE_S[0]):
                self._wake.wait(pause_s)
        if self.beats and not self.error:
            with suppress(LumabriError):
                self._register(Offer(), _LEAVE_TIMEOUT_S)

    def _beat(self) -> RegisterReply | None:
        try:
            reply = self._register(self._offer(), CALL_TIMEOUT_S)
        except LumabriError as error:
            if str(error) != str(self.error) and not self._stopping.is_set():
                log.warning("%s (still trying)", error)
            self.error = error
            return None
        if self.error:
            log.info("registered with the tracker at %s", self.tracker.address)
        self._doorbell.listen(reply.relay_ticket)
        self.error = None
        return reply

    def _register(self, offer: Offer, timeout_s: float) -> RegisterReply:
        """A nonce that is missing or stale costs one more call."""
        body = wire.offer_to_wire(offer).SerializeToString()
        with self.tracker.calling() as link:
            for _ in range(3):
                request = RegisterRequest(peer_key=self._identity.public)
                if self._nonce:
                    request = registration.sign(self._identity, self._nonce, link.key, body)
                reply: RegisterReply = TrackerStub(link.channel).Register(
                    request, timeout=timeout_s
                )
                self._nonce = reply.nonce
                if reply.accepted:
                    return reply
        raise Unavailable(
            f"the tracker at {self.tracker.address} is too slow to register with; "
            "check its load, and that no other machine has a copy of this peer's key"
        )
