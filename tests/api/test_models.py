"""Several models behind one API."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

import lumabri
from lumabri.api.models import Models
from lumabri.api.sources import LocalSource, SwarmSource
from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack
from lumabri.errors import BadInput
from lumabri.telemetry import no_progress
from lumabri.tracker.holdings import Service
from tests.support.api import serve_api
from tests.support.swarm import Swarm, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of OpenAI's completions


@pytest.fixture(scope="module")
def packs(pack_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    other = ensure_pack(str(write_fixture(folder / "checkpoint", "olmoe")), "q8", folder)
    return {"tiny": pack_dir, "other": shutil.copytree(other, folder / "other")}


@pytest.fixture(scope="module")
def digests(packs, tmp_path_factory):
    settings, found = lumabri.Settings(tmp_path_factory.mktemp("home"), threads=1), {}
    for name, folder in packs.items():
        with lumabri.load(folder, settings=settings) as model:
            reply = model.complete([65, 66], temperature=0, max_new=8)
            reply.read()
            found[name] = reply.summary().logits_sha256
    return found


@pytest.fixture(scope="module")
def origin(packs, tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        tracker = swarm.serve("--tracker-only")
        for server in [
            swarm.start("--join", tracker.address, "--model", p) for p in packs.values()
        ]:
            server.wait_until_ready()
        yield tracker


def ask(api, name):
    reply = api.client.completions.create(model=name, prompt=[65, 66], temperature=0, max_tokens=8)
    return reply.model, reply.lumabri["logits_sha256"]


def test_local_models_have_names_and_take_turns_in_memory_that_holds_one(packs, digests, tmp_path):
    flags = "--local", packs["tiny"], "--local", f"gpt-4.1={packs['other']}"
    expected = {"tiny": digests["tiny"], "gpt-4.1": digests["other"]}
    with serve_api(tmp_path, *flags, env={"LUMABRI_RAM_GB": "0.0001"}) as api:
        cards = [(card.id, card.family) for card in api.client.models.list()]
        assert cards == [("tiny", "granitemoe"), ("gpt-4.1", "olmoe")]
        assert api.state()["open"] == ["tiny"]
        names = ["gpt-4.1", "tiny"] * 3
        with ThreadPoolExecutor(len(names)) as pool:
            replies = list(pool.map(lambda name: ask(api, name), names))
        assert replies == [(name, expected[name]) for name in names]
        assert (ask(api, "")[0], api.state()["open"]) == ("tiny", ["tiny"])
        with pytest.raises(openai.NotFoundError, match=r"ask for tiny, gpt-4\.1"):
            ask(api, "other")


def test_two_models_cannot_have_one_name(tmp_path):
    with pytest.raises(BadInput, match="two models are called m; name one with --local NAME=b/m"):
        LocalSource(["a/m", "b/m"], None, lumabri.Settings(tmp_path), no_progress)


def test_a_busy_model_is_closed_only_when_its_requests_have_ended(packs, tmp_path):
    settings = lumabri.Settings(tmp_path, threads=1, ram_gb=0.0001)
    source = LocalSource(list(map(str, packs.values())), None, settings, no_progress)

    def use_other():
        with models.use("other"):
            pass

    with closing(Models(source, settings, None)) as models:
        models.start()
        with models.use("tiny") as busy:
            rival = threading.Thread(target=use_other)
            rival.start()
            wait_until(lambda: not models.open_names)
            assert busy.model.logits([65]).any()
        rival.join()
        assert (busy.is_closed, models.open_names) == (True, ["other"])


def test_all_that_a_swarm_offers_is_listed_and_opens_on_demand(origin, digests, tmp_path):
    with serve_api(tmp_path, "--tracker", origin.address, "--experts", "remote") as api:
        assert [card.id for card in api.client.models.list()] == ["other", "tiny"]
        assert api.state()["open"] == []
        with pytest.raises(openai.NotFoundError, match="no model is named; ask for other, tiny"):
            ask(api, "")
        assert ask(api, "tiny") == ("tiny", digests["tiny"])
        assert api.state()["open"] == ["tiny"]
        assert api.client.models.retrieve("other").family == "olmoe"
        assert ask(api, "other") == ("other", digests["other"])
        assert api.request("/swarm?model=tiny")[1]["counts"]["round_trips"] > 0


def test_a_peer_that_one_model_bans_is_banned_for_the_others(origin, tmp_path):
    settings = lumabri.Settings(tmp_path, tracker=origin.address, threads=1)
    source = SwarmSource(settings, "remote", None, no_progress)
    with closing(Models(source, settings, None)) as models:
        models.start()
        with models.use("tiny") as one, models.use("other") as other:
            [peer] = other.model.swarm.table.contacts.values()
            assert not peer.is_banned(Service.EXECUTOR)
            one.model.swarm.table.bans.add(peer.key, Service.EXECUTOR)
            assert peer.is_banned(Service.EXECUTOR)
