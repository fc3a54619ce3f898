"""The thread that keeps a waiter's core awake, as Linux shows it, in a process of its own."""

import json
import os
import subprocess
import sys

PROGRAM = """
import json, os, sys, time, psutil
from lumabri.kernels.awake import AWAKE

cores = os.sched_getaffinity(0)
for wait_s in json.loads(sys.argv[1]):
    os.sched_setaffinity(0, {max(cores) if wait_s else min(cores)})
    with AWAKE:
        wait_s and time.sleep(wait_s)
if not os.fork():
    for core in [*cores] * 5:
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, cores)
        with AWAKE:
            pass
        if os.sched_getaffinity(0) != cores:
            os._exit(1)
    os._exit(0)
assert os.wait()[1] == 0, "a forked child was pinned in place of the spinner"
print(json.dumps([
    {"cpu_s": user_s + system_s, "cores": sorted(os.sched_getaffinity(id))}
    for id, user_s, system_s in psutil.Process().threads()
    if os.sched_getscheduler(id) == os.SCHED_IDLE
]))
"""


def spinners_after(waits_s):
    command = [sys.executable, "-c", PROGRAM, json.dumps(waits_s)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_long_waits_have_no_spinner():
    assert spinners_after([0.01] * 5) == []


def test_after_brief_waits_one_follows_the_waiter_at_the_lowest_priority_and_soon_stops():
    [spinner] = spinners_after([0] * 20 + [1])
    assert spinner["cores"] == [max(os.sched_getaffinity(0))]
    assert spinner["cpu_s"] < 0.2
