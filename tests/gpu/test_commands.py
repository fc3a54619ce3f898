import re

import pytest
from click.testing import CliRunner

import lumabri
from lumabri.cli import expert_node, serve
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.kernels import Format
from tests.support.chatter import Chatter, reply_of
from tests.support.models import open_pack
from tests.support.swarm import Swarm


def test_a_local_chat_is_the_same_on_the_card(tmp_path, pack_dir, card_environment):
    swarm = Swarm(tmp_path)
    reply = swarm.chat("--local", pack_dir, "--device", "cuda", env=card_environment)
    assert reply["logits_sha256"] == swarm.chat("--local", pack_dir)["logits_sha256"]
    (line,) = reply["stderr"].splitlines()
    assert re.search("experimental.*passed the known-answer test", line)


def test_dense_weights_on_the_card_of_a_lone_machine_a_chatter_and_an_executor(
    tmp_path, card_environment
):
    """The projections of queries, keys and values are large enough to go to a card."""
    config = CONFIGS["mixtral"] | dict(hidden_size=512, num_attention_heads=32, head_dim=128)
    folder = write_random_pack(config | dict(num_hidden_layers=2), "q4s", tmp_path / "pack")
    log = tmp_path / "launches"
    on_card = card_environment | {"EMULATED_LAUNCHES": log}

    with Swarm(tmp_path) as swarm:
        right = swarm.chat("--local", folder, max_new=3)["logits_sha256"]
        exam_launches = len({Format.Q8, *open_pack(folder).kept_formats})

        def check(*arguments, **env):
            log.write_text("")
            reply = swarm.chat(*arguments, max_new=3, env=env)
            assert reply["logits_sha256"] == right
            assert "on the processor" not in reply["stderr"]
            if card_environment:  # Only the emulated card keeps a log.
                launches = log.read_text().count("multiply")
                assert launches > exam_launches * ("cuda" in arguments)

        check("--local", folder, "--device", "cuda", **on_card)
        origin = swarm.serve("--model", folder, "--device", "cuda", env=on_card)
        remote = "--tracker", origin.address, "--experts", "remote"
        check(*remote, "--spans", "always")
        check(*remote, LUMABRI_SPLIT="always")
        check(*remote, "--device", "cuda", LUMABRI_SPLIT="never", **on_card)
        assert "on the processor" not in origin.log()


def test_a_processor_audits_a_donor_on_the_card_and_takes_over_from_it(
    tmp_path, pack_dir, card_environment
):
    layout = open_pack(pack_dir).experts
    total = len(layout.layers) * layout.count
    with lumabri.load(pack_dir) as model:
        right = reply_of(model).logits_sha256
    with Swarm(tmp_path) as swarm:
        origin = swarm.serve("--model", pack_dir, "--no-exec")
        # With no RAM to spare, only VRAM can let `--hold auto` take anything.
        flags = "--join", origin.address, "--hold", "auto"
        gpu = swarm.serve(*flags, "--device", "cuda", env=card_environment | {"LUMABRI_RAM_GB": 0})
        assert f"running {total} of {total} experts" in gpu.log()
        cpu = swarm.serve(*flags)

        chatter = Chatter(origin, tmp_path / "chatter", verify=100)
        try:
            chatter.wait_for(gpu, cpu)
            audited = chatter.reply()
            assert audited.audits > 0
            assert chatter.calls(gpu) > 0
            assert audited.logits_sha256 == right
            assert "run on the processor" not in gpu.log()
            assert chatter.reply(before_call=5, do=gpu.kill).logits_sha256 == right
        finally:
            chatter.close()


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ("chat --local {pack} --device cuda", {}, "pip install 'lumabri[cuda]'"),
        ("serve --model {pack} --listen 127.0.0.1 --port 0 --device CUDA", {}, "lumabri[cuda]"),
        ("serve --join 127.0.0.1:1 --hold auto --device cuda", {}, "lumabri[cuda]"),
        ("chat --local {pack}", {"LUMABRI_DEVICE": "tpu"}, "use cpu or cuda"),
        ("chat --tracker 127.0.0.1:1 --device cuda", {}, "lumabri[cuda]"),
        ("serve --tracker-only --device cuda", {}, "runs no expert"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused(tmp_path, pack_dir, arguments, env, message):
    (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError(\"No module named 'cupy'\")")
    words = [word.format(pack=pack_dir) for word in arguments.split()]
    result = Swarm(tmp_path).run(*words, env={"PYTHONPATH": tmp_path, **env})
    assert result.returncode != 0
    assert message in result.stderr


def test_expert_node_passes_the_device_on(monkeypatch):
    given = {}
    monkeypatch.setattr(serve.command, "callback", given.update)
    CliRunner().invoke(expert_node.command, ["--tracker", "127.0.0.1:1", "--device", "cuda"])
    assert given["device"] == "cuda"
