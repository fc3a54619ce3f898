"""Donors as real processes, from joining to leaving."""

import itertools
import sys
from contextlib import closing
from pathlib import Path

import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.engine.pack import Pack
from lumabri.store.folder import Folder
from tests.support.chatter import Chatter
from tests.support.swarm import Server, free_port, wait_until

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def total(pack_dir, tmp_path_factory):
    with closing(Folder(pack_dir, tmp_path_factory.mktemp("home"))) as folder:
        layout = Pack(folder).experts
        return len(layout.layers) * layout.count


def donors_of(swarm, origin, sizes):
    """Started together. Every other one runs the scalar kernels."""
    started = [
        swarm.start("--join", origin.address, "--hold", size, env={"LUMABRI_ISA": isa})
        for size, isa in zip(sizes, itertools.cycle(["", "scalar"]))
    ]
    return [donor.wait_until_ready() for donor in started]


@pytest.mark.parametrize("count", [1, 3, 5, 7])
def test_unequal_donors_give_the_local_reply(swarm, pack_dir, total, local_reply, count):
    sizes = [1 + total * n // (count * (count + 1)) for n in range(1, count)]
    sizes.append(total - sum(sizes))
    origin = swarm.serve("--model", pack_dir, "--no-exec")
    donors = donors_of(swarm, origin, sizes)
    with closing(Chatter(origin, swarm.new_home(), donors)) as chatter:
        reply = chatter.reply()
        assert reply.logits_sha256 == local_reply.logits_sha256
        assert (reply.expert_bytes_fetched, reply.failovers) == (0, 0)
        assert [len(chatter.contact(donor).held) for donor in donors] == sizes
        assert all(chatter.calls(donor) for donor in donors)
        assert all(chatter.calls(donor) <= reply.round_trips for donor in donors)
        assert {layer.replicas for layer in chatter.swarm.view().layers} == {1}


def test_donors_that_join_mid_reply_take_over(swarm, pack_dir, total, local_reply):
    origin = swarm.serve("--model", pack_dir, "--no-exec")
    [first] = donors_of(swarm, origin, [total])
    newcomers = []
    with closing(Chatter(origin, swarm.new_home())) as chatter:

        def hand_over():
            newcomers.extend(donors_of(swarm, origin, [total // 3, total - total // 3]))
            chatter.wait_for(*newcomers)
            assert first.stop() == 0

        assert chatter.reply(5, hand_over).logits_sha256 == local_reply.logits_sha256
        assert chatter.calls(first) == 5
        assert all(chatter.calls(donor) for donor in newcomers)


@pytest.mark.system
def test_coverage_is_repaired_and_a_restarted_tracker_moves_nobody(
    swarm, pack_dir, total, local_reply
):
    flags = ("--model", pack_dir, "--no-exec", "--port", free_port())
    origin = swarm.serve(*flags)
    low, high, spare = (donors_of(swarm, origin, [total // 2])[0] for _ in range(3))
    with closing(Chatter(origin, swarm.new_home(), [low, high, spare])) as chatter:

        def shares():
            return [chatter.contact(donor).held for donor in (low, high, spare)]

        before = shares()
        assert len(before[0] | before[1]) == total
        assert all(share & before[2] for share in before[:2])  # The spare relieves both.

        def restart_tracker():
            origin.kill()
            swarm.serve(*flags, home=origin.home)

        reply = chatter.reply(5, restart_tracker)
        assert (reply.logits_sha256, reply.failovers) == (local_reply.logits_sha256, 0)

        high.kill()
        wait_until(lambda: len(shares()[0] | shares()[2]) == total, "the repair")
        assert chatter.reply().logits_sha256 == local_reply.logits_sha256
    assert sum(donor.log().count("INFO running ") for donor in (low, spare)) == 3


def test_an_origin_and_an_expert_node_each_run_half(swarm, pack_dir, local_reply):
    origin = swarm.serve("--model", pack_dir, "--stride", "2:0", "--cache", 2)
    port, home = free_port(), swarm.new_home()
    launcher = Path(__file__).parents[2] / "cmd" / "expert_node"
    flags = ["--model", pack_dir, "--model-name", origin.facts["model"], "--stride", "2:1"]
    flags += ["--listen", "127.0.0.1", "--port", port, "--advertise", f"127.0.0.1:{port}"]
    command = [sys.executable, launcher, *map(str, flags)]
    node = Server(command, home, {"LUMABRI_TRACKER": origin.address}, swarm.folder / "node.log")
    swarm.servers.append(node)
    assert node.wait_until_ready().port("executor") == port
    with closing(Chatter(origin, swarm.new_home(), [origin, node])) as chatter:
        assert chatter.reply().logits_sha256 == local_reply.logits_sha256
        assert [(p.roles, p.path, p.calls > 0) for p in chatter.swarm.view().peers] in (
            (pair := [(("disk", "compute"), "direct", True), (("compute",), "direct", True)]),
            pair[::-1],
        )


def test_a_donor_follows_the_model_to_a_new_version(swarm, pack_dir, tmp_path):
    flags = ("--no-exec", "--port", free_port(), "--model-name", "tiny")
    origin = swarm.serve("--model", pack_dir, *flags)
    donor = swarm.serve("--join", origin.address, "--hold", "auto")
    origin.stop()
    write_fixture(tmp_path / "next", seed=1)
    origin = swarm.serve("--model", tmp_path / "next", *flags, home=origin.home)
    with closing(Chatter(origin, swarm.new_home(), [donor])) as chatter:
        assert chatter.reply().expert_bytes_fetched == 0
        assert chatter.calls(donor)
