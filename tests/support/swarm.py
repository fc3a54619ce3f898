"""Swarms of real processes on free loopback ports, each peer with a home of its own."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

TIMEOUT_S = 120
LUMABRI = (sys.executable, "-m", "lumabri")
# Most tests are not about trust, so they let strangers compute and anyone publish.
LAX = {"LUMABRI_TRUSTED_PEERS": "anyone", "LUMABRI_PUBLISHERS": "anyone"}
# Only a test that runs in a network namespace of its own may set this otherwise.
NO_MULTICAST = {"LUMABRI_DISCOVERY": "0"}


def python_of(checkout):
    """The command for the Python of another built checkout, which imports nothing from this one."""
    checkout = Path(checkout).resolve()
    if not (checkout / ".venv/bin/python").exists():
        raise SystemExit(f"{checkout} is not a built checkout; run `make build` in it")
    return "env", "-C", str(checkout), "-u", "PYTHONPATH", str(checkout / ".venv/bin/python")


def wait_until(condition, what="the condition", timeout_s=TIMEOUT_S):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def free_port():
    """A port P such that P, P+1 and P+2 are free, below the range that the kernel hands out."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 22_000
        with suppress(OSError), ExitStack() as stack:
            for offset in range(3):
                stack.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port


def environment(home, env=None, defaults=False):
    """Of the `LUMABRI_` variables, only those that the test names, and without `defaults` `LAX`.

    A variable that is `None` is left unset.
    """
    env = env if defaults else LAX | (env or {})
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("LUMABRI_")}
    own = {"LUMABRI_HOME": home, "LUMABRI_THREADS": 1, **NO_MULTICAST, **(env or {})}
    return inherited | {name: str(value) for name, value in own.items() if value is not None}


class Server:
    """One `lumabri serve`. Once it is ready, `facts` has the words of the line that said so."""

    def __init__(self, command, home, env, log_path, defaults=False):
        self.home, self.facts, self._log_path = home, {}, log_path
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(home, env, defaults),
            )

    @property
    def address(self):
        """Its tracker's."""
        return self.facts["tracker"]

    @property
    def key(self):
        return bytes.fromhex(self.facts["peer"])

    @property
    def invitation(self):
        return (self.home / "invitation").read_text().strip()

    def port(self, service):
        """Of "tracker", "maintainer", "executor" or "metrics"."""
        return int(self.facts[service].rpartition(":")[2])

    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_until_ready(self):
        def line():
            running = self.process.poll() is None
            lines = [x for x in self.log().split("\n")[:-1] if x.startswith("ready ")]
            assert lines or running, f"the server exited:\n{self.log()}"
            return lines

        self.facts = dict(word.split("=", 1) for word in wait_until(line, "ready")[0].split()[1:])
        return self

    def metric(self, name):
        """The sum of the samples whose lines start with `name`. Needs `--metrics 0`."""
        with socket.create_connection(("127.0.0.1", self.port("metrics"))) as connection:
            connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            lines = connection.makefile().read().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)  # a signal takes a moment

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self, how=signal.SIGTERM):
        """Ask it to stop, and return its exit status."""
        self.process.send_signal(how)
        self.thaw()
        return self.process.wait(TIMEOUT_S)


def _runs_a_tracker(flags):
    names = {flag.partition("=")[0] for flag in flags}
    return bool(names & {"--model", "--tracker-only"}) and not names & {"--join", "--donate"}


class Swarm:
    """On leaving, it stops every server, and fails if one crashed, hung or left a process.

    Its swarms are `--open` unless they are given a token, and its commands run with `LAX`.
    With `defaults=True` neither is so, and all is as a user gets it. `python` runs another
    checkout's commands: see `python_of`.
    """

    def __init__(self, folder, defaults=False, python=None):
        self.defaults = defaults
        self._lumabri = (*python, "-m", "lumabri") if python else LUMABRI
        self.folder, self.servers = Path(folder), []
        self.folder.mkdir(parents=True, exist_ok=True)
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        running = [server for server in self.servers if server.process.poll() is None]
        children = [c for s in running for c in psutil.Process(s.process.pid).children(True)]
        try:
            for server in reversed(running):
                server.process.terminate()
                server.thaw()
            statuses = [(server.process.wait(30), server) for server in running]
            leaked = [child for child in children if child.is_running()]
        finally:
            for server in running:
                server.kill()
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            for server in self.servers if failure else ():
                print(f"--- {server.home.name}\n{server.log()}", file=sys.stderr)
        if not failure:
            assert not leaked, f"left running: {leaked}"
            for status, server in statuses:
                assert status == 0 or not server.facts, f"exit status {status}:\n{server.log()}"
            for server in self.servers:
                assert "Traceback" not in server.log(), server.log()

    def new_home(self):
        return self.folder / f"home{next(self._numbers)}"

    def start(self, *flags, home=None, env=None, prefix=()):
        """Start a server without waiting. Give an earlier one's `home` to restart that peer.

        `prefix` is a command that runs it in a namespace, where it may listen on everything.
        """
        flags = [str(flag) for flag in flags]
        if not prefix:
            flags = ["--listen", "127.0.0.1", "--port", "0", *flags]  # a later flag wins
        if not self.defaults and _runs_a_tracker(flags) and not (env or {}).get("LUMABRI_TOKEN"):
            flags.append("--open")
        log_path = self.folder / f"server{next(self._numbers)}.log"
        server = Server(
            [*prefix, *self._lumabri, "serve", *flags],
            home or self.new_home(),
            env,
            log_path,
            self.defaults,
        )
        self.servers.append(server)
        return server

    def serve(self, *flags, **options):
        return self.start(*flags, **options).wait_until_ready()

    def run(self, *arguments, home=None, env=None, prefix=(), stdin=""):
        """Run a `lumabri` verb to its end. No outcome may include a traceback."""
        result = subprocess.run(
            [*prefix, *self._lumabri, *map(str, arguments)],
            env=environment(home or self.new_home(), env, self.defaults),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def chat(self, *flags, prompt="Hello", max_new=8, **options):
        """The `--json` object of one greedy reply, with standard error as "stderr"."""
        fixed = ("--prompt", prompt, "--max-new", max_new, "--temperature", 0, "--json")
        result = self.run("chat", *fixed, "--date", "2026-01-01", *flags, **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) | {"stderr": result.stderr}
