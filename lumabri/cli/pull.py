"""`lumabri pull`: a swarm's whole model on this disk, for working offline."""

import shutil
from contextlib import closing

import click

from lumabri.cli.shared.options import pubkey_option
from lumabri.cli.shared.own_swarm import swarm_settings
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.view import gigabytes
from lumabri.swarm.weights.files import open_model
from lumabri.telemetry import Tally
from lumabri.trust.manifest import BLOCK_BYTES


@click.command()
@click.option("--tracker", metavar="H:P", help="The swarm: an address or an invitation.")
@click.option("--model", metavar="NAME", help="Which of the swarm's models.")
@pubkey_option
def command(tracker: str | None, model: str | None, pubkey: str | None) -> None:
    """Fetch all of a swarm's model, so that it answers here with every server off.

    Run it again to go on after a break, to mend damage, or to get a new version.
    """
    settings, tally = swarm_settings(tracker, model=model, pubkey=pubkey), Tally()
    with (
        show_progress() as progress,
        Directory(settings) as directory,
        closing(open_model(directory, settings.model, settings, tally, progress)) as mirror,
    ):
        _require_room(mirror, settings)
        mirror.check(*(Extent(file, 0, size) for file, size in mirror.sizes.items()))
    size, fetched = gigabytes(mirror.manifest.size_bytes), gigabytes(tally.read().bytes_fetched)
    click.echo(f"{mirror.version.name} is all on this disk: {size}, of which {fetched} came now")


def _require_room(mirror: Mirror, settings: Settings) -> None:
    name, size_bytes = mirror.version.name, mirror.manifest.size_bytes
    if settings.cache_gb is not None and size_bytes > settings.cache_gb * 1e9:
        raise BadInput(
            f"{name} takes {gigabytes(size_bytes)}, so the cache would not keep it; "
            f"raise LUMABRI_CACHE_GB from {settings.cache_gb:g}"
        )
    missing_bytes = sum(
        min(size, mirror.present(file).count(0) * BLOCK_BYTES)
        for file, size in mirror.sizes.items()
    )
    if (short_bytes := missing_bytes - shutil.disk_usage(mirror.folder).free) > 0:
        raise BadInput(
            f"the disk that holds {mirror.folder.parents[1]} is {gigabytes(short_bytes)} short for "
            f"{name}; free that much (see `lumabri cache`), or move LUMABRI_CACHE"
        )
