"""A random pack on an origin and two donors, each with too little RAM for it."""

import json
import random
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.store.folder import Folder
from tests.support import footprint
from tests.support.swarm import LUMABRI, Swarm, environment

SHAPE = "Qwen3.6-35B-A3B"
LOCAL_EXPERTS_GB = 2.0  # with the dense weights, about as much as a peer has
WAYS = {  # the chatter's --experts and --spans, and the most that it may take
    "Remote experts": ("remote", "never", 3.5e9),
    "Spans": ("remote", "always", 1.5e9),
}
# A random model that is greedy repeats itself, and its routes.
SAMPLING = dict(temperature=1, seed=1)


class Rig(ExitStack):
    """The origin streams whatever the donors have no room for."""

    def __init__(self, folder, config, weights_gb, threads):
        super().__init__()
        self.folder, self.pack, self.threads = folder, folder / "pack", threads
        self._weights_gb, self.peers = weights_gb, {}
        if not self.pack.exists():
            write_random_pack(config, "q4", self.pack)

    def start(self):
        swarm = self.enter_context(Swarm(self.folder / "logs"))
        env = {"LUMABRI_RAM_GB": self._weights_gb, "LUMABRI_THREADS": self.threads}
        env["LUMABRI_STRIPES"] = 0  # One of the ways needs whole layers.
        with self.sweeping():
            # `serve` would hash the pack too, but the swarm does not wait that long.
            Folder(self.pack, self.folder / "Origin").root  # noqa: B018
            for name in ("Origin", "Donor 1", "Donor 2"):
                joins = self.peers and ("--join", self.peers["Origin"].address, "--hold", "auto")
                server = swarm.start(
                    *joins or ("--model", self.pack), home=self.folder / name, env=env
                )
                while "\nready " not in server.log() and server.process.poll() is None:
                    time.sleep(0.1)  # a first download may outlast a test's patience
                self.peers[name] = server.wait_until_ready()
        return self

    @property
    def vouched(self):
        """The machines are one household's, so their results are only sampled."""
        return ",".join(peer.key.hex() for peer in self.peers.values())

    @contextmanager
    def sweeping(self):
        def keep_sweeping():
            while not done.wait(1):
                footprint.drop_unmapped(self.folder.rglob("*.safetensors"))

        done = threading.Event()
        (sweeper := threading.Thread(target=keep_sweeping)).start()
        try:
            yield
        finally:
            done.set()
            sweeper.join()

    def chat(self, way, prompt_tokens, tokens, local_experts_gb=LOCAL_EXPERTS_GB):
        """The reply of a `lumabri chat`, local if `way` is None, with its "peak_bytes"."""
        letters = random.Random(0).choices("abcdefghijklmnopqrstuvwxyz ", k=prompt_tokens)
        flags = {"prompt": "".join(letters), "max-new": tokens, **SAMPLING}
        env = {"LUMABRI_THREADS": self.threads}
        if way:
            experts, spans, _ = WAYS[way]
            env["LUMABRI_TRUSTED_PEERS"] = self.vouched
            flags |= {
                "tracker": self.peers["Origin"].invitation,
                "experts": experts,
                "spans": spans,
            }
        else:
            flags["local"], env["LUMABRI_RAM_GB"] = self.pack, local_experts_gb
        words = (f"--{name}={value}" for name, value in flags.items())
        result = subprocess.run(
            [*footprint.MEASURED, *LUMABRI, "chat", "--json", *words],
            env=environment(self.folder / ("Chatter" if way else "Origin"), env),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        peak_bytes = footprint.reported_peak_bytes(result.stderr)
        return json.loads(result.stdout) | {"peak_bytes": peak_bytes}
