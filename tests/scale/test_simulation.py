"""The simulation against real swarms and against arithmetic, and its page against it."""

import pytest

from lumabri.peer.compute.budget import HoldOptions
from tests.support.distant_swarm import DistantSwarm, decode, simulated
from tests.support.manual import REPOSITORY, run_commands, run_page
from tests.support.models import open_pack
from tests.support.simulation import Link, Machine, Simulation
from tests.support.swarm import wait_until

INSTANT = Machine(1e9, float("inf"))


@pytest.fixture(scope="module")
def pack(pack_dir):
    return open_pack(pack_dir)


def test_it_places_and_routes_as_a_real_swarm_does(pack_dir, pack):
    count = pack.experts.count
    holds = [count + 3, 3 * count - 3]  # they split the second layer
    simulation = simulated(pack, INSTANT, holds)
    predicted = simulation.predict(INSTANT, Link(0), "always")
    with DistantSwarm(pack_dir, holds, threads=1) as swarm, swarm.connect(0, "always") as model:
        contacts = model.swarm.table.contacts
        shares = [contacts[donor.key.hex()].held for donor in swarm.donors]
        assert shares == [donor.offer.held for donor in simulation.donors.values()]

        def legs(route):
            return [(leg.layers, leg.remote) for leg in route]

        assert [leg.remote for leg in predicted.route] == [True, False, True]
        wait_until(
            lambda: decode(model, 1) and legs(model.swarm.layers.route) == legs(predicted.route)
        )
        assert decode(model, 4)[1] == predicted.round_trips == 3


def test_the_clock_adds_up_trips_links_and_reads(pack):
    layers, shape = pack.layer_count, pack.experts.shape
    swarm = simulated(pack, INSTANT, [layers * pack.experts.count])

    def token_s(link, spans):
        return pytest.approx(1 / swarm.predict(INSTANT, link, spans).tok_s)

    assert token_s(Link(0.03, call_s=0.0004, wake_s=0.0006), "never") == layers * 0.031
    assert token_s(Link(0.03, call_s=0.0004, wake_s=0.0006), "auto") == 0.031
    assert token_s(Link(0, up_bits_s=8, call_s=0, wake_s=0), "never") == layers * shape.row_bytes
    assert token_s(Link(0, down_bits_s=8, call_s=0, wake_s=0), "always") == 4 * shape.width

    machine = Machine(1e9, 1e6)
    swarm = simulated(pack, machine, [layers * pack.experts.count])
    for spans in ("never", "always"):
        tok_s = swarm.predict(machine, Link(0, call_s=0, wake_s=0), spans).tok_s
        assert tok_s == pytest.approx(1e6 / swarm.token_bytes)


def test_experts_beyond_a_donors_ram_cost_the_disks_time(pack):
    layout, swarm = pack.experts, Simulation(pack)
    total = len(layout.layers) * layout.count
    swarm.join(Machine(1e9, float("inf"), disk_bytes_s=1e6), HoldOptions(total, cache=total // 4))
    missed_bytes = 0.75 * len(layout.layers) * layout.top_k * layout.shape.size_bytes
    tok_s = swarm.predict(INSTANT, Link(0, call_s=0, wake_s=0), "never").tok_s
    assert tok_s == pytest.approx(1e6 / missed_bytes)


def test_a_loss_is_repaired_only_from_spare_room(pack):
    swarm = simulated(pack, INSTANT, [pack.experts.count] * 5)
    first, second, *_ = swarm.donors
    for gone, before, after in (([second], 3 / 4, 1), ([first, second], 3 / 4, 3 / 4)):
        rest = swarm.without(gone)
        assert rest.coverage == before
        assert rest.predict(INSTANT, Link(0)) is None
        rest.place()
        assert rest.coverage == after


@pytest.mark.system
def test_the_page_has_todays_predictions(tmp_path):
    page = (REPOSITORY / "docs/sizing.md").read_text()
    printed = run_commands("python -m benchmarks.sizing", tmp_path, {"PYTHONPATH": REPOSITORY})
    _, *tables = printed.split("\n\n")
    assert len(tables) == 3
    for table in tables:
        assert table in page, f"paste this from `python -m benchmarks.sizing`:\n{table}"


@pytest.mark.system
def test_the_pages_command_runs(tmp_path):
    printed = run_page("docs/sizing.md", tmp_path, {"PYTHONPATH": REPOSITORY})
    assert "Predicted: 6 donors hold 100% of the experts" in printed
