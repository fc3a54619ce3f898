"""Joins a swarm as a chatter: experts stay on peers, and whole layers too where that wins."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

from lumabri.engine.pack import Pack
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Experts, Layers
from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.swarm.experts.remote_experts import RemoteExperts
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.swarm.snapshot import snapshot
from lumabri.swarm.spans.routed_layers import RoutedLayers
from lumabri.swarm.view import SwarmView
from lumabri.swarm.weights.files import open_model
from lumabri.telemetry import Progress, Tally, no_progress

MODES = ("auto", "remote", "local")
SPAN_MODES = ("auto", "never", "always")

_FIRST_PROBES_S = 2.0  # a slower peer joins in when it has answered


@dataclass(frozen=True)
class Swarm:
    name: str
    pack: Pack
    experts: Experts
    layers: Layers
    tally: Tally
    directory: Directory
    table: ReplicaTable
    _opened: ExitStack

    def view(self) -> SwarmView:
        route = self.layers.route if isinstance(self.layers, RoutedLayers) else ()
        return snapshot(self.name, self.table, route)

    def close(self) -> None:
        self._opened.close()


def open_swarm(
    settings: Settings,
    *,
    experts: str = "auto",
    spans: str | None = None,
    progress: Progress = no_progress,
) -> Swarm:
    """Open `settings.model` at `settings.tracker`. The kernels must have been configured."""
    if experts not in MODES:
        raise BadInput(f"experts is {experts!r}; use one of {', '.join(MODES)}")
    spans = spans or ("auto" if experts == "auto" else "never")
    if spans not in SPAN_MODES:
        raise BadInput(f"spans is {spans!r}; use one of {', '.join(SPAN_MODES)}")
    uses_peers = experts != "local" or spans != "never"
    tally = Tally()
    with ExitStack() as stack:
        directory = stack.enter_context(Directory(settings))
        mirror = open_model(directory, settings.model, settings, tally, progress)
        name = stack.enter_context(closing(mirror)).version.name
        pack = Pack(mirror)
        local = stack.enter_context(closing(LocalExperts(pack, settings.ram_bytes)))
        runner: Experts = local
        table = ReplicaTable(directory, name, pack, settings)
        if experts != "local":
            runner = RemoteExperts(table, local, settings, tally, fall_back=experts == "auto")
            stack.callback(runner.close)
        stack.enter_context(closing(table)).start(probing=uses_peers, spans=spans != "never")
        if uses_peers:
            table.wait(table.is_measured, _FIRST_PROBES_S)
        layers: Layers = (
            LocalLayers(pack, runner)
            if spans == "never"
            else RoutedLayers(
                pack, table, runner, local, settings, tally, mode=experts, always=spans == "always"
            )
        )
        stack.callback(layers.close)
        stack.callback(table.close)  # first, which ends the calls that the rest would wait for
        return Swarm(name, pack, runner, layers, tally, directory, table, stack.pop_all())
