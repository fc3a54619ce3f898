"""Real chatters on a packed model: the same reply, wherever its bytes come from."""

import sys

import pytest

from lumabri.limits import MIB
from tests.support.files import disk_usage, flip_bit
from tests.support.swarm import Swarm

SENT = "lumabri_maintainer_sent_bytes_total"
MEASURED = (
    sys.executable,
    "-c",
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)",
)


@pytest.fixture(
    scope="module", params=["pack_dir", pytest.param("granite_pack", marks=pytest.mark.granite)]
)
def model(request, tmp_path_factory):
    """A pack, and the hash of a local run's logits."""
    pack = request.getfixturevalue(request.param)
    return pack, Swarm(tmp_path_factory.mktemp("local")).chat("--local", pack)["logits_sha256"]


def chatting(swarm, tracker, expected):
    def chat(**options):
        reply = swarm.chat("--tracker", tracker.address, "--experts", "local", **options)
        assert reply["logits_sha256"] == expected
        return reply

    return chat


def test_cold_warm_damaged_and_with_every_server_dead(swarm, model, tmp_path):
    origin, home = swarm.serve("--model", model[0], "--no-exec", "--metrics", 0), swarm.new_home()
    chat = chatting(swarm, origin, model[1])

    cold = chat(home=home)
    sent = origin.metric(SENT)
    assert 0 < cold["expert_bytes_fetched"] < sent
    assert "on first use" in cold["stderr"]
    assert disk_usage(home) <= max(1.05 * sent, sent + MIB / 4)  # a tiny model is mostly folders
    chat(home=home)
    assert origin.metric(SENT) == sent

    dense = next(home.glob("cache/v1/*/files/dense-001.safetensors"))
    flip_bit(dense, 1000)
    found = swarm.run("cache", "verify", home=home)
    assert found.returncode == 1
    assert "1 MiB damaged in dense-001.safetensors, at MiB 0" in found.stdout
    chat(home=home)
    assert origin.metric(SENT) - sent == min(MIB, dense.stat().st_size)

    for name in ("ends.safetensors", "tokenizer.json", "pack.json"):
        flip_bit(dense.with_name(name), 40)
    assert chat(home=home)["stderr"].count("was damaged on this disk") == 3
    assert swarm.run("cache", "verify", home=home).returncode == 0

    origin.kill()
    chat(home=home, env={"LUMABRI_RAM_GB": 0})
    chat(home=home, env={"LUMABRI_CACHE": tmp_path / "another"})
    for copy in (dense, *tmp_path.glob("another/v1/*/files/dense-001.safetensors")):
        flip_bit(copy, 1000)
    flags = ("--tracker", origin.address, "--experts", "local", "--prompt", "Hello")
    offline = swarm.run("chat", *flags, home=home)
    assert (offline.returncode, offline.stdout) == (1, "")
    assert "MiB 0 of dense-001.safetensors was damaged on this disk" in offline.stderr


def test_a_new_chatter_needs_only_donors(swarm, pack_dir):
    expected = swarm.chat("--local", pack_dir)["logits_sha256"]
    tracker = swarm.serve("--tracker-only")
    origin = swarm.serve(
        "--join", tracker.address, "--model", pack_dir, "--no-exec", "--metrics", 0
    )
    for donor in [swarm.start("--join", tracker.address, "--donate", 1) for _ in range(3)]:
        donor.wait_until_ready()
    size = sum(path.stat().st_size for path in pack_dir.glob("[!.]*"))
    assert size <= origin.metric(SENT) <= 1.2 * size
    origin.stop()
    chatting(swarm, tracker, expected)()


@pytest.mark.granite
def test_local_experts_keep_to_their_ram_budget(swarm, granite_pack):
    origin, home = swarm.serve("--model", granite_pack, "--no-exec"), swarm.new_home()
    flags = ("--tracker", origin.address, "--experts", "local")
    expected = swarm.chat(*flags, home=home)["logits_sha256"]

    def peak_gb(ram_gb):
        reply = swarm.chat(*flags, home=home, env={"LUMABRI_RAM_GB": ram_gb}, prefix=MEASURED)
        assert reply["logits_sha256"] == expected
        return int(reply["stderr"].split()[-1]) * 1024 / 1e9

    base_gb = peak_gb(0)
    assert peak_gb(100) - base_gb > 1
    assert peak_gb(0.2) - base_gb < 0.22
