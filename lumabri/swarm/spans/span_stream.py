"""The stream to one holder for one leg, whose requests are numbered so that they can be named."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from lumabri.errors import BadInput, LumabriError
from lumabri.rpc.expert_wire import encode_fingerprint
from lumabri.rpc.handovers import SECRET_BYTES
from lumabri.rpc.streams import CallStream, PendingCall
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.executors import Executors
from lumabri.v1.span_pb2 import SpanReply, SpanRequest
from lumabri.v1.span_pb2_grpc import SpanStub

PendingSpan = PendingCall[SpanRequest, SpanReply]


class SpanStream:
    """It is its own `FarEnd`. It knows no pack, so a stream that lingers keeps none."""

    def __init__(self, executors: Executors, contact: Contact, layers: range) -> None:
        self.name, self._executors, self._contact = contact.name, executors, contact
        self._layers = layers
        self.next_number = 0
        self.inbox = b""  # Other holders need this to forward here. It comes with the first reply.
        self._withdrawn: list[int] = []
        self._calls = CallStream(self)

    @property
    def is_broken(self) -> bool:
        return self._calls.error is not None

    def send(self, request: SpanRequest) -> PendingSpan:
        request.first_layer, request.end_layer = self._layers.start, self._layers.stop
        request.withdrawn.extend(self._withdrawn)
        self._withdrawn.clear()
        self.next_number += 1
        self._executors.used_at = time.monotonic()
        call = self._calls.send(request)
        self._contact.note_call(call)
        return call

    def withdraw(self, number: int) -> None:
        """Have the holder skip a request, unless it has begun. `flush` or `send` tells it."""
        self._withdrawn.append(number)

    def flush(self) -> None:
        if self._withdrawn:
            self.send(SpanRequest())

    def close(self) -> None:
        self._calls.close()

    # As a `FarEnd`

    def open_stream(self, requests: Iterator[SpanRequest]) -> Any:
        # The digest is never waived here, since nobody could check a skewed span.
        metadata = encode_fingerprint(self._executors.fingerprint)
        return SpanStub(self._executors.channel(self._contact)).Run(requests, metadata=metadata)

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        self._executors.greet(self._contact, metadata)
        if self._contact.skewed:
            raise BadInput(f"{self.name} computes different bits")

    def answered(self, call: PendingSpan, message: SpanReply) -> SpanReply:
        """Whoever waits for a call deals with the rest of its reply."""
        self.inbox = message.inbox[:SECRET_BYTES]
        return message

    def failed(self, call: PendingSpan, error: LumabriError) -> None: ...

    def abandoned(self, call: PendingSpan) -> None: ...
