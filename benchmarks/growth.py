"""Time and memory at two sizes ten times apart: with real weights, and then at Kimi K3's size.

The second pair are hollow packs, whose hashes are worked out and not read. So `sign` and the origin
are timed there as on any start but the first. The donors that cover a model take shares over gRPC,
but load nothing. Equal blocks are fetched once, so less is fetched than for a real expert.
"""

import tempfile
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from tests.support.growth import KIMI, WIDTHS, hollow, with_weights

CHECKPOINTS = [
    WIDTHS | dict(num_hidden_layers=4, num_experts=32),
    WIDTHS | dict(num_hidden_layers=11, num_experts=96),
]
HOLLOW = [KIMI | dict(num_hidden_layers=10), KIMI]


def compare(title, measure, sizes):
    results = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(measure(Path(scratch), size))
    table = Table("", "Small", "Large", "Ratio", title=title, box=None)
    for name in results[0]:
        small, large = (result[name] for result in results)
        cells = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (small, large))
        table.add_row(name, *cells, f"{large / small:.1f}")
    return table


@click.command(help=__doc__)
@click.option("--part", type=click.Choice(["weights", "kimi"]), help="[default: both]")
def main(part):
    console = Console(width=100)
    if part != "kimi":
        console.print(compare("Random bf16 weights, packed as q8", with_weights, CHECKPOINTS))
    if part != "weights":
        console.print(compare("Kimi K3, and a tenth of it", hollow, HOLLOW))


if __name__ == "__main__":
    main()
