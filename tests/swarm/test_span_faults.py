"""A holder fails in mid-reply, while holders forward and guesses are in flight.

Each family meets one of the nine faults. With EVERY_FAULT=1, as in `make soak`, it meets them all.
"""

import itertools
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.holders import PROMPT, Holders, by_use, flip_a_bit, tokens_of

FAULTS = list(itertools.product(("killed", "frozen", "lying"), ("first", "middle", "last")))
REPLIES = [
    {"prompt": [n, *PROMPT[:20]], "temperature": temperature, "count": 32}
    for n, temperature in enumerate((0, 0.8))
]


def faults_for(name):
    return FAULTS if os.environ.get("EVERY_FAULT") else [FAULTS[zlib.crc32(name.encode()) % 9]]


def survive(holders, faults):
    """Every holder has a twin, which checks it and takes over."""
    twins = [[holders.holder(third, rtt_s=0) for _ in range(2)] for third in holders.thirds]
    for fate, place in faults:
        number = ("first", "middle", "last").index(place)
        chatter = holders.chatter(*itertools.chain(*twins), verify=100, speculate=True)
        chatter.wait_for_hops()
        expected = [chatter.draft(0.8, **options) for options in REPLIES]
        victim, heir = by_use(chatter, *twins[number])
        before = strike(victim, fate, chatter)

        with ThreadPoolExecutor(2) as threads:
            replies = [threads.submit(tokens_of, chatter.generator, **each) for each in REPLIES]
        assert [reply.result().logits_sha256 for reply in replies] == expected, (fate, place)
        assert before[0].forwards
        assert all(reply.result().guesses[1] for reply in replies)
        assert victim.id not in chatter.places
        assert chatter.banned == ({victim.id} if fate == "lying" else set())
        chatter.close()
        victim.kill()
        twins[number] = [heir, holders.holder(holders.thirds[number], rtt_s=0)]


def strike(victim, fate, chatter):
    """Once a reply is a few tokens long. The list that is returned then gets the counts so far."""
    struck = []

    def meddle(request, answer):
        if not struck and request.feeds[0].position > 28:
            struck.append(chatter.counts)
            if fate == "frozen":
                victim.line.rtt_s = 1000
            elif fate == "killed":
                victim.line.close()
        reply = answer()
        return flip_a_bit(reply) if struck and fate == "lying" else reply

    victim.meddle = meddle
    return struck


@pytest.mark.system
@pytest.mark.timeout(900)
def test_every_family(family_pack_dir, tmp_path):
    with Holders(tmp_path, family_pack_dir) as holders:
        survive(holders, faults_for(holders.pack.family_name))


@pytest.mark.granite
@pytest.mark.timeout(1800)
def test_granite(granite_pack, tmp_path):
    with Holders(tmp_path, granite_pack) as holders:
        survive(holders, faults_for("granite"))
