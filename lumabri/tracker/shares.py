"""Donors' shares: when to run a placement policy, and on which holdings."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from lumabri.bitset import Bitset
from lumabri.tracker.holdings import ExpertHolding, FileHolding, Offer
from lumabri.tracker.leases import Lease, Leases

H = TypeVar("H", FileHolding, ExpertHolding)

Policy = Callable[[Mapping[bytes, H | None], bool], dict[bytes, Bitset]]
"""One model's. It is told which peers have changed or left, and whether the tracker is settled.

It returns the shares of the donors among them, and of any others that have new ones.
"""

# Policies may take this part of a core for one model, and as much for one source, which could make
# up models without end. Each may save up for this long while it is not needed.
_CORE_SHARE, _SAVINGS_S = 0.2, 2.0
# While it runs for longer than this, other donors get their last shares, and keep their leases.
_WAIT_S = 0.1


@dataclass
class _CpuAllowance:
    rests_until_s: float = 0

    def spend(self, cpu_s: float, now_s: float) -> None:
        self.rests_until_s = max(self.rests_until_s, now_s - _SAVINGS_S) + cpu_s / _CORE_SHARE


@dataclass
class _Plan(Generic[H]):
    policy: Policy[H] | None = None
    revision: int = 0
    settled: bool = False
    shares: dict[bytes, Bitset] = field(default_factory=dict)
    budget: _CpuAllowance = field(default_factory=_CpuAllowance)
    running: threading.Lock = field(default_factory=threading.Lock)


class Shares(Generic[H]):
    """Runs one policy for each model, lazily: when a donor asks, and something has changed."""

    def __init__(
        self,
        leases: Leases,
        holdings_of: Callable[[Offer], Iterable[H]],
        policy_for: Callable[[H], Policy[H]],
    ) -> None:
        self._leases = leases
        self._holdings_of: Callable[[Offer], Iterable[H]] = holdings_of
        self._policy_for: Callable[[H], Policy[H]] = policy_for
        self._lock = threading.Lock()
        self._plans: dict[Hashable, _Plan[H]] = {}
        self._budgets: dict[str, _CpuAllowance] = {}  # by source

    def share(self, key: bytes, holding: H, settled: bool) -> Bitset | None:
        """The donor's share, or `None` until the policy has had its turn.

        The tracker is `settled` once every peer has had the time to register with it.
        """
        source = lease.source if (lease := self._leases.get(key)) else ""
        with self._lock:
            plan = self._plans.setdefault(_cut(holding), _Plan())
            budget = self._budgets.setdefault(source, _CpuAllowance())
        if plan.running.acquire(timeout=_WAIT_S):
            try:
                self._update(plan, holding, settled, (plan.budget, budget))
            finally:
                plan.running.release()
        return plan.shares.get(key)

    def prune(self) -> None:
        """Forget the plans whose donors are all gone, and the budgets that are full again."""
        full_s = time.monotonic() - _SAVINGS_S
        with self._lock:
            self._budgets = {s: b for s, b in self._budgets.items() if b.rests_until_s > full_s}
            self._plans = {
                cut: plan
                for cut, plan in self._plans.items()
                if plan.running.locked() or any(self._donates(key, cut) for key in plan.shares)
            }

    def _donates(self, key: bytes, cut: Hashable) -> bool:
        holding = self._holding(self._leases.get(key), cut)
        return holding is not None and holding.is_donor

    def _update(
        self, plan: _Plan[H], model: H, settled: bool, budgets: Sequence[_CpuAllowance]
    ) -> None:
        name, cut = model.version.name, _cut(model)
        revision, now_s = self._leases.revision(name), time.monotonic()
        resting = any(now_s < budget.rests_until_s for budget in budgets)
        if resting or (plan.revision, plan.settled) == (revision, settled):
            return
        started_s = time.thread_time()
        if not plan.policy or (leases := self._leases.changes(name, plan.revision)) is None:
            plan.policy = self._policy_for(model)
            leases = dict.fromkeys(plan.shares) | {x.key: x for x in self._leases.holders(name)}
        # Other threads read the shares meanwhile, so they are replaced whole.
        shares, news = plan.shares.copy(), {}
        for key, lease in leases.items():
            news[key] = _claiming(self._holding(lease, cut), shares.pop(key, None))
        shares |= plan.policy(news, settled)
        plan.revision, plan.settled, plan.shares = revision, settled, shares
        for budget in budgets:
            budget.spend(time.thread_time() - started_s, now_s)

    def _holding(self, lease: Lease | None, cut: Hashable) -> H | None:
        holdings = self._holdings_of(lease.offer) if lease else ()
        return {_cut(held): held for held in holdings}.get(cut)


def afresh(assign: Callable[[Mapping[bytes, H]], dict[bytes, Bitset]]) -> Policy[H]:
    """A policy that gives `assign` all the holdings each time, with the last shares as claims."""
    known: dict[bytes, H | None] = {}

    def policy(news: Mapping[bytes, H | None], settled: bool) -> dict[bytes, Bitset]:
        nonlocal known
        holdings = {key: held for key, held in {**known, **news}.items() if held}
        shares = assign(holdings)
        known = {key: _claiming(held, shares.get(key)) for key, held in holdings.items()}
        return shares

    return policy


def _claiming(holding: H | None, share: Bitset | None) -> H | None:
    """A donor may not have heard of its last share yet."""
    if holding and holding.is_donor and share is not None:
        return replace(holding, claimed=share)
    return holding


def _cut(holding: FileHolding | ExpertHolding) -> Hashable:
    """A peer that misstates how a model is divided is planned apart, and misleads nobody."""
    model = holding.version.name, holding.version.root
    if isinstance(holding, FileHolding):
        return model, holding.piece_count, holding.piece_bytes
    return model, holding.layers, holding.per_layer
