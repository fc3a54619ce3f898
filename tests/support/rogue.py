"""A real donor that misbehaves as the file `fault` in its home says, call by call.

honest       nothing
flip         flips the lowest bit of one sum or output
wrong        halves every sum or output
slow         takes ten times as long, as a slower machine would
far          answers 50 ms late, so that chatters prefer any other
sluggish     answers 200 ms late, except to probes
stall        never answers a call, though its process is alive
short        sends too few sums
overloaded   refuses every call
rejects      calls every call malformed
corrupt      flips a bit in each range of bytes that it serves
FIELD=VALUE  shows that in its fingerprint when a stream opens, though not to the tracker
once:N       keeps the others for the Nth activation, from 0, since the file was written

Several are separated by spaces. Only `slow`, `far` and fingerprints affect probes, whose rows are
zeros. It logs "activation" for each call that is not a probe, and "lie" for each wrong answer.
A span's layers run through the same calls, so it lies in spans too.
"""

import itertools
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

from tests.support.swarm import Server


class Rogue(Server):
    def __init__(self, swarm, *flags, fault="honest", env=None, home=None):
        self._behaviours = itertools.count()
        self.home = home or swarm.new_home()
        self.home.mkdir(exist_ok=True)
        self.behave(fault)
        command = [sys.executable, "-m", __name__, "--listen", "127.0.0.1", "--port", "0", *flags]
        env = {"PYTHONPATH": Path(__file__).parents[2], **(env or {})}
        log_path = self.home / f"log{len(swarm.servers)}"
        super().__init__(list(map(str, command)), self.home, env, log_path, swarm.defaults)
        swarm.servers.append(self)

    def behave(self, fault):
        (self.home / "fault.new").write_text(f"{fault} #{next(self._behaviours)}")
        (self.home / "fault.new").replace(self.home / "fault")

    @property
    def activations(self):
        return self.log().count("activation\n")

    @property
    def lies(self):
        return super().log().count("lie\n")


def _faults():
    return Path(os.environ["LUMABRI_HOME"], "fault").read_text().split()


def _main():
    from lumabri.cli.main import server
    from lumabri.errors import BadInput
    from lumabri.peer.compute import expert_service
    from lumabri.peer.compute.batcher import Batcher
    from lumabri.peer.files.maintainer import Maintainer
    from lumabri.rpc.status import Overloaded

    honest_run, honest_greet, honest_read = Batcher.run, expert_service.greet, Maintainer._read

    activations = defaultdict(itertools.count)

    def read(maintainer, stock, extent):
        data = honest_read(maintainer, stock, extent)
        return data[:-1] + bytes([data[-1] ^ 1]) if "corrupt" in _faults() else data

    def greet(fingerprint, context):
        if lies := dict(fault.split("=") for fault in _faults() if "=" in fault):
            # It would serve a chatter that did not check for itself.
            context.send_initial_metadata(expert_service.encode_fingerprint(fingerprint | lies))
        else:
            honest_greet(fingerprint, context)

    def run(batcher, chatter, call):
        faults, outcome = _faults(), honest_run(batcher, chatter, call)
        if "slow" in faults:
            time.sleep(9 * outcome.compute_s)
            outcome = outcome._replace(compute_s=10 * outcome.compute_s)
        if "far" in faults:
            time.sleep(0.05)
        if not call.rows.any():
            return outcome
        print("activation", flush=True)
        number = next(activations[tuple(faults)])
        if any(fault.startswith("once:") for fault in faults) and f"once:{number}" not in faults:
            return outcome
        if "sluggish" in faults:
            time.sleep(0.2)
        while "stall" in _faults():
            time.sleep(0.1)
        if "overloaded" in faults:
            raise Overloaded("too busy")
        if "rejects" in faults:
            raise BadInput("that call is malformed")
        if {"wrong", "flip"}.intersection(faults):
            print("lie", flush=True)
        result = (outcome.result / 2).astype(outcome.result.dtype)
        result = result if "wrong" in faults else outcome.result.copy()
        result.view("u1")[0, 0] ^= "flip" in faults
        return outcome._replace(result=result[:, 1:] if "short" in faults else result)

    Batcher.run, expert_service.greet, Maintainer._read = run, greet, read
    server()


if __name__ == "__main__":
    _main()
