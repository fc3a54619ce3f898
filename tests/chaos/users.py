"""People at their chatters: each keeps asking, and judges every answer against a local model."""

import json
import select
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from lumabri.engine.fixture.tiny import END_OF_TURN
from tests.support.swarm import environment, wait_until

HANG_S = 150  # beyond the longest wait that the product allows itself, which is a minute

_MAX_PROMPT = 200
_RETRY_S = 0.5


class User:
    """It keeps one connection throughout, where leaks would add up.

    One that is `fickle` often starts again instead, with no cache and no bans.
    """

    def __init__(
        self, name, home, local, dice, *, pause_s, experts, spans, fickle=False, **settings
    ):
        self.name, self.met, self.failure = name, Counter(), None
        self.errors, self.banned = Counter(), set()
        self.turns = self.sound_turns = 0
        self._home, self._local, self._dice, self._pause_s = home, local, dice, pause_s
        self._mode, self._fickle = {"experts": experts, "spans": spans}, fickle
        self._counts, self._history = None, []
        self._resting, self._leaving = threading.Event(), threading.Event()
        self._lock = threading.Lock()  # held for a turn
        variables = {f"LUMABRI_{name.upper()}": value for name, value in settings.items()}
        variables["MALLOC_ARENA_MAX"] = 2  # as in `lumabri chat`; see docs/python.md
        variables["PYTHONPATH"] = Path(__file__).parents[2]
        self._log_path = home.with_suffix(".log")
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.chaos.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment(home, variables, defaults=True),
                text=True,
            )
        self._thread = threading.Thread(target=self._keep_asking, daemon=True)
        self._thread.start()

    def log(self):
        return self._log_path.read_text(errors="replace")

    def tally(self):
        return self.met + Counter(corruption=self.log().count("dropped it"))

    def measure(self, gauges):
        """Between two turns. One that often starts again is measured with its model closed."""
        self._resting.set()
        with self._lock:
            self._resting.clear()
            if self._fickle:
                self._disconnect()
            gauges.read(self.name, self.process.pid, objects=self._call("measure")["objects"])

    def leave(self):
        """Close the model, after which no thread, connection or file of its own may be left."""
        self._leaving.set()
        self._thread.join()
        if self.failure:
            raise self.failure
        self._disconnect()
        wait_until(lambda: self._call("measure")["threads"] == ["MainThread"], "threads to end")
        process = psutil.Process(self.process.pid)
        wait_until(lambda: not process.net_connections(), "connections to end")
        self._call("measure")  # which collects garbage
        assert {Path(file.path).name for file in process.open_files()} == {self._log_path.name}

    def close(self):
        self._leaving.set()
        self.process.kill()
        self._thread.join()
        with suppress(OSError), self.process:
            pass

    def _keep_asking(self):
        try:
            while not self._leaving.wait(self._pause_s):
                if not self._resting.is_set():
                    with self._lock:
                        self.sound_turns += self._turn()
                        self.turns += 1
        except BaseException as failure:
            self.failure = failure

    def _turn(self):
        """Returns whether every reply was right."""
        if self._counts is None:
            if self._is_refused(self._call("open", **self._mode)):
                self._leaving.wait(_RETRY_S)
                return False
            self._counts = Counter()
        requests = [self._request() for _ in range(self._dice.choice([1, 1, 2]))]
        answer = self._call("ask", requests=requests, pause_s=self._pause_s)
        counts = Counter(answer["counts"])
        news, self._counts = counts - self._counts, counts
        self.met += Counter(failover=news["failovers"], hedge=news["hedges"], lie=news["lies"])
        self.met += Counter(checked=news["rows_checked"], forward=news["forwards"])
        self.met += Counter(guess=sum(reply["guesses"] for reply in answer["replies"]))
        if (bans := self._home / "banned_peers").exists():
            self.banned |= set(bans.read_text().split("\n", 1)[1].split())
        verdicts = list(map(self._judge, requests, answer["replies"]))
        self.met.update(verdicts)
        if self._fickle and (self._dice.random() < 0.4 or news["lies"]):
            self._disconnect()
        return set(verdicts) == {"right"}

    def _request(self):
        """A new conversation, the next turn of the last, or an edit of it."""
        dice, history = self._dice, self._history
        kept = dice.choice([0, len(history), len(history), dice.randint(0, len(history))])
        letters = dice.choice([(65, 66), range(END_OF_TURN)])  # two letters draw drafts
        prompt = history[: kept if kept < _MAX_PROMPT else 0]
        prompt += dice.choices(letters, k=dice.choice([1, 5, 20, 80]))
        options = {"max_new": dice.randint(2, 10), "temperature": dice.choice([0, 1])}
        options |= {"seed": dice.getrandbits(32)}
        return {"prompt": prompt, "options": options, "cancel_after": dice.choice([1, *[None] * 7])}

    def _judge(self, request, reply):
        """What was shown before an error or a cancel must be right too."""
        tokens, ending = reply["token_ids"], reply["finish_reason"]
        assert (ending == "error") == ("error" in reply), reply
        assert ending != "cancelled" or request["cancel_after"], reply
        finished = ending not in ("cancelled", "error")
        if tokens or finished:
            options = request["options"] | ({} if finished else {"max_new": len(tokens)})
            with self._local.complete(request["prompt"], **options) as local:
                local.read()
            right = local.token_ids, local.summary().logits_sha256
            is_right = (tokens, reply["logits_sha256"]) == right
            assert is_right, f"{self.name} got a wrong reply to {request}: {reply}"
        self._history = request["prompt"] + tokens
        return reply["error"] if self._is_clear_error(reply) else "right"

    def _is_refused(self, answer):
        if refused := self._is_clear_error(answer):
            self.met["refused"] += 1
        return refused

    def _is_clear_error(self, answer):
        if "error" in answer:
            self.errors[answer["error"], answer["message"]] += 1
        return "error" in answer

    def _disconnect(self):
        if self._counts is not None:
            self._call("close")
            self._counts = None
            self.met["connection"] += 1
            shutil.rmtree(self._home)

    def _call(self, verb, **arguments):
        print(json.dumps([verb, arguments]), file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], HANG_S)[0]:
            self.process.send_signal(signal.SIGABRT)  # which logs every thread's stack
            self.process.wait()
            raise AssertionError(f"{self.name} hung in {verb}")
        line = self.process.stdout.readline()
        assert line, f"{self.name} crashed in {verb}"
        return json.loads(line)
