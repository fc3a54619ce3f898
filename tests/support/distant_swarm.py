"""Donors on real processes, each behind a delay line, and the simulation of the same swarm."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import lumabri
from lumabri.peer.compute.budget import HoldOptions
from lumabri.settings import Settings
from lumabri.sizing.donors import Donors
from tests.support.delay import DelayLine
from tests.support.swarm import Swarm, free_port

RAM_GB = 4


class DistantSwarm(ExitStack):
    """Donors join in turn with `--hold`, and the tracker gives them whole layers or `stripes`."""

    def __init__(self, pack, holds, threads, *, stripes=False):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        swarm, self._lines, self.donors = self.enter_context(Swarm(folder)), [], []
        self._origin = swarm.serve("--model", pack, "--no-exec")
        env = {
            "LUMABRI_THREADS": threads,
            "LUMABRI_RAM_GB": RAM_GB,
            "LUMABRI_STRIPES": int(stripes),
        }
        for hold in holds:
            port = free_port()
            self._lines.append(line := self.enter_context(DelayLine(("127.0.0.1", port + 2))))
            flags = "--join", self._origin.address, "--model", pack, "--hold", hold, "--port", port
            outside = f"127.0.0.1:{line.port - 2}"
            self.donors.append(swarm.serve(*flags, "--advertise", outside, env=env))
        self._settings = Settings(
            swarm.new_home(),
            threads=threads,
            speculate=False,
            ram_gb=RAM_GB,
            trusted_peers=",".join(donor.key.hex() for donor in self.donors),
            verify=0,  # The simulation leaves checking out.
        )

    def connect(self, rtt_s, spans):
        for line in self._lines:
            line.rtt_s = rtt_s
        address = self._origin.address
        return lumabri.connect(address, experts="remote", spans=spans, settings=self._settings)


def simulated(pack, machine, holds, *, stripes=False):
    donors = Donors(pack, are_near=stripes)
    for hold in holds:
        donors.join(machine, HoldOptions(hold))
    return donors


def decode(model, tokens):
    """Tokens a second, and round trips a token."""
    before = model.tally.read().round_trips
    with model.complete([100], max_new=tokens + 1, temperature=0) as reply:
        reply.read()
        trips = model.tally.read().round_trips - before
        return reply.summary().decode_tok_s, trips / len(reply.token_ids)
