"""The machines and links of a simulated swarm."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    ram_bytes: float  # that it can spare
    ram_bytes_s: float  # of weights, while it decodes
    disk_bytes_s: float = 2e9
    # A prompt's rows share each read of the weights, until arithmetic is the limit. This is how
    # many times as fast as a reply it then goes.
    prompt_gain: float = 12

    def read_s(self, size_bytes: float, resident: float = 1, work_bytes: float = 0) -> float:
        """`resident` is the share of them in RAM. `work_bytes` counts each once for every row."""
        in_ram_s = max(size_bytes, work_bytes / self.prompt_gain) / self.ram_bytes_s
        return in_ram_s + size_bytes * (1 - resident) / self.disk_bytes_s


@dataclass(frozen=True)
class Link:
    """From the chatter to every peer. They share its bandwidth, and each has as much of its own."""

    rtt_s: float
    up_bits_s: float = math.inf
    down_bits_s: float = math.inf
    between_s: float | None = None  # the round trip between two peers, if that is not `rtt_s`
    call_s: float = 0.0005  # both ends' own work, as probes in quick succession see it
    wake_s: float = 0.002  # and what a call after a pause takes besides, fitted to Granite's runs

    @property
    def hop_rtt_s(self) -> float:
        return self.rtt_s if self.between_s is None else self.between_s

    def transfer_s(self, up_bytes: float, down_bytes: float) -> float:
        return 8 * (up_bytes / self.up_bits_s + down_bytes / self.down_bits_s)

    def path_s(self, up_bytes: float, down_bytes: float) -> float:
        return self.rtt_s + self.call_s + self.transfer_s(up_bytes, down_bytes)


DONORS = {
    "laptop": Machine(10e9, 25e9),
    "desktop": Machine(45e9, 40e9),
    "server": Machine(380e9, 150e9),
}
CHATTER = Machine(22e9, 40e9)
LAN, INTERNET = Link(0.0003, 1e9, 1e9), Link(0.03, 20e6, 100e6)
