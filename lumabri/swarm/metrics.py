"""Views of swarms, as Prometheus gauges."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from lumabri.swarm.view import HEALTHS, SwarmView

_Sample = tuple[str, dict[str, str], float]

_MEANINGS = {
    "health": "1 for the swarm's present state, and 0 for the others",
    "tracker_up": "Whether each tracker answers",
    "expert_bytes": "The model's experts, by where peers run them from",
    "peer_info": "Each peer's name, status and standing",
    "peer_ram_bytes": "The weights that a peer keeps in RAM",
    "peer_disk_bytes": "The weights that a peer has on disk",
    "peer_call_seconds": "A peer's whole time for a one-row call",
    "peer_idle": "Whether a reply would give an executor no work",
}


class ViewMetrics(Collector):
    """It is made for one scrape, so a peer that has gone leaves no series behind."""

    def __init__(self, views: Sequence[SwarmView]) -> None:
        self._views = views

    def collect(self) -> Iterable[GaugeMetricFamily]:
        gauges: dict[str, GaugeMetricFamily] = {}
        for view in self._views:
            for name, labels, value in _samples(view):
                if name not in gauges:
                    gauges[name] = GaugeMetricFamily(
                        f"lumabri_swarm_{name}", _MEANINGS[name], labels=["model", *labels]
                    )
                gauges[name].add_metric([view.model, *labels.values()], value)
        return gauges.values()


def _samples(view: SwarmView) -> Iterator[_Sample]:
    for health in HEALTHS:
        yield "health", {"state": health}, view.health == health
    for number, tracker in enumerate(view.trackers, start=1):
        yield "tracker_up", {"tracker": str(number)}, tracker.status == "up"
    yield "expert_bytes", {"place": "ram"}, view.fit.ram_bytes
    yield "expert_bytes", {"place": "disk"}, view.fit.disk_bytes
    yield "expert_bytes", {"place": "missing"}, view.fit.missing_bytes
    for peer in view.peers:
        which = {"peer": str(peer.number)}
        facts = {"name": peer.name or "", "status": peer.status, "standing": peer.standing}
        yield "peer_info", which | facts, 1
        yield "peer_ram_bytes", which, peer.ram_bytes
        yield "peer_disk_bytes", which, peer.disk_bytes
        if peer.call_ms is not None:
            yield "peer_call_seconds", which, peer.call_ms / 1000
        if "compute" in peer.roles:
            yield "peer_idle", which, peer.idle is not None
