"""`lumabri pull`: a swarm's whole model on this disk, for working offline."""

import shutil
from contextlib import closing

import click

from lumabri.cli.shared.options import pubkey_option
from lumabri.cli.shared.own_swarm import swarm_settings
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.store.cache import Cache
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.view import gigabytes
from lumabri.swarm.weights.files import open_version
from lumabri.swarm.weights.maintainers import Maintainers
from lumabri.swarm.weights.remote_bytes import RemoteBytes
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Tally
from lumabri.trust.version import Version


@click.command()
@click.option("--tracker", metavar="H:P", help="The swarm: an address or an invitation.")
@click.option("--model", metavar="NAME", help="Which of the swarm's models.")
@pubkey_option
def command(tracker: str | None, model: str | None, pubkey: str | None) -> None:
    """Fetch all of a swarm's model, so that it answers here with every server off.

    Run it again to go on after a break, to mend damage, or to get a new version.
    """
    settings, tally = swarm_settings(tracker, model=model, pubkey=pubkey), Tally()
    with show_progress() as progress, Directory(settings) as directory:
        version = Trust(directory, settings).choose(settings.model)
        # Opening a version accepts it, and so ends the use of an older one that is all here.
        _require_room(directory, version, settings)
        with closing(open_version(directory, version, settings, tally, progress)) as mirror:
            mirror.check(*(Extent(file, 0, size) for file, size in mirror.sizes.items()))
    size, fetched = gigabytes(mirror.manifest.size_bytes), gigabytes(tally.read().bytes_fetched)
    click.echo(f"{version.name} is all on this disk: {size}, of which {fetched} came now")


def _require_room(directory: Directory, version: Version, settings: Settings) -> None:
    name, root = version.name, version.root
    with closing(Cache(settings)) as cache, closing(PeerTable(directory, version)) as table:
        remote = RemoteBytes(Maintainers(table), root, Tally(), cache.manifest(root))
        size_bytes = remote.manifest.size_bytes
        here_bytes = sum(entry.disk_bytes for entry in cache.entries() if entry.root == root)
    if settings.cache_gb is not None and size_bytes > settings.cache_gb * 1e9:
        raise BadInput(
            f"{name} takes {gigabytes(size_bytes)}, so the cache would not keep it; "
            f"raise LUMABRI_CACHE_GB from {settings.cache_gb:g}"
        )
    if (short_bytes := size_bytes - here_bytes - shutil.disk_usage(cache.folder).free) > 0:
        raise BadInput(
            f"the disk that holds {cache.folder.parent} is {gigabytes(short_bytes)} short for "
            f"{name}; free that much (see `lumabri cache`), or move LUMABRI_CACHE"
        )
