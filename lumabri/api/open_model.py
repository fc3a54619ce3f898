"""A model that the API has open."""

from lumabri import kernels
from lumabri.engine.footprint import Footprint
from lumabri.engine.model import Model


class OpenModel:
    def __init__(self, model: Model, weight_bytes: int) -> None:
        self.model, self.weight_bytes = model, weight_bytes
        self.fingerprint = f"fp_{model.root[:32]}_n{kernels.NUMERICS_VERSION}"
        self.footprint = Footprint(model.state_size(), model.context, on_swarm=bool(model.swarm))
        self.users = 0  # It is not closed while it has any.
        self.is_closed = False
        self.follow_route()

    def follow_route(self) -> None:
        route = self.model.swarm.view().route if self.model.swarm else ()
        spans = (range(leg.first, leg.last + 1) for leg in route if leg.peer is not None)
        self.footprint.follow_spans(spans)

    def close(self) -> None:
        self.is_closed = True
        self.model.close()
