"""Four chatters and seven servers, all real processes, while the servers fail in every way.

The swarm is private, and whom the chatters trust and check is left to the defaults.

CHAOS_SEED picks the faults and the conversations; their timing is the machine's. CHAOS_MINUTES
adds random episodes until so much time has passed.
"""

import os
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing

import pytest

import lumabri
from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack
from lumabri.settings import Settings
from tests.chaos.episodes import at_random, every_kind
from tests.chaos.gauges import Gauges
from tests.chaos.peers import BYTES, EXPERTS, TRACKER, Peer
from tests.chaos.users import HANG_S, User
from tests.support.swarm import Swarm, wait_until

SEED = int(os.environ.get("CHAOS_SEED", 0))
SOAK_S = 60 * float(os.environ.get("CHAOS_MINUTES", 0))
PAUSE_S = 0.7 if SOAK_S else 0.03  # after each token, so that a soak leaves the machine usable

TOKEN = "chaos"
FAMILY = "qwen3_5_moe"  # its spans keep both keys and recurrent state


class Chaos(ExitStack):
    def __init__(self):
        super().__init__()
        self.peers, self.users, self.gauges = {}, [], Gauges()
        self._dice, self._began = random.Random(f"{SEED} timing"), time.monotonic()

    def start(self, folder, pack_dir):
        self.push(self._show_logs)
        lines, swarm = (
            self.enter_context(ExitStack()),
            self.enter_context(Swarm(folder, defaults=True)),
        )

        def serve(name, services, *flags):
            peer = Peer(swarm, services, *flags, env={"LUMABRI_TOKEN": TOKEN})
            self.peers[name] = lines.enter_context(closing(peer))
            return self.peers[name]

        tracker = serve("tracker", [TRACKER], "--tracker-only")
        join = "--join", tracker.address
        tracker.server.wait_until_ready()
        serve("origin", [BYTES, EXPERTS], *join, "--model", pack_dir).server.wait_until_ready()
        serve("front", [EXPERTS], *join, "--layers", "0-1")
        serve("back", [EXPERTS], *join, "--layers", "2")
        serve("placed", [EXPERTS], *join, "--hold", 18)
        serve("liar", [EXPERTS], *join, "--stride", "1:0")
        serve("disk", [BYTES], *join, "--donate", 1)
        self._wait_for_servers()

        settings = Settings(swarm.new_home(), threads=1, speculate=False)
        local = self.enter_context(lumabri.load(pack_dir, settings=settings))
        for name, options in {
            "experts": dict(experts="remote", spans="never", hedge_ms=300),
            "spans": dict(experts="auto", spans="always", draft=pack_dir),
            "fickle experts": dict(experts="auto", spans="never", fickle=True, spread=1),
            "fickle spans": dict(experts="remote", spans="always", fickle=True),
        }.items():
            dice = random.Random(f"{SEED} {name}")
            options |= {"tracker": tracker.address, "token": TOKEN, "pause_s": PAUSE_S}
            user = User(name, swarm.new_home(), local, dice, **options)
            self.users.append(self.enter_context(closing(user)))
        self._wait_for_each("sound_turns", 1)

    @property
    def elapsed_s(self):
        return time.monotonic() - self._began

    def met(self):
        return sum((user.tally() for user in self.users), Counter())

    def play(self, episode):
        """No fault heals before every chatter has ended a turn that it began under all of them."""
        print(f"{self.elapsed_s:5.0f} s  {episode.faults}", flush=True)
        before = self.met()
        with ExitStack() as faults:
            for name, how, *arguments in episode.faults:
                time.sleep(self._dice.uniform(0, 0.3))
                faults.enter_context(getattr(self.peers[name], how)(*arguments))
            self._wait_for_each("turns", 2)
            if episode.until:
                self._wait(lambda: (self.met() - before)[episode.until], episode.until)
        self._recover()

    def _recover(self):
        """Once the servers are back, every chatter must get right replies again by itself."""
        self._wait_for_servers()
        self._wait_for_each("sound_turns", 2)
        for user in self.users:
            user.measure(self.gauges)
        for name, peer in self.peers.items():
            self.gauges.read(name, peer.server.process.pid)

    def _wait_for_servers(self):
        for name, peer in self.peers.items():
            self._wait(peer.is_ready, name)

    def _wait_for_each(self, count, more):
        goals = {user: getattr(user, count) + more for user in self.users}
        for user, goal in goals.items():
            self._wait(lambda: getattr(user, count) >= goal, f"{user.name}: {count}")  # noqa: B023

    def _wait(self, condition, what):
        wait_until(lambda: condition() or any(u.failure for u in self.users), what, 3 * HANG_S)
        for user in self.users:
            if user.failure:
                raise user.failure

    def _show_logs(self, failure, *_):
        for user in self.users:
            if failure:
                print(f"--- {user.name}\n{user.log()[-20_000:]}", file=sys.stderr)
            print(f"{user.name}: {dict(user.tally())}")
            for (kind, message), count in user.errors.items():
                print(f"    {count} x {kind}: {message}")
        for (name, pid, gauge), (early, late) in self.gauges.levels().items():
            print(f"{name}: {gauge} {early}, then {late}", self.gauges.series[name, pid, gauge])


@pytest.mark.system
@pytest.mark.timeout(SOAK_S + 900)
def test_every_reply_is_right_or_a_clear_error_and_nothing_hangs_or_leaks(tmp_path):
    pack_dir = ensure_pack(str(write_fixture(tmp_path / "model", FAMILY)), "q8", tmp_path)
    dice = random.Random(SEED)
    with Chaos() as chaos:
        chaos.start(tmp_path / "swarm", pack_dir)
        for episode in every_kind(dice):
            chaos.play(episode)
        while chaos.elapsed_s < SOAK_S:
            # A leak shows only in a process that lives long.
            elders = ("tracker", "origin") if chaos.elapsed_s > SOAK_S / 2 else ("liar", "disk")
            chaos.play(at_random(dice, immortal=("front", *elders)))

        for user in chaos.users:
            user.leave()
            assert "Traceback" not in user.log()
            assert user.met["right"] > user.errors.total() - user.met["refused"]
            assert user.banned <= chaos.peers["liar"].keys
        assert all(chaos.met()[kind] for kind in ("failover", "checked", "lie", "guess"))
        assert not chaos.gauges.leaks()
