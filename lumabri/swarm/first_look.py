"""Looks at a model's swarm as a new chatter would, but stores no weight and accepts no version."""

from contextlib import closing
from typing import cast

from lumabri.engine.fingerprint import fingerprint_of
from lumabri.engine.pack import Pack, is_pack
from lumabri.engine.run.read_speed import read_speed_bytes_s
from lumabri.machine import spare_ram_bytes
from lumabri.store.source import Store
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.executors import Executors
from lumabri.swarm.peers.own_machine import OwnMachine
from lumabri.swarm.peers.prober import Prober
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.waiting import REPAIR_S
from lumabri.swarm.snapshot import Snapshot, Viewpoint
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.plan import HERE, Leg
from lumabri.swarm.view import SwarmView
from lumabri.swarm.weights.maintainers import Maintainers
from lumabri.swarm.weights.remote_bytes import RemoteBytes
from lumabri.telemetry import Tally


def first_look(table: PeerTable) -> SwarmView | None:
    """Time the executors with rows of zeros. A model that is plain files has no view.

    The kernels must have been configured.
    """
    remote = RemoteBytes(Maintainers(table), table.version.root, Tally())
    if not is_pack(remote.sizes):
        return None
    pack = Pack(cast(Store, remote))  # Only its description is read, and nothing is mapped.
    executors = Executors(table, pack, fingerprint_of(pack))
    with closing(Prober(executors, spans=False, dialling=True)) as prober:
        table.wait(prober.is_done, lambda: REPAIR_S)
    read_bytes_s = read_speed_bytes_s(pack, spare_ram_bytes(table.directory.settings))
    divider = Divider(pack, table, OwnMachine(pack, 0, read_bytes_s, runs_experts=False))
    route = (Leg(range(pack.layer_count), HERE),)
    newcomer = Viewpoint(route, Estimator(divider, experts="auto", spans="never"))
    return Snapshot(table, pack, remote.manifest, newcomer).view()
