"""The simulation against real swarms and against arithmetic, and its page against it."""

import json
from dataclasses import replace

import pytest

from lumabri.peer.compute.budget import HoldOptions
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import CallCost, Kernel, Link, Machine
from lumabri.sizing.local_layers import Share, call_s
from lumabri.sizing.simulation import Simulation, alone, token_bytes
from lumabri.sizing.view import Chatter
from tests.support.distant_swarm import DistantSwarm, decode, simulated
from tests.support.manual import REPOSITORY, run_commands, run_page
from tests.support.models import open_pack
from tests.support.swarm import Swarm, wait_until

INSTANT = Machine.reading(1e9, float("inf"))
NO_COST = CallCost(0, 0, 0, 0)
FREE = Link(0, call=NO_COST)


@pytest.fixture(scope="module")
def pack(pack_dir):
    return open_pack(pack_dir)


def test_it_places_and_routes_as_a_real_swarm_does(pack_dir, pack):
    count = pack.experts.count
    holds = [count + 3, 3 * count - 3]  # they split the last layer
    donors = simulated(pack, INSTANT, holds)
    predicted = Simulation(donors, Chatter(INSTANT, spans="always", split="never"), Link(0))
    with DistantSwarm(pack_dir, holds, threads=1) as swarm, swarm.connect(0, "always") as model:
        contacts = model.swarm.table.contacts
        shares = [contacts[donor.key.hex()].held for donor in swarm.donors]
        assert shares == [donor.offer.held for donor in donors.by_key.values()]

        def legs(route):
            return [(leg.layers, leg.remote) for leg in route]

        assert [leg.remote for leg in predicted.route] == [True, True, False]
        wait_until(
            lambda: decode(model, 1) and legs(model.swarm.layers.route) == legs(predicted.route)
        )
        assert predicted.round_trips == 2  # The first holder forwards to the second.
        wait_until(lambda: decode(model, 4)[1] == 2, "the holders to meet")


@pytest.mark.system
def test_it_stripes_as_a_real_swarm_does(pack_dir, pack):
    holds = [pack.experts.count + 3, 3 * pack.experts.count - 3]
    donors = simulated(pack, INSTANT, holds, stripes=True).by_key.values()
    with (
        DistantSwarm(pack_dir, holds, 1, stripes=True) as swarm,
        swarm.connect(0, "never") as model,
    ):
        shares = [model.swarm.table.contacts[donor.key.hex()].held for donor in swarm.donors]
    assert shares == [donor.offer.held for donor in donors]
    assert all(len(donor.offer.by_layer(pack.experts.layers)) == 4 for donor in donors)


def test_the_clock_adds_up_trips_links_and_reads(pack):
    layers, shape = pack.layer_count, pack.experts.shape
    swarm = simulated(pack, INSTANT, [layers * pack.experts.count])

    def token_s(link, spans):
        return pytest.approx(
            1 / Simulation(swarm, Chatter(INSTANT, spans=spans, split="never"), link).decode_tok_s()
        )

    assert token_s(Link(0.03, call=CallCost(0.0004, 0.0005, 0.0001, 0)), "never") == layers * 0.031
    assert token_s(Link(0.03, call=CallCost(0.0004, 0.0005, 0.0001, 0)), "auto") == 0.031
    assert token_s(Link(0, up_bits_s=8, call=NO_COST), "never") == layers * shape.row_bytes
    assert token_s(Link(0, down_bits_s=8, call=NO_COST), "always") == 4 * shape.width

    machine = Machine.reading(1e9, 1e6)
    swarm = simulated(pack, machine, [layers * pack.experts.count])
    for spans in ("never", "always"):
        tok_s = Simulation(swarm, Chatter(machine, spans=spans, split="never"), FREE).decode_tok_s()
        assert tok_s == pytest.approx(1e6 / token_bytes(pack), rel=1e-3)


def test_peers_work_at_once_but_share_the_chatters_time_and_link():
    link, shares = Link(10, 8, 8, call=CallCost(1, 2, 3, 0)), [Share(100, 4, 20)] * 2
    # The first reply is ready at 1 + 4 + 10 + 2 + 100, and the second waits for it on the link.
    assert call_s(link, 0, shares) == 117 + 20 + 20 + 3
    assert call_s(link, 500, shares) == 2 * 1 + 500 + 2 * 3


@pytest.mark.parametrize(
    ("rtt_s", "crowding", "least", "most"), [(0, 1, 1.5, 2), (100, 1, 1, 1), (0, 3, 1, 1)]
)
def test_a_second_machine_is_used_only_where_it_helps(pack, rtt_s, crowding, least, most):
    machine = Machine(1e9, kernel := Kernel(1e5, crowding=crowding), kernel)
    swarm = simulated(pack, machine, [None], stripes=True)
    both = Simulation(swarm, Chatter(machine, has_model=True), Link(rtt_s, call=NO_COST))
    assert least <= round(both.decode_tok_s() / alone(pack, machine).decode_tok_s(), 6) <= most
    assert (both.round_trips > 0) == (least > 1)


@pytest.mark.parametrize(
    ("between_s", "token_s", "trips"), [(None, 0.075, 1), (0.002, 0.033, 1), (1, 0.12, 4)]
)
def test_four_holders_forward_where_that_is_quicker(pack, between_s, token_s, trips):
    link = Link(0.03, between_s=between_s, call=NO_COST)
    simulation = Simulation(
        simulated(pack, INSTANT, [pack.experts.count] * 4),
        Chatter(INSTANT, spans="always", split="never"),
        link,
    )
    assert (1 / simulation.decode_tok_s(), simulation.round_trips) == (
        pytest.approx(token_s),
        trips,
    )


def test_a_right_guess_costs_a_stage_and_a_wrong_one_the_whole_path(pack):
    holders = simulated(pack, Machine.reading(1e9, 1e6), [pack.experts.count] * 4)
    simulation = Simulation(holders, Chatter(INSTANT, spans="always", split="never"), FREE)
    plain = simulation.decode_tok_s()
    assert simulation.drafted_tok_s(0) == pytest.approx(plain)
    assert simulation.drafted_tok_s(0.8) == pytest.approx(plain / (0.2 + 0.8 / 4))


def test_holders_read_a_prompt_at_the_same_time(pack):
    machine, count = Machine.reading(1e9, 1e6, prompt_gain=2), pack.experts.count
    one, four = (
        Simulation(
            simulated(pack, machine, holds), Chatter(INSTANT, spans="always", split="never"), FREE
        )
        for holds in ([4 * count], [count] * 4)
    )
    assert one.prompt_tok_s(1024) == pytest.approx(2 * one.decode_tok_s())
    assert four.prompt_tok_s(640) == pytest.approx(2 * one.decode_tok_s() * 4 * 10 / 13)


def test_needs_predicts_when_asked_and_names_too_few_donors(tmp_path):
    with Swarm(tmp_path) as swarm:
        flags = "needs", "DeepSeek-V4-Flash", "--quant", "q4", "--json"
        plain, far, few = (swarm.run(*flags, *f) for f in ([], ["--rtt-ms", 30], ["--donors", 2]))
    assert "prediction" not in json.loads(plain.stdout)
    predicted = json.loads(far.stdout)["prediction"]
    assert predicted["decode_tok_s"] < predicted["drafted_tok_s"] < predicted["prompt_tok_s"]
    assert f"% of the experts; it takes {predicted['donors']}" in few.stderr


@pytest.mark.parametrize(
    ("ram_gb", "why"), [("nan", "nan is not a number"), ("0.001", "give each more RAM")]
)
def test_needs_refuses_a_donor_that_cannot_be(tmp_path, pack_dir, ram_gb, why):
    with Swarm(tmp_path) as swarm:
        assert why in swarm.run("needs", pack_dir, "--ram-gb", ram_gb).stderr


def test_experts_beyond_a_donors_ram_cost_the_disks_time(pack):
    layout, swarm = pack.experts, Donors(pack, are_near=True)
    total = len(layout.layers) * layout.count
    swarm.join(replace(INSTANT, disk_bytes_s=1e6), HoldOptions(total, cache=total // 4))
    missed_bytes = 0.75 * len(layout.layers) * layout.top_k * layout.shape.size_bytes
    tok_s = Simulation(swarm, Chatter(INSTANT, spans="never", split="never"), FREE).decode_tok_s()
    assert tok_s == pytest.approx(1e6 / missed_bytes)


def test_a_loss_is_repaired_only_from_spare_room(pack):
    swarm = simulated(pack, INSTANT, [pack.experts.count] * 5)
    first, second, *_ = swarm.by_key
    for gone, before, after in (([second], 3 / 4, 1), ([first, second], 3 / 4, 3 / 4)):
        rest = swarm.without(gone)
        assert rest.coverage == before
        rest.repair()
        assert rest.coverage == after


@pytest.mark.system
def test_the_page_has_todays_predictions(tmp_path):
    page = (REPOSITORY / "docs/sizing.md").read_text()
    printed = run_commands("python -m benchmarks.sizing", tmp_path, {"PYTHONPATH": REPOSITORY})
    _, *tables = printed.split("\n\n")
    assert len(tables) == 5
    for table in tables:
        assert table in page, f"paste this from `python -m benchmarks.sizing`:\n{table}"


@pytest.mark.system
def test_the_pages_command_runs(tmp_path):
    printed = run_page("docs/sizing.md", tmp_path, {"PYTHONPATH": REPOSITORY})
    assert "Predicted, not measured, with 6 donors" in printed
