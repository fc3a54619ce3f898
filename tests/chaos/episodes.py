"""What goes wrong, and when: a pure function of the seed."""

from typing import NamedTuple

HONEST = ("origin", "front", "back", "placed")  # executors
EXECUTORS = (*HONEST, "liar")
SERVERS = ("tracker", *EXECUTORS, "disk")
FICKLE = ("liar", "disk")  # these may come back under another key

_DEATHS = ("killed", "stopped", "restarted")


class Episode(NamedTuple):
    """Faults that overlap. Each is a server's name, a method of `Peer`, and its arguments."""

    faults: list[tuple]
    until: str | None = None  # it lasts until some chatter has met this


def _far(*names):
    return [(name, "delayed", 0.04) for name in names]


def every_kind(dice):
    """One episode of each kind, built so that its fault cannot go unfelt.

    The relay takes the most threads, so it comes first, to fill the pools, and again last.
    """
    relay = Episode([(name, "cut_off") for name in EXECUTORS])
    episodes = [
        Episode([*_far(*HONEST), ("liar", "behaving", "wrong")], until="lie"),
        Episode([*_far("origin"), ("disk", "behaving", "corrupt")], until="corruption"),
        Episode([("tracker", "killed"), ("origin", "killed"), ("back", "restarted")]),
        Episode([("origin", "killed"), ("liar", "killed")], until="forward"),
        Episode([(name, "reborn") for name in FICKLE]),
        Episode([(name, "frozen") for name in SERVERS], until="Unavailable"),
    ]
    return [relay, *dice.sample(episodes, len(episodes)), relay]


def at_random(dice, immortal):
    """One to four servers fail, each in its own way. None of `immortal` ends its process."""
    faults = []
    for name in dice.sample(SERVERS, dice.randint(1, 4)):
        ways = [("frozen",), ("cut_off",), ("delayed", dice.choice([0.01, 0.05, 0.2]))]
        deaths = (*_DEATHS, "reborn") if name in FICKLE else _DEATHS
        ways += [(death,) for death in deaths if name not in immortal]
        ways += [("behaving", fault) for fault in _misdeeds(name)]
        faults.append((name, *dice.choice(ways)))
    return Episode(faults)


def _misdeeds(name):
    misdeeds = ["overloaded", "rejects", "stall"] if name in EXECUTORS else []
    misdeeds += ["wrong", "flip"] * 4 if name == "liar" else []
    return misdeeds + (["corrupt"] * 4 if name in ("origin", "disk") else [])
