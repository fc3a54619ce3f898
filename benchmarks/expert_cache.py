"""What a cache of experts saves, and how well the next layer's are guessed, on Granite's routing.

Random weights cannot show either. The calls of four real replies are replayed through the cache,
and through one that drops the least recently used expert. Nothing is timed.
"""

from collections import OrderedDict
from contextlib import closing
from itertools import pairwise
from unittest.mock import Mock, patch

import click
import numpy as np
from rich.console import Console
from rich.table import Table

import lumabri
from lumabri.engine.packing import ensure_pack
from lumabri.engine.run.expert_cache import ExpertCache, slot_bytes
from lumabri.engine.run.experts import LocalExperts
from tests.support.models import GRANITE, LASTING_HOME, open_pack

QUESTIONS = (
    "Explain how a bicycle stays upright.",
    "Write a Python function that parses a CSV file, with tests.",
    "Écris un petit conte sur un renard.",
    "Solve 17*23+144/12 step by step, then prove that the square root of 2 is irrational.",
)
SHARES = 0.05, 0.1, 0.2, 0.3, 0.5


def record(folder, tokens):
    """Every call of the replies, and each layer's guesser."""
    settings = lumabri.Settings(LASTING_HOME, speculate=False)
    with (
        patch.object(LocalExperts, "table", return_value=None),
        patch.object(LocalExperts, "guess_with") as offered,
        patch.object(LocalExperts, "start", autospec=True, side_effect=LocalExperts.start) as start,
        lumabri.load(folder, settings=settings) as model,
    ):
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            with model.chat(messages, max_new=tokens, temperature=0.7, seed=1) as reply:
                reply.read()
    calls = [each.args[1] for each in start.call_args_list]
    return calls, dict(each.args for each in offered.call_args_list)


def our_misses(layout, slots, calls):
    reads, size_bytes = [], slots * slot_bytes(layout)
    store = Mock(has=lambda _: True, copy=lambda _, buffer, direct: reads.append(1) or buffer)
    with closing(ExpertCache(store, layout, lambda: size_bytes)) as cache:
        for call in calls:
            reads.clear()
            cache.deliver(cache.start(call.layer, np.unique(call.experts).tolist()), lambda _: None)
            yield len(reads)


def least_recent_misses(layout, slots, calls):
    kept = OrderedDict()
    for call in calls:
        wanted = [(call.layer, expert) for expert in np.unique(call.experts)]
        yield sum(key not in kept for key in wanted)
        for key in wanted:
            kept[key] = kept.pop(key, None)
        while len(kept) > slots:
            kept.popitem(last=False)


@click.command(help=__doc__)
@click.option("--tokens", default=100, show_default=True, help="In each reply.")
def main(tokens):
    folder = ensure_pack(GRANITE, "q4", LASTING_HOME)
    layout, (calls, guessers) = open_pack(folder).experts, record(folder, tokens)
    is_decoding = np.array([len(call.rows) == 1 for call in calls])
    columns = "RAM, as a share of the experts", "In tokens' worth", "Ours", "Least recently used"
    table = Table(*columns, title="Experts found in RAM while decoding", box=None)
    for share in SHARES:
        slots = round(share * len(layout.layers) * layout.count)
        policies = our_misses, least_recent_misses
        misses = (np.fromiter(each(layout, slots, calls), int)[is_decoding] for each in policies)
        hits = (f"{1 - each.mean() / layout.top_k:.0%}" for each in misses)
        table.add_row(f"{share:.0%}", f"{slots / len(layout.layers) / layout.top_k:.1f}", *hits)
    Console(width=120).print(table)

    are_right = [
        np.isin(guessers[following.layer](call.rows), following.experts)
        for call, following in pairwise(calls)
        if len(call.rows) == 1 and following.layer > call.layer
    ]
    print("Guesses that are right, by rank:", *(f"{x:.0%}" for x in np.mean(are_right, axis=0)))


if __name__ == "__main__":
    main()
