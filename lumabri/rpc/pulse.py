"""Both ends of `Pulse`, by which a server says that it is alive, and that an upload is arriving.

Only the receiver can know that. Behind a proxy or a relay, the sender's kernel sees megabytes
acknowledged at once, and then nothing for as long as they take to cross.
"""

import math
import threading
from collections.abc import Callable, Iterator

import grpc

from lumabri.routine import Routine
from lumabri.rpc.liveness import Meter
from lumabri.rpc.sources import caller
from lumabri.v1.pulse_pb2 import FollowRequest, PulseReport
from lumabri.v1.pulse_pb2_grpc import PulseServicer, PulseStub

PULSE_S = 1.0


class Pulse(PulseServicer):
    def Follow(
        self, request: FollowRequest, context: grpc.ServicerContext
    ) -> Iterator[PulseReport]:
        meter, ended = Meter(caller(context)), threading.Event()
        if not context.add_callback(ended.set):
            return
        yield PulseReport()
        while not ended.wait(PULSE_S):
            traffic = meter.read()
            yield PulseReport(receiving=traffic is not None and traffic.receiving)


class PulseFollower:
    """Keeps `Follow` open on a channel, through every reconnection, until it is closed."""

    def __init__(self, channel: grpc.Channel, on_receiving: Callable[[], None]) -> None:
        self._stub, self._on_receiving = PulseStub(channel), on_receiving
        self._reports = self._open()  # The request must be ahead of the first upload.
        self._routine = Routine("pulse")
        self._routine.start(self._follow)

    def close(self) -> None:
        """The call in progress ends with the channel."""
        self._routine.stop()

    def _open(self) -> Iterator[PulseReport]:
        return self._stub.Follow(FollowRequest(), wait_for_ready=True)

    def _follow(self) -> float:
        try:
            for report in self._reports:
                if report.receiving:
                    self._on_receiving()
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
                return math.inf
        except ValueError:  # An interceptor puts off the refusal below until the first read.
            return math.inf
        try:
            self._reports = self._open()
        except ValueError:  # This is how gRPC refuses a call on a closed channel.
            return math.inf
        return PULSE_S
