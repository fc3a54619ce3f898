"""A small network of namespaces, joined to each other and to nothing else."""

import shutil
import subprocess
import sys
from contextlib import ExitStack

_FIREWALL = """
table inet wall {
  chain input {
    type filter hook input priority 0
    iifname eth0 tcp flags & (syn | ack) == syn counter drop
  }
}
"""
_MULTICAST_COUNTER = """
table inet watch {
  counter multicast {}
  chain output {
    type filter hook output priority 0
    ip daddr 224.0.0.0/4 meta l4proto udp counter name multicast
    ip6 daddr ff00::/8 meta l4proto udp counter name multicast
  }
}
"""
_READ_METRICS = """
import urllib.request as web
print(web.build_opener(web.ProxyHandler({})).open("http://127.0.0.1:9300").read().decode())
"""


def available():
    programs = all(map(shutil.which, ("unshare", "nsenter", "ip", "nft", "tc")))
    return programs and subprocess.run(["unshare", "--net", "true"]).returncode == 0


class Host:
    """A namespace, which lasts until its holder's standard input closes."""

    def __init__(self, stack, address):
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder)
        assert holder.stdout.readline(), "cannot make a network namespace"
        self.address, self.pid = address, holder.pid
        self.prefix = ("nsenter", "--net", "--target", str(holder.pid))

    def run(self, *command, stdin=""):
        return subprocess.run(
            [*self.prefix, *command], input=stdin, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def ip(self, *commands):
        self.run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")

    def drop_incoming_connections(self):
        self.run("nft", "-f", "-", stdin=_FIREWALL)

    def count_multicast(self):
        """Start to count the UDP packets sent to groups, and return what reads the count."""
        self.run("nft", "-f", "-", stdin=_MULTICAST_COUNTER)
        listing = ("nft", "list", "counter", "inet", "watch", "multicast")
        return lambda: int(self.run(*listing).partition("packets")[2].split()[0])

    def throttle(self, rate, device="eth0"):
        """Send at `rate`, such as "2mbit", through a queue of 300 ms that drops when it is full."""
        shaper = ("tbf", "rate", rate, "burst", "4k", "latency", "300ms")
        self.run("tc", "qdisc", "replace", "dev", device, "root", *shaper)

    def metric(self, name):
        """The sum of the samples whose lines start with `name`. Needs `--metrics 9300`."""
        lines = self.run(sys.executable, "-c", _READ_METRICS).splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


class Network(ExitStack):
    """`hub` is 10.77.0.1, and has the bridge that every other host is plugged into."""

    def __init__(self):
        super().__init__()
        self.hub, self._ports = Host(self, "10.77.0.1"), {}
        self.hub.ip("link add lan type bridge", "addr add 10.77.0.1/24 dev lan", "link set lan up")

    def host(self):
        number = len(self._ports) + 2
        host, port = Host(self, f"10.77.0.{number}"), f"port{number}"
        self.hub.ip(
            f"link add {port} type veth peer name eth0 netns {host.pid}",
            f"link set {port} master lan up",
        )
        host.ip(f"addr add {host.address}/24 dev eth0", "link set eth0 up")
        self._ports[host] = port
        return host

    def throttle(self, host, rate):
        """Slow the host's link in both directions."""
        host.throttle(rate)
        self.hub.throttle(rate, self._ports[host])
