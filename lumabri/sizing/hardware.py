"""The machines and links of a simulated swarm. benchmarks/hardware.py measures real ones."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from lumabri.swarm.peers.work import Work


class Kernel(NamedTuple):
    """How quick a machine is on one kind of weights."""

    bytes_s: float  # for one row
    # Many rows share each read of the weights, until arithmetic is the limit. This is how many
    # times as fast as one at a time they then go.
    prompt_gain: float = 12
    # A core that stands in for a machine reads this many times slower while the other one works.
    crowding: float = 1

    def slowdown(self, rows: float) -> float:
        """From crowding, which does not slow arithmetic."""
        return max(self.crowding / max(1, rows / self.prompt_gain), 1)

    def time_s(self, work: Work) -> float:
        return work.read_bytes * max(1, work.rows / self.prompt_gain) / self.bytes_s


@dataclass(frozen=True)
class Machine:
    ram_bytes: float  # that it can spare
    experts: Kernel
    dense: Kernel
    disk_bytes_s: float = 2e9
    # These are for all in a layer that reads no weights: for one row, and for each further one.
    layer_s: float = 0
    row_s: float = 0

    @classmethod
    def reading(cls, ram_bytes: float, bytes_s: float, prompt_gain: float = 12) -> "Machine":
        """One that is as quick on all weights."""
        kernel = Kernel(bytes_s, prompt_gain)
        return cls(ram_bytes, kernel, kernel)

    def rest_s(self, rows: int) -> float:
        """Of one layer."""
        return self.layer_s + (rows - 1) * self.row_s

    def experts_s(self, work: Work, resident: float = 1) -> float:
        """`resident` is the share of the weights that is in RAM."""
        return self.experts.time_s(work) + work.read_bytes * (1 - resident) / self.disk_bytes_s

    def dense_s(self, work: Work, resident: float = 1) -> float:
        return self.dense.time_s(work) + work.read_bytes * (1 - resident) / self.disk_bytes_s


class CallCost(NamedTuple):
    """The software's time for a call."""

    send_s: float  # on the chatter
    serve_s: float  # on the peer, and in waking both
    receive_s: float  # on the chatter
    byte_s: float  # at each end


USUAL_CALL = CallCost(0.00023, 0.00012, 0.00018, 2e-9)
"""As measured between two pinned cores, with their caches as cold as they are between layers."""


@dataclass(frozen=True)
class Link:
    """From the chatter to every peer. They share its bandwidth, and each has as much of its own."""

    rtt_s: float
    up_bits_s: float = math.inf
    down_bits_s: float = math.inf
    between_s: float | None = None  # the round trip between two peers, if that is not `rtt_s`
    call: CallCost = USUAL_CALL

    @property
    def hop_rtt_s(self) -> float:
        return self.rtt_s if self.between_s is None else self.between_s

    def transfer_s(self, up_bytes: float, down_bytes: float) -> float:
        return 8 * (up_bytes / self.up_bits_s + down_bytes / self.down_bits_s)

    def path_s(self, up_bytes: float = 0, down_bytes: float = 0) -> float:
        """All of a call but its compute, if the chatter does nothing else."""
        *fixed_s, byte_s = self.call
        software_s = sum(fixed_s) + 2 * byte_s * (up_bytes + down_bytes)
        return self.rtt_s + software_s + self.transfer_s(up_bytes, down_bytes)


DONORS = {
    "laptop": Machine.reading(10e9, 25e9),
    "desktop": Machine.reading(45e9, 40e9),
    "server": Machine.reading(380e9, 150e9),
}
CHATTER = Machine.reading(22e9, 40e9)
LAN, INTERNET = Link(0.0003, 1e9, 1e9), Link(0.03, 20e6, 100e6)
