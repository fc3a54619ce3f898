"""What `status`, `/swarm` and the metrics say of real servers."""

import json
import urllib.request
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.speed import Speed
from tests.support.api import serve_api
from tests.support.chatter import Chatter
from tests.support.rogue import Rogue
from tests.support.swarm import wait_until


def test_status_tells_ram_from_disk_and_says_why_a_slow_replica_idles(swarm, pack_dir):
    token = {"LUMABRI_TOKEN": "secret"}
    origin = swarm.serve("--model", pack_dir, "--cache", 2, env=token)
    flags = ("--join", origin.invitation, "--layers", 0, "--hold", "auto")
    Rogue(swarm, *flags, fault="far", env={"LUMABRI_MACHINE_NAME": "attic"}).wait_until_ready()
    home = swarm.new_home()
    result = swarm.run("status", "--tracker", origin.invitation, "--json", home=home)
    [model] = json.loads(result.stdout)["models"]
    view, total = model["view"], model["experts"]["total"]
    first, slow = view["peers"]
    each_bytes, per_layer = view["fit"]["expert_bytes"] // total, view["layers"][0]["experts"]

    assert [peer["number"] for peer in model["peers"]] == [1, 2]
    assert (view["health"], view["trackers"]) == ("ok", [{"status": "up", "silent_s": None}])
    counts = [view["fit"][f"{where}_bytes"] / each_bytes for where in ("ram", "disk", "cache")]
    assert counts == [per_layer, total - per_layer, 2]
    assert [layer["in_ram"] for layer in view["layers"][:2]] == [per_layer, 0]
    assert (first["experts_in_ram"], slow["experts_in_ram"]) == (2, per_layer)
    assert first["disk_bytes"] == view["fit"]["expert_bytes"] + view["fit"]["dense_bytes"]
    assert per_layer * each_bytes <= slow["ram_bytes"] <= slow["disk_bytes"] < first["disk_bytes"]
    assert "more RAM" in view["problems"][0]
    assert (first["name"], slow["name"], first["idle"]) == (None, "attic", None)
    assert slow["call_ms"] >= 50
    assert not (home / "accepted_versions").exists()
    assert not (home / "cache").exists()

    text = swarm.run("status", "--tracker", origin.invitation).stdout
    assert "is read from disk" in text
    assert "peer 2, attic" in text


def test_compute_time_is_part_of_a_call_and_a_reason_to_idle(swarm, pack_dir, monkeypatch):
    origin = swarm.serve("--model", pack_dir)
    donor = swarm.serve("--join", origin.address, "--hold", "auto")
    with closing(Chatter(origin, swarm.new_home(), [origin, donor])) as chatter:
        monkeypatch.setattr(Speed, "record_call", lambda *_, **__: None)  # Probes change no figure.
        for server, compute_s in ((origin, 0.001), (donor, 0.049)):
            speed = chatter.contact(server).speed = Speed()
            speed.latency.add(0.001)
            speed.experts.read.add(compute_s / chatter.layout.top_k / chatter.layout.mean_bytes)
        quick, slow = chatter.swarm.view().peers
        assert (slow.status, slow.latency_ms, round(slow.call_ms)) == ("ready", 1, 50)
        assert quick.idle is None
        assert slow.idle == (
            "it would slow a reply down: it is 1.0 ms away, and takes 50.0 ms for a layer's "
            "experts; peer 1 takes 2.0 ms"
        )

        for server in (origin, donor):
            chatter.contact(server).experts_backoff.fail(Fault.STALLED, "it sat on a call")
        assert chatter.swarm.view().summary.startswith("No peer answers")


def _gauges(api):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{api.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name.removeprefix("lumabri_swarm_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_dead_swarm_is_down_in_the_json_and_the_metrics(swarm, pack_dir):
    origin = swarm.serve("--model", pack_dir, "--model-name", "tiny")
    with serve_api(swarm.new_home(), "--tracker", origin.address) as api:
        view = wait_until(lambda: (v := api.state()["swarm"])["peers"][0]["call_ms"] and v)
        gauges = _gauges(api)
        assert (view["health"], view["problems"]) == ("ok", [])
        assert gauges["health", "tiny", "ok"] == gauges["tracker_up", "tiny", "1"] == 1
        assert gauges["expert_bytes", "tiny", "ram"] == view["fit"]["expert_bytes"]
        assert gauges["peer_ram_bytes", "tiny", "1"] == view["peers"][0]["ram_bytes"]
        origin.kill()
        wait_until(lambda: api.state()["swarm"]["summary"].startswith("No peer answers"))
        wait_until(lambda: not _gauges(api)["tracker_up", "tiny", "1"])
        view, gauges = api.state()["swarm"], _gauges(api)
        assert (view["health"], view["peers"][0]["status"]) == ("down", "down")
        assert [layer["covered"] for layer in view["layers"]] == [0] * len(view["layers"])
        assert (gauges["health", "tiny", "ok"], gauges["health", "tiny", "down"]) == (0, 1)


@pytest.mark.parametrize("fate", ["kill", pytest.param("freeze", marks=pytest.mark.system)])
def test_a_chatter_that_has_long_been_idle_notices_too(swarm, pack_dir, monkeypatch, fate):
    monkeypatch.setattr("lumabri.swarm.peers.prober._QUIET_S", 0)
    origin = swarm.serve("--model", pack_dir)
    with closing(Chatter(origin, swarm.new_home(), [origin])) as chatter:
        assert chatter.swarm.view().health == "ok"
        getattr(origin, fate)()
        wait_until(lambda: chatter.swarm.view().health == "down")
