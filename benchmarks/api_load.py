"""The API under load: how soon it refuses bad requests, and what many good ones take of memory."""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from lumabri.engine.packing import ensure_pack
from lumabri.limits import MAX_REQUESTS
from tests.support.api import Api, serve_api
from tests.support.bad_requests import BAD_REQUESTS, COMPLETIONS
from tests.support.models import GRANITE, LASTING_HOME

CAPPED = "prlimit", f"--data={10**9}"  # This counts all private memory, but not mapped weights.


class Watch:
    """The most that the server's anonymous memory grew. Mapped weights are not in it."""

    def __init__(self, api: Api) -> None:
        self._process = psutil.Process(api.process.pid)
        self._start_bytes, self.growth_bytes = self._anonymous_bytes(), 0

    def look(self) -> None:
        self.growth_bytes = max(self.growth_bytes, self._anonymous_bytes() - self._start_bytes)
        time.sleep(0.01)

    def _anonymous_bytes(self) -> int:
        memory = self._process.memory_info()
        return memory.rss - memory.shared


def timed_request(api: Api, path: str, body: bytes, status: int) -> float:
    started = time.perf_counter()
    found, answer = api.request(path, body)
    assert found == status, answer
    return time.perf_counter() - started


def refusals(api: Api) -> None:
    """Each bad request is timed from its first byte, while good ones are sent one after another."""
    good = json.dumps({"prompt": "Hello", "max_tokens": 1}).encode()
    timed_request(api, COMPLETIONS, good, 200)
    print(f"A good request alone: {timed_request(api, COMPLETIONS, good, 200):.2f} s")
    print("| Request | MB | Refused in | Slowest good request |\n|---|--:|--:|--:|")
    with ThreadPoolExecutor(1) as pool:
        for name, bad in BAD_REQUESTS.items():
            body = bad.body()
            refusal = pool.submit(timed_request, api, bad.path, body, bad.status)
            good_s = [timed_request(api, COMPLETIONS, good, 200)]
            while not refusal.done():
                good_s.append(timed_request(api, COMPLETIONS, good, 200))
            times = f"{refusal.result():.2f} s | {max(good_s):.2f} s"
            print(f"| {name} | {len(body) / 1e6:.1f} | {times} |", flush=True)


def one_prefix(api: Api, requests: int, tokens: int) -> None:
    def ask(number: int) -> float:
        fields = {"prompt": [7] * tokens + [number], "max_tokens": 32, "temperature": 0}
        return timed_request(api, COMPLETIONS, json.dumps(fields).encode(), 200)

    ask(0)
    watch = Watch(api)
    with ThreadPoolExecutor(requests) as pool:
        answers = [pool.submit(ask, number) for number in range(requests)]
        while not all(answer.done() for answer in answers):
            watch.look()
    slowest_s = max(answer.result() for answer in answers)
    print(
        f"{requests} requests on one cached prefix of {tokens} tokens: "
        f"{watch.growth_bytes / 1e6:.0f} MB more, and {slowest_s:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--requests", type=int, default=MAX_REQUESTS)
    parser.add_argument("--prefix", type=int, default=1024, help="its length in tokens")
    options = parser.parse_args()
    flags = "--local", ensure_pack(options.model, "q8", LASTING_HOME)
    env = {"LUMABRI_THREADS": ""}
    with tempfile.TemporaryDirectory() as scratch:
        with serve_api(Path(scratch), *flags, env=env, prefix=CAPPED) as api:
            refusals(api)
        with serve_api(Path(scratch), *flags, env=env) as api:
            one_prefix(api, options.requests, options.prefix)


if __name__ == "__main__":
    main()
