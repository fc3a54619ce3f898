"""`lumabri run` as a real process: what it fetches, and what happens when things die."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pexpect
import pytest

from tests.support.mount import MIB, WEIGHTS
from tests.support.swarm import LUMABRI, environment

pytestmark = pytest.mark.system

# For each line "WAY OFFSET", it prints ten bytes of the weights, or the name of the error.
PROBE = """
import ctypes, errno, mmap, os, sys
fd = os.open(os.environ["LUMABRI_VROOT"] + "/shards/weights.txt", os.O_RDONLY)
pipe, held, libc = os.pipe(), [], ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.mremap.restype = ctypes.c_long
def grow(at):
    if (address := libc.mremap(ctypes.c_long(held[0]), 4096, at + 10, 1)) == -1:
        raise OSError(ctypes.get_errno(), "mremap")
    return ctypes.string_at(address + at, 10)
ways = {
    "pread": lambda at: os.pread(fd, 10, at),
    "read": lambda at: (os.lseek(fd, at, 0), os.read(fd, 10))[1],
    "mmap": lambda at: mmap.mmap(fd, 10, prot=mmap.PROT_READ, offset=at)[:],
    "sendfile": lambda at: os.read(pipe[0], os.sendfile(pipe[1], fd, at, 10)),
    "hold": lambda at: held.append(libc.mmap(None, at, mmap.PROT_READ, 1, fd, 0)) or b"held",
    "mremap": grow,
    "tell": lambda at: b"%d" % os.lseek(fd, 0, os.SEEK_CUR),
}
for line in sys.stdin:
    way, at = line.split()
    try:
        print(ways[way](int(at)).decode(), flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
"""
WAYS = ("pread", "mmap", "sendfile", "read")


@contextmanager
def probing(address, home, *flags):
    """Yields the `lumabri run` process, and a function that asks the probe inside it."""
    command = [*LUMABRI, "run", "--tracker", address, *flags, "--", sys.executable, "-Sc", PROBE]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment(home), text=True, **pipes) as run:

        def ask(way, offset):
            print(way, offset, file=run.stdin, flush=True)
            return run.stdout.readline().strip()

        try:
            assert ask("pread", 0) == WEIGHTS[:10].decode()
            yield run, ask
        finally:
            run.send_signal(signal.SIGCONT)


def test_a_mib_from_the_middle_of_2_gb_fetches_little_else(swarm, tmp_path):
    (tmp_path / "model").mkdir()
    with (tmp_path / "model/big").open("wb") as file:
        for block in range(2048):  # no two alike, or the store would fetch one for them all
            os.pwrite(file.fileno(), b"%8d" % block, (block + 1) * MIB - 8)
    origin = swarm.serve("--model", tmp_path / "model")
    start = 1024 * MIB + 12345
    for step in (MIB, 4096):
        script = (
            f"dd if=$LUMABRI_VROOT/big bs={step} skip={start} count={MIB} status=none "
            "iflag=skip_bytes,count_bytes"
        )
        result = swarm.run("run", "--tracker", origin.address, "--stats", "--", "sh", "-c", script)
        is_right = result.stdout == "    1024".rjust(MIB - 12345, "\0").ljust(MIB, "\0")
        assert is_right
        fetched = re.search(rf"fetched (\d+) of {2048 * MIB} bytes", result.stderr)
        assert 2 * MIB <= int(fetched[1]) <= 16 * MIB


def test_a_block_that_nobody_serves_is_eio_and_the_cause_is_printed(swarm, plain_model, tmp_path):
    origin = swarm.serve("--model", plain_model)
    with probing(origin.address, tmp_path / "home") as (run, ask):
        origin.kill()
        assert ask("read", 2 * MIB) == "EIO"
        assert ask("tell", 0) == str(2 * MIB)
        assert ask("pread", 20) == WEIGHTS[20:30].decode()
        assert "cannot read shards/weights.txt" in run.communicate()[1]


def test_without_its_proxy_a_program_reads_what_is_here_and_gets_eio(origin, tmp_path):
    with probing(origin.address, tmp_path) as (run, ask):
        assert ask("hold", 4096) == "held"
        run.kill()
        run.wait()
        assert {ask(way, 4096) for way in WAYS} == {WEIGHTS[4096:4106].decode()}
        assert {ask(way, 2 * MIB) for way in WAYS} == {"EIO"}

        # The next run clears away what the dead one left, and the orphan still gets no zeros.
        with probing(origin.address, tmp_path):
            assert len(list(tmp_path.glob("**/handles"))) == 1
            assert ask("pread", 2 * MIB) == "EISDIR"
            assert ask("mremap", 2 * MIB) == "EIO"
    assert not list(tmp_path.glob("**/handles"))


def test_a_frozen_proxy_is_eio_until_it_thaws(origin, tmp_path):
    with probing(origin.address, tmp_path) as (run, ask):
        run.send_signal(signal.SIGSTOP)
        os.waitpid(run.pid, os.WUNTRACED)
        assert ask("pread", 2 * MIB) == "EIO"
        run.send_signal(signal.SIGCONT)
        assert ask("pread", 2 * MIB) == WEIGHTS[2 * MIB :][:10].decode()


def test_the_command_gets_its_arguments_and_descriptors_and_gives_its_status(
    origin, swarm, tmp_path
):
    flags = ("--tracker", origin.address, "--vroot", tmp_path / "v", "--fetch-all")
    script = f'env -i cat {tmp_path}/v/notes*; echo "$@" >&5; exit 7'
    redirected = ("sh", "-c", 'exec "$@" 5>&1', "sh")
    result = swarm.run("run", *flags, "sh", "-c", script, "sh", "--model", "a b", prefix=redirected)
    assert (result.returncode, result.stdout) == (7, "hello\n--model a b\n")
    assert not list((tmp_path / "v").iterdir())


def test_the_command_s_grpc_does_not_get_our_settings(origin, swarm):
    prefix = ("env", "-u", "GRPC_ENABLE_FORK_SUPPORT", "GRPC_VERBOSITY=ERROR")
    result = swarm.run("run", "--tracker", origin.address, "env", prefix=prefix)
    assert "GRPC_VERBOSITY=ERROR" in result.stdout
    assert "GRPC_ENABLE_FORK_SUPPORT" not in result.stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_signals_reach_the_command(origin, tmp_path, number):
    with probing(origin.address, tmp_path) as (run, _):
        run.send_signal(number)
        assert run.wait() == 128 + number
    assert not list(tmp_path.glob("**/handles"))


def test_ctrl_c_reaches_the_command_once_and_it_can_read_on(origin, tmp_path):
    program = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("waiting", flush=True)
signal.sigwait([signal.SIGINT])
print(len(open(os.environ["LUMABRI_VROOT"] + "/shards/weights.txt").read()), signal.sigpending())
"""
    arguments = [*LUMABRI[1:], "run", "--tracker", origin.address, sys.executable, "-c", program]
    with pexpect.spawn(LUMABRI[0], arguments, env=environment(tmp_path), timeout=120) as terminal:
        terminal.expect_exact("waiting")
        terminal.sendintr()
        terminal.expect_exact(f"{len(WEIGHTS)} set()")
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0


def test_bad_input_names_its_remedy(origin, swarm):
    for arguments, complaint in [
        (["true"], "give --tracker"),
        (["--tracker", origin.address, "no-such-program"], "cannot run no-such-program"),
        (["--tracker", origin.address, "--model", "other", "true"], "other"),
    ]:
        result = swarm.run("run", *arguments)
        assert (result.returncode, complaint in result.stderr) == (1, True), result.stderr
