"""Who may add a model to a swarm, and which model a newcomer gets."""

import json

import pytest

from lumabri.errors import Unavailable
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.versions import Trust
from lumabri.trust.keys import SecretKey
from tests.support.swarm import Swarm, free_port, wait_until


@pytest.fixture
def swarm(tmp_path):
    with Swarm(tmp_path / "swarm", defaults=True) as swarm:
        yield swarm


@pytest.fixture
def model(tmp_path):
    """The flags that publish a one-file model, with the key of `owner`."""

    def flags(owner, name):
        (folder := tmp_path / f"{owner}-{name}").mkdir(exist_ok=True)
        (folder / "weights").write_text(folder.name)
        SecretKey.load_or_create(key := tmp_path / f"{owner}.key")
        return "--model", folder, "--model-name", name, "--key", key

    flags.key = lambda owner: SecretKey.load_or_create(tmp_path / f"{owner}.key").public
    return flags


def refusal(swarm, tracker, flags):
    server = swarm.start("--join", tracker, *flags)
    wait_until(lambda: server.process.poll() is not None or "\nready " in server.log())
    assert server.process.poll() == 1, server.log()
    return server.log()


def newcomers_model(swarm, tracker):
    with Directory(Settings(swarm.new_home(), tracker=tracker)) as directory:
        version = Trust(directory, directory.settings).choose(None)
    return version.name, version.operator_key


def test_a_member_publishes_only_when_allowed_and_never_as_the_operator(swarm, model, tmp_path):
    (allowed := tmp_path / "publishers").write_text("# nobody yet\n")
    env = {"LUMABRI_PUBLISHERS": allowed}
    origin = swarm.serve(*model("operator", "main"), "--open", env=env)
    asked = f"add key {model.key('guest').hex()} to LUMABRI_PUBLISHERS"
    assert asked in refusal(swarm, origin.address, model("guest", "extra"))

    allowed.write_text(model.key("guest").hex())
    swarm.serve("--join", origin.address, *model("guest", "extra"))
    assert "belongs to this swarm's operator" in refusal(
        swarm, origin.address, model("guest", "main")
    )
    status = json.loads(swarm.run("status", "--json", home=origin.home).stdout)
    assert [each["name"] for each in status["models"]] == ["extra", "main"]
    for tracker in (origin.address, origin.invitation):
        assert newcomers_model(swarm, tracker) == ("main", model.key("operator"))


def test_a_tracker_alone_keeps_to_its_first_publisher_after_a_restart(swarm, model):
    flags = ("--tracker-only", "--open", "--port", free_port())
    tracker = swarm.serve(*flags)
    origin = swarm.serve("--join", tracker.address, *model("operator", "main"))
    origin.stop()
    tracker.stop()

    env = {"LUMABRI_PUBLISHERS": model.key("guest").hex()}
    tracker = swarm.serve(*flags, home=tracker.home, env=env)
    assert "LUMABRI_PUBLISHERS" in refusal(swarm, tracker.address, model("stranger", "other"))
    assert "belongs to" in refusal(swarm, tracker.address, model("guest", "main"))
    swarm.serve("--join", tracker.address, *model("guest", "extra"))
    with pytest.raises(Unavailable, match=r"own model is not on offer.*extra"):
        newcomers_model(swarm, tracker.address)

    swarm.serve("--join", tracker.address, *model("rotated", "main"), home=origin.home)
    assert newcomers_model(swarm, tracker.address) == ("main", model.key("rotated"))


def test_a_tracker_that_is_given_a_key_waits_for_it(swarm, model):
    tracker = swarm.serve("--tracker-only", "--pubkey", model.key("operator").hex())
    assert "LUMABRI_PUBLISHERS" in refusal(swarm, tracker.invitation, model("member", "main"))
    swarm.serve("--join", tracker.invitation, *model("operator", "main"))
    assert newcomers_model(swarm, tracker.invitation) == ("main", model.key("operator"))
