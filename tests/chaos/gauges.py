"""Whether a process's threads, descriptors and memory stay flat."""

from collections import defaultdict

import psutil

# How far a level may rise. Pools keep the threads of their busiest moment.
SLACK = {"threads": 24, "descriptors": 16, "memory_mb": 14, "objects": 20_000}

_RELAY_THREADS = 48  # what a tracker takes on when every executor needs its relay at once
_LEAST_READINGS = 4


class Gauges:
    def __init__(self):
        self.series = defaultdict(list)  # by name, process id and gauge

    def read(self, name, pid, **more):
        process = psutil.Process(pid)
        memory = process.memory_info()
        levels = {"threads": process.num_threads(), "descriptors": process.num_fds(), **more}
        for gauge, level in (levels | {"memory_mb": (memory.rss - memory.shared) >> 20}).items():
            self.series[name, pid, gauge].append(level)

    def levels(self):
        """The most in each series' first third and the least in its last, which spares a spike."""
        thirds = {key: -(-len(series) // 3) for key, series in self.series.items()}
        return {
            key: (max(series[: thirds[key]]), min(series[-thirds[key] :]))
            for key, series in self.series.items()
            if len(series) >= _LEAST_READINGS
        }

    def leaks(self):
        return {
            key: self.series[key]
            for key, (early, late) in self.levels().items()
            if late > early + SLACK[key[2]] + _RELAY_THREADS * (key[::2] == ("tracker", "threads"))
        }
