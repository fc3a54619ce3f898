"""Joins a swarm as a chatter: experts stay on peers, and whole layers too where that wins."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from lumabri.engine.fingerprint import fingerprint_of
from lumabri.engine.pack import Pack
from lumabri.engine.run.device import check_device, open_workers
from lumabri.engine.run.expert_ram import divide_ram
from lumabri.engine.run.read_speed import read_speed_bytes_s
from lumabri.engine.seams import Experts
from lumabri.errors import BadInput
from lumabri.kernels.awake import AWAKE
from lumabri.machine import spare_ram_bytes
from lumabri.settings import Settings
from lumabri.swarm.crew import Crew
from lumabri.swarm.layers import SwarmLayers
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.executors import Executors
from lumabri.swarm.peers.own_machine import OwnMachine
from lumabri.swarm.peers.prober import Prober
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.waiting import REPAIR_S
from lumabri.swarm.snapshot import Snapshot, Viewpoint
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.local_stage import LocalStage
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.swarm.view import SwarmView
from lumabri.swarm.weights.files import SwarmMirror, open_model
from lumabri.swarm.weights.versions import Trust
from lumabri.telemetry import Progress, Tally, no_progress

MODES = ("auto", "remote", "local")
SPAN_MODES = ("auto", "never", "always")

_FIRST_PROBES_S = 2.0  # A slower peer joins in when it has answered.


@dataclass(frozen=True)
class Swarm:
    name: str
    pack: Pack
    crew: Crew
    layers: SwarmLayers
    tally: Tally
    directory: Directory
    table: PeerTable
    uses_spans: bool
    _estimator: Estimator
    _mirror: SwarmMirror
    _trust: Trust
    _opened: ExitStack
    pass_rows: int  # as `Model` takes it

    @property
    def experts(self) -> Experts:
        return self.crew.experts

    def view(self) -> SwarmView:
        chatter = Viewpoint(self.layers.route, self._estimator, self.crew.undivided)
        view = Snapshot(self.table, self.pack, self._mirror.manifest, chatter).view()
        return view if self.uses_spans else replace(view, route=())

    def is_outdated(self) -> bool:
        """Whether the swarm offers a newer trusted version, which opening it again would take."""
        return self._trust.follow(self.table.version).root != self.table.version.root

    def close(self) -> None:
        self._opened.close()


def open_swarm(
    settings: Settings,
    *,
    experts: str = "auto",
    spans: str | None = None,
    progress: Progress = no_progress,
    directory: Directory | None = None,
    make_room: Callable[[Pack], object] = lambda _: None,
) -> Swarm:
    """Open `settings.model` at `settings.tracker`. The kernels must have been configured.

    Models may share a `directory`, which stays its owner's to close. `make_room` is called before
    the RAM that is free is counted.
    """
    if experts not in MODES:
        raise BadInput(f"experts is {experts!r}; use one of {', '.join(MODES)}")
    spans = spans or ("auto" if experts == "auto" else "never")
    if spans not in SPAN_MODES:
        raise BadInput(f"spans is {spans!r}; use one of {', '.join(SPAN_MODES)}")
    check_device(settings, None)
    tally, uses_spans = Tally(), spans != "never"
    with ExitStack() as stack:
        directory = directory or stack.enter_context(Directory(settings))
        mirror = open_model(directory, settings.model, settings, tally, progress, discreet=True)
        pack, table = Pack(stack.enter_context(closing(mirror))), mirror.table
        make_room(pack)
        ram = divide_ram(pack, settings)
        workers = stack.enter_context(closing(open_workers(pack, settings, ram.budget)))
        ram_bytes = spare_ram_bytes(settings)
        read_bytes_s = read_speed_bytes_s(pack, ram_bytes)
        AWAKE.is_allowed = settings.stay_awake
        executors = Executors(table, pack, fingerprint_of(pack))
        prober = Prober(executors, spans=uses_spans, dialling=uses_spans or experts != "local")
        stack.callback(prober.close)
        divider = Divider(
            pack,
            table,
            OwnMachine(pack, ram_bytes, read_bytes_s, runs_experts=experts != "remote"),
            split="never" if experts == "local" else settings.split,
            spread=settings.spread,
            verify=settings.verify,
        )
        estimator = Estimator(divider, experts=experts, spans=spans)
        _await_probes(prober, table, estimator, pack)
        routing = RoutePlanner(executors, divider, estimator, workers)
        crew = Crew(workers, executors, divider, experts, settings, tally)
        layers = stack.enter_context(closing(SwarmLayers(routing, crew, settings.verify, tally)))
        stack.callback(table.close)  # This runs first, and ends the calls that the rest await.
        shown = mirror.version.name, pack, crew, layers, tally, directory, table, uses_spans
        rows = min(ram.pass_rows, LocalStage.max_rows) if experts == "local" else 0
        return Swarm(*shown, estimator, mirror, Trust(directory, settings), stack.pop_all(), rows)


def _await_probes(prober: Prober, table: PeerTable, estimator: Estimator, pack: Pack) -> None:
    """Planning before a distant peer has answered would fetch dense weights for nothing."""
    always = estimator.spans_mode == "always"
    is_all_here = len(estimator.layers_on_disk()) == pack.layer_count
    if is_all_here and estimator.experts_mode == "auto" and not always:
        return  # The model is all here, so the reply can start, and move if peers prove quicker.

    def has_peer() -> bool:
        return any(contact.is_ready for contact in table.contacts.values())

    table.wait(prober.is_done, lambda: _FIRST_PROBES_S)
    if estimator.spans_mode != "never":
        table.wait(lambda: prober.is_done() or (not always and has_peer()), lambda: REPAIR_S)
