import itertools
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from lumabri import limits
from lumabri.bitset import Bitset, MemberCounts
from lumabri.tracker import shares
from lumabri.tracker.holdings import ExpertHolding, Offer
from lumabri.tracker.leases import Lease, Leases
from lumabri.tracker.placement import Placement, assign_experts
from tests.support.nodes import holding, version

MODEL = ExpertHolding(version(), layers=Bitset([0, 1, 2, 4]), per_layer=5, held=Bitset())


@pytest.mark.parametrize("shared", ["model", "source"])
def test_policies_run_on_every_change_until_they_have_spent_a_part_of_a_core(monkeypatch, shared):
    class Clock:
        now_s, cpu_s = 100.0, 0.0

        def monotonic(self):
            return self.now_s

        def thread_time(self):
            return self.cpu_s

    def policy(holdings, settled):
        clock.cpu_s += 0.015
        return dict.fromkeys(holdings, Bitset([0]))

    monkeypatch.setattr(shares, "time", clock := Clock())
    leases = Leases()
    planner, answered = shares.Shares(leases, lambda offer: offer.files, lambda _: policy), []
    for number in range(1000):  # a hundred joins a second, for ten seconds
        clock.now_s += 0.01
        source, name = (str(number), "tiny") if shared == "model" else ("one", f"m{number}")
        key, donor = source.encode(), holding(name, quota_bytes=1)
        leases.take(Lease(key, source, Offer(files=(donor,)), number, 999))
        answered.append(planner.share(key, donor, settled=True))
        planner.prune()
    assert all(answered[:20])
    assert 2 < clock.cpu_s < 2.5


@pytest.mark.parametrize(
    "later", [(), (holding("renamed", quota_bytes=1),), (holding(quota_bytes=0),)]
)
def test_a_plan_is_forgotten_when_its_last_donor_goes(later):
    class Policy:
        def __init__(self, model):
            policies.add(self)

        def __call__(self, holdings, settled):
            return dict.fromkeys(holdings, Bitset([0]))

    leases, donor, policies = Leases(), holding(quota_bytes=1), weakref.WeakSet()
    planner = shares.Shares(leases, lambda offer: offer.files, Policy)
    leases.take(Lease(b"key", "source", Offer(files=(donor,)), 0, 999))
    planner.share(b"key", donor, settled=True)
    planner.prune()
    assert len(policies) == 1
    leases.take(Lease(b"key", "source", Offer(files=later), 1, 999))
    planner.prune()
    assert not policies


def test_a_slow_policy_holds_up_only_the_donor_that_runs_it():
    started, released = threading.Event(), threading.Event()

    def policy(holdings, settled):
        started.set()
        assert released.wait(120)
        return dict.fromkeys(holdings, Bitset([0]))

    leases, donor = Leases(), holding(quota_bytes=1)
    for key in (b"first", b"second"):
        leases.take(Lease(key, "source", Offer(files=(donor,)), 0, 999))
    planner = shares.Shares(leases, lambda offer: offer.files, lambda _: policy)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(planner.share, b"first", donor, settled=True)
        started.wait()
        assert planner.share(b"second", donor, settled=True) is None
        planner.prune()
        released.set()
    assert first.result() == planner.share(b"second", donor, settled=True) == Bitset([0])


def test_a_donor_that_joins_a_large_swarm_costs_no_more_than_in_a_small_one(monkeypatch):
    monkeypatch.setattr(shares, "_CORE_SHARE", 1e9)
    leases, donor, looked_at, counted = Leases(), replace(MODEL, capacity=3), [], []
    add = MemberCounts.add
    monkeypatch.setattr(MemberCounts, "add", lambda *arguments: counted.append(add(*arguments)))

    def experts_of(offer):
        looked_at.append(offer)
        return offer.experts

    planner = shares.Shares(leases, experts_of, lambda model: Placement(model).update)
    for number in range(100):
        leases.take(Lease(key := bytes([number]), str(number), Offer(experts=(donor,)), 0, 999))
        assert len(planner.share(key, donor, settled=True)) == 3
    assert len(looked_at) == 100
    assert len(counted) <= 400


@pytest.mark.parametrize(
    "policy_for", [lambda model: Placement(model).update, lambda _: shares.afresh(assign_experts)]
)
def test_following_the_changes_gives_the_same_shares_as_placing_all(monkeypatch, policy_for):
    monkeypatch.setattr(shares, "_CORE_SHARE", 1e9)
    monkeypatch.setattr(limits, "MAX_PEERS", 8)  # so that it sometimes falls too far behind
    leases, rng, stamps = Leases(), random.Random(0), itertools.count()
    planner = shares.Shares(leases, lambda offer: offer.experts, policy_for)
    keys, offered, expected = [bytes([n]) for n in range(8)], {}, {}
    for _ in range(500):
        for key in rng.choices(keys, k=rng.choice([1, 1, 2, 3, 12])):
            peer = replace(
                MODEL,
                held=rng.choice(
                    [Bitset(), Bitset.from_bits(rng.getrandbits(25)), MODEL.every_expert]
                ),
                claimed=rng.choice([Bitset(), Bitset.from_bits(rng.getrandbits(25))]),
                allowed=rng.choice([Bitset(), Bitset(), Bitset.from_bits(rng.getrandbits(25))]),
                capacity=rng.choice([0, 2, 5, 7, 30]),
                speed_bytes_s=rng.choice([0, 10**9, 10**10]),
            )
            offered[key] = rng.choice([(), (peer,), (peer,)])
            leases.take(Lease(key, "source", Offer(experts=offered[key]), next(stamps), 999))
        expected = assign_experts(
            {
                key: replace(peer, claimed=expected.get(key, peer.claimed))
                if peer.is_donor
                else peer
                for key, peers in offered.items()
                for peer in peers
            }
        )
        for key in keys:
            assert planner.share(key, MODEL, settled=True) == expected.get(key)
