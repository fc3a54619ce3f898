"""The servers of a swarm, each behind delay lines, and all that can be done to one."""

from contextlib import contextmanager

from tests.support.delay import DelayLine
from tests.support.rogue import Rogue
from tests.support.swarm import free_port

TRACKER, BYTES, EXPERTS = range(3)  # added to a server's port

_RTT_S = 0.002


class _Quiet(Rogue):
    def log(self):
        return super().log().replace("activation\n", "").replace("lie\n", "")


class Peer:
    """It keeps its address, and its key unless `reborn`. Each fault heals when its block ends."""

    def __init__(self, swarm, services, *flags, env=None):
        self._swarm, self._services, self._home = swarm, services, swarm.new_home()
        self._port, self._outer_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self._outer_port}"
        self.keys = set()  # all that it has been ready with, in hex
        self._flags = (*flags, "--port", self._port, "--advertise", self.address)
        self._env = env
        self._connect()
        self._start()

    def is_ready(self):
        """One that gave up on the swarm at its start is started again, as systemd would."""
        running, log = self.server.process.poll() is None, f"\n{self.server.log()}"
        if running:
            if ready := "\nready " in log:
                self.keys.add(self.server.wait_until_ready().key.hex())
            return ready
        assert "\nready " not in log, log
        assert log.splitlines()[-1].startswith("error: "), log
        self._start()
        return False

    def close(self):
        while self.lines:
            self.lines.popitem()[1].close()

    @contextmanager
    def killed(self):
        self.server.kill()
        yield
        self._start()

    @contextmanager
    def stopped(self):
        assert self.server.stop() == 0, self.server.log()
        yield
        self._start()

    @contextmanager
    def restarted(self):
        self.server.kill()
        self._start()
        yield

    @contextmanager
    def reborn(self):
        """It is back at once under a new key, while its old lease still names the same ports."""
        self.server.kill()
        (self._home / "peer.key").unlink()
        self._start()
        yield

    @contextmanager
    def frozen(self):
        self.server.freeze()
        yield
        self.server.thaw()

    @contextmanager
    def delayed(self, rtt_s):
        for line in self.lines.values():
            line.rtt_s = rtt_s
        yield
        for line in self.lines.values():
            line.rtt_s = _RTT_S

    @contextmanager
    def cut_off(self):
        """It still dials out, so the tracker's relay reaches it."""
        self.close()
        yield
        self._connect()

    @contextmanager
    def behaving(self, fault):
        """One of a `Rogue`'s."""
        self.server.behave(fault)
        yield
        self.server.behave("honest")

    def _start(self):
        self.server = _Quiet(self._swarm, *self._flags, env=self._env, home=self._home)

    def _connect(self):
        self.lines = {
            n: DelayLine(("127.0.0.1", self._port + n), _RTT_S, port=self._outer_port + n)
            for n in self._services
        }
