"""Plain files between real processes: crashes, full disks, sharing, and donors."""

import json
import random
import shutil
import signal
import subprocess
import time
from hashlib import sha256
from pathlib import Path

import ml_dtypes  # noqa: F401, which teaches numpy bfloat16
import pytest
from safetensors.numpy import load_file, save_file

from lumabri.engine.fixture import write_fixture
from lumabri.limits import MIB
from tests.support import reader
from tests.support.files import disk_usage, flip_bit, write_files
from tests.support.swarm import TIMEOUT_S, Swarm, environment, wait_until

SIZE = 96 * MIB
SENT = "lumabri_maintainer_sent_bytes_total"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("downloads") / "model"
    return path, write_files(path, {"weights": SIZE})["weights"]


@pytest.fixture(scope="module")
def origin(tmp_path_factory, model):
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        yield swarm.serve("--model", model[0])


def start(tracker, home, prefix=()):
    env = environment(home, {"LUMABRI_TRACKER": tracker.address})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*prefix, *reader.COMMAND], env=env, text=True, **pipes)


def outcome(process):
    output, errors = process.communicate(timeout=TIMEOUT_S)
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def finish(process, model):
    """Returns the bytes that it fetched."""
    result = outcome(process)
    assert result["digests"] == {"weights": sha256(model[1]).hexdigest()}
    return result["bytes_fetched"]


def in_mount_namespace(script):
    return ("unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh")


@pytest.mark.system
def test_kill_9_never_leaves_a_wrong_byte_marked_present(origin, model, tmp_path):
    chance, homes, cut_short, marked = random.Random(3), 0, 0, 0
    for _ in range(40):
        with start(origin, tmp_path / str(homes)) as process:
            folder = Path(process.stdout.readline().strip())
            target = marked + chance.randint(1, 24)
            while (
                process.poll() is None
                and sum(map(bool, (folder / "present").read_bytes())) < target
            ):
                time.sleep(0.001)
            time.sleep(chance.random() / 200)
            process.kill()
        marks, data = (folder / "present").read_bytes(), (folder / "files/weights").read_bytes()
        for at in (number * MIB for number, mark in enumerate(marks) if mark):
            assert data[at : at + MIB] == model[1][at : at + MIB]
        marked = sum(map(bool, marks))
        if marked == SIZE // MIB:
            homes, marked = homes + 1, 0
        elif (cut_short := cut_short + 1) >= 8 and marked > 40:
            break
    assert cut_short >= 8
    assert finish(start(origin, tmp_path / str(homes)), model) < SIZE


def test_processes_share_one_mirror_and_one_download(origin, model, tmp_path):
    processes = [start(origin, tmp_path) for _ in range(3)]
    assert sum(finish(process, model) for process in processes) == SIZE
    assert SIZE < disk_usage(tmp_path) <= 1.05 * SIZE


@pytest.mark.system
@pytest.mark.parametrize("form", [(), ("--as-files",)], ids=["packed", "plain"])
def test_a_second_checkpoint_downloads_only_the_tensor_that_differs(tmp_path, form):
    base = write_fixture(tmp_path / "base", hidden_size=512, intermediate_size=512)
    tuned = shutil.copytree(base, tmp_path / "tuned")
    tensors = load_file(shard := tuned / "model-00002-of-00002.safetensors")
    tensors["model.layers.2.self_attn.q_proj.weight"] *= -1
    save_file(tensors, shard, {"format": "pt"})
    fetched = []
    for path in (base, tuned):
        with Swarm(path.with_suffix(".swarm")) as swarm:
            origin = swarm.serve("--model", path, "--no-exec", *form)
            fetched.append(outcome(start(origin, tmp_path / "chatter"))["bytes_fetched"])
    print(f"the second took {fetched[1]} bytes, and the first {fetched[0]}")
    assert 0 < fetched[1] < 0.05 * fetched[0]


@pytest.mark.system
def test_three_cold_donors_spare_the_origin_and_outlive_it(model, tmp_path):
    with Swarm(tmp_path) as swarm:
        tracker = swarm.serve("--tracker-only")
        origin = swarm.serve("--join", tracker.address, "--model", model[0], "--metrics", 0)
        flags = ("--join", tracker.address, "--model-name", "model", "--donate", 1)
        for donor in [swarm.start(*flags) for _ in range(3)]:
            assert disk_usage(donor.wait_until_ready().home / "donated") > SIZE
        assert SIZE <= origin.metric(SENT) <= 1.2 * SIZE
        origin.kill()
        assert finish(start(tracker, tmp_path / "chatter"), model) == SIZE


@pytest.mark.system
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_download_outlives_a_maintainer(model, tmp_path, fault):
    with Swarm(tmp_path) as swarm:
        tracker = swarm.serve("--tracker-only")
        origin = swarm.serve("--join", tracker.address, "--model", model[0])
        process = start(tracker, tmp_path / "chatter")
        table = Path(process.stdout.readline().strip(), "present")
        while not any(table.read_bytes()):
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        try:
            assert not all(table.read_bytes()[: SIZE // MIB])
            key = origin.home / "operator.key"
            swarm.serve("--join", tracker.address, "--model", model[0], "--key", key)
            getattr(origin, fault)()
        finally:
            process.send_signal(signal.SIGCONT)
        assert finish(process, model) == SIZE


@pytest.mark.system
def test_a_running_donor_mends_what_verify_finds(model, tmp_path):
    with Swarm(tmp_path) as swarm:
        origin = swarm.serve("--model", model[0], "--metrics", 0)
        swarm.serve("--join", origin.address, "--donate", 0.02, "--model", tmp_path / "spare")
        sent = origin.metric(SENT)
        assert 18e6 < disk_usage(tmp_path / "spare") <= 20e6
        flip_bit(next(tmp_path.glob("spare/v1/*/files/weights")), 5 * MIB)
        env = {"LUMABRI_CACHE": tmp_path / "spare"}
        assert "at MiB 5" in swarm.run("cache", "verify", env=env).stdout
        wait_until(lambda: origin.metric(SENT) > sent)
        assert origin.metric(SENT) == sent + MIB
        assert swarm.run("cache", "verify", env=env).returncode == 0


@pytest.mark.system
def test_a_full_disk_is_a_loud_error_and_loses_nothing(origin, model, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    script = (
        f"mount -t tmpfs -o size=20m none {home}; "
        f'if "$@" >/dev/null 2>{tmp_path}/errors; then exit 9; fi; '
        f"mount -o remount,size=200m {home}"
    )
    assert finish(start(origin, home, in_mount_namespace(script)), model) <= SIZE
    errors = (tmp_path / "errors").read_text()
    assert "is full; free some space" in errors
    assert "Traceback" not in errors


@pytest.mark.system
def test_a_read_only_folder_is_served(model, tmp_path):
    prefix = in_mount_namespace(f"mount --bind -o ro {model[0]} {model[0]}")
    with Swarm(tmp_path) as swarm:
        origin = swarm.serve(
            "--model", model[0], "--listen", "127.0.0.1", "--port", 0, prefix=prefix
        )
        assert finish(start(origin, tmp_path / "chatter"), model) == SIZE
