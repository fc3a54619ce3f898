"""The commands, flags, variables, files and make targets that users of the C Lumabri rely on."""

import os
import re
import shutil
import stat
import subprocess
import sys
from textwrap import dedent

import pytest

from lumabri.settings import Settings
from tests.support.engines import write_engines, write_model
from tests.support.manual import REPOSITORY, run_commands
from tests.support.swarm import Swarm, free_port
from tests.support.terminal import Terminal

pytestmark = pytest.mark.system

FLAGS = {
    "lumabri serve": "model port join model-name donate key pubkey advertise no-exec",
    "lumabri chat": "tracker model local engine engines-dir max-new ctx cap role donate model-dir "
    "plain",
    "lumabri key": "out",
    "expert_node": "model tracker model-name port advertise cache hold layers stride",
}
TUNING = {"HEDGE_MS": 40, "SPREAD": 1, "ALLOW_CODEGEN_SKEW": 1, "PREFETCH": 4}
TEST_TARGETS = {  # and a file of tests that each must reach
    "test": "tests/promises/test_c_lumabri.py",
    "test-engines": "tests/families/test_references.py",
    "test-cas": "tests/store/test_cas.py",
    "test-key-rotation": "tests/cli/test_key_rotation.py",
    "test-hedge": "test_hedging.py",
    "test-relay-exec": "tests/tracker/test_relay.py",
}

# The first test vector of RFC 8032, and the second's public key.
SEED = "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60"
PUBLIC = "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a"
OTHER = "3d4017c3e843895a92b70aa74d1b7ebc9c982ccf2ec4968cc0cd55f12af4660c"

# Shell commands, and what they print. $SWARM serves $PACK as `tiny`, signed with $KEY.
USES = {
    "an origin": (
        """
        lumabri serve $HERE --model $PACK --model-name mine --port $PORT --key $KEY \\
            --advertise 127.0.0.1 --cache 2 &
        lumabri status --tracker 127.0.0.1:$PORT
        """,
        rf"mine, serial .* operator +{PUBLIC}\n.* experts +(\d+) of \1 held",
    ),
    "the default port": ("lumabri serve --help", r"default:\s+7300"),
    "an origin that runs no expert, and a disk donor": (
        """
        lumabri serve $HERE --model $PACK --model-name mine --port $PORT --key $KEY --no-exec \\
            --open &
        export LUMABRI_HOME=donor
        lumabri serve $HERE --join 127.0.0.1:$PORT --model-name mine --pubkey $PUBLIC \\
            --donate 0.1 --model slice &
        ls slice/*/*/files
        lumabri status --tracker 127.0.0.1:$PORT
        """,
        r"experts-000.* experts +none on offer",
    ),
    "compute donors": (
        """
        lumabri serve $HERE --model $PACK --model-name mine --port $PORT --no-exec --open &
        export LUMABRI_HOME=one
        expert_node $HERE --tracker 127.0.0.1:$PORT --model-name mine --model $PACK \\
            --layers 0 --stride 4:1 --cache 1 --port $SPARE --advertise 127.0.0.1:$SPARE &
        export LUMABRI_HOME=two
        expert_node $HERE --tracker 127.0.0.1:$PORT --hold 3 &
        lumabri status --tracker 127.0.0.1:$PORT | sed s/:$SPARE/:SPARE/
        """,
        r"experts +7 of 64 held.* 4  [^\n]*127.0.0.1:SPARE",
    ),
    "a list of layers, and as many experts as fit": (
        """
        lumabri serve $HERE --model $PACK --port $PORT --no-exec --open &
        export LUMABRI_TRACKER=127.0.0.1:$PORT
        LUMABRI_HOME=one expert_node $HERE --layers 0,2,3 &
        lumabri status
        LUMABRI_HOME=two expert_node $HERE --hold auto &
        lumabri status
        """,
        r"experts +48 of 64 held.*experts +64 of 64 held",
    ),
    "a chat, with its commands": (
        """
        printf '%s\\n' Hi /swarm /model '/model tiny' /reset /exit /nothing |
            lumabri chat --tracker $SWARM --model tiny --max-new 3 --ctx 200 --plain 2>&1
        printf '%s\\n' /quit /nothing | lumabri chat --local $PACK 2>&1
        """,
        r"tok/s.*Peer.*Chatting with tiny[^\n]*200 tokens",
    ),
    "a chat that lends disk": (
        """
        until ls lent/*/*/files/experts-000* >listed 2>&1; do sleep 0.1; done |
            lumabri chat --tracker $SWARM --role disk --donate 0.1 --model-dir lent 2>&1
        cat listed
        """,
        r"Lending 0.1 GB of disk until.*experts-000",
    ),
    "chats that lend nothing, compute, or both": (
        """
        for role in chat compute 'all --donate 0.1'; do
            echo as $role
            echo /quit | lumabri chat --tracker $SWARM --role $role 2>&1 | grep Lending || true
        done
        """,
        r"as chat\nas compute\nLending[^\n]*\nas all[^\n]*\nLending[^\n]* and ",
    ),
    "a Colibri engine": (
        """
        lumabri chat --local $COLIBRI_MODEL --engine $ENGINES/olmoe --cap 5 --prompt Hi
        lumabri chat --local $COLIBRI_MODEL --engines-dir $ENGINES --cap 6 --prompt Hi
        echo engines=$ENGINES >$LUMABRI_HOME/config
        lumabri chat --local $COLIBRI_MODEL --engine auto --cap 7 --prompt Hi
        """,
        r'"olmoe",\s*"5".*"olmoe",\s*"6".*"olmoe",\s*"7"',
    ),
    "an operator's key": (
        """
        lumabri key --out mine >/dev/null
        lumabri key --out mine 2>&1 && false
        stat -c %a mine.key
        cat mine.key mine.pub
        """,
        r"already exists.*\n600\n[0-9a-f]{64}([0-9a-f]{64})\n\1\n$",
    ),
    "a peer's key": (
        """
        cp $KEY $LUMABRI_HOME/peer.key
        lumabri peer-key
        LUMABRI_HOME=other LUMABRI_PEER_KEY=$KEY lumabri peer-key
        """,
        rf"^{PUBLIC}\n{PUBLIC}\n$",
    ),
    "the operator's keys, in hex, as a list and as a ring": (
        """
        printf '# ours\\n%s %s # newest last\\n' $OTHER $PUBLIC >ring
        for keys in $PUBLIC $OTHER,$PUBLIC ring; do
            LUMABRI_HOME=$(mktemp -dp .) LUMABRI_PUBKEY=$keys lumabri chat --tracker $SWARM $ASK
        done
        LUMABRI_PUBKEY=$OTHER lumabri chat --tracker $SWARM $ASK 2>&1 && false
        true
        """,
        r"(logits_sha256.*){3}no key that you trust",
    ),
    "flags over variables over the config": (
        """
        printf 'tracker=%s\\npubkey=%s\\n' $SWARM $OTHER >$LUMABRI_HOME/config
        lumabri chat $ASK 2>&1 && false
        LUMABRI_PUBKEY=$PUBLIC LUMABRI_MODEL=absent lumabri chat $ASK 2>&1 && false
        LUMABRI_PUBKEY=$PUBLIC LUMABRI_MODEL=absent lumabri chat $ASK --model tiny
        """,
        r"no key that you trust.*no model absent.*logits_sha256",
    ),
    "a private swarm": (
        """
        LUMABRI_TOKEN=right lumabri serve $HERE --tracker-only --port $PORT &
        export LUMABRI_HOME=guest LUMABRI_TRACKER=127.0.0.1:$PORT
        LUMABRI_TOKEN=wrong lumabri status 2>&1 && false
        LUMABRI_TOKEN=right LUMABRI_ENCRYPT=1 lumabri status
        """,
        r"error: [^\n]*token.*: up",
    ),
    "pins and known hosts": (
        """
        export LUMABRI_TRACKER=$SWARM
        LUMABRI_REQUIRE_PIN=1 lumabri status 2>&1 && false
        printf '# ours\\n%s %s\\n' $SWARM $OTHER $SWARM $PEER >pins
        LUMABRI_REQUIRE_PIN=1 LUMABRI_PEER_PINS=pins lumabri status
        LUMABRI_KNOWN_HOSTS=hosts lumabri status >/dev/null
        grep -cx "$SWARM $PEER" hosts
        echo $SWARM $OTHER >$LUMABRI_HOME/known_hosts
        lumabri status 2>&1 && false
        true
        """,
        r"has no pin.*: up.*\n1\n.*has changed",
    ),
    "audits": (
        """
        lumabri serve $HERE --model $PACK --port $PORT --open &
        export LUMABRI_TRACKER=127.0.0.1:$PORT
        LUMABRI_HOME=second expert_node $HERE --hold auto &
        LUMABRI_VERIFY=100 lumabri chat --experts remote $ASK
        LUMABRI_VERIFY=0 lumabri chat --experts remote $ASK
        """,
        r'"audits": [1-9]\d*, "audits_skipped": 0,.*\n.*"audits": 0,',
    ),
    "where the bytes go": (
        """
        export LUMABRI_TRACKER=$SWARM LUMABRI_CACHE=mirrors LUMABRI_CAS=index
        LUMABRI_VROOT=$PWD/model lumabri run -- cmp model/pack.json $PACK/pack.json
        ls index mirrors/*/*/files
        """,
        r"sqlite.*pack.json",
    ),
}


def commands_of(name):
    return dedent(USES[name][0]).replace("\\\n", "")


@pytest.fixture(scope="module")
def variables(tmp_path_factory, pack_dir, checkpoint):
    folder = tmp_path_factory.mktemp("swarm")
    (key := folder / "operator.key").write_text(SEED + PUBLIC)
    key.chmod(stat.S_IRUSR | stat.S_IWUSR)
    with Swarm(folder) as swarm:
        origin = swarm.serve("--model", pack_dir, "--model-name", "tiny", "--key", key)
        yield dict(
            SWARM=origin.address,
            PEER=origin.key.hex(),
            PACK=pack_dir,
            KEY=key,
            PUBLIC=PUBLIC,
            OTHER=OTHER,
            ENGINES=write_engines(folder / "engines"),
            COLIBRI_MODEL=write_model(folder / "colibri", "olmoe", checkpoint),
            HERE="--listen 127.0.0.1",
            LUMABRI_LISTEN="127.0.0.1",
            ASK="--prompt Hi --max-new 4 --json",
        )


@pytest.mark.parametrize("name", USES)
def test_use(name, variables, tmp_path):
    (tmp_path / "home").mkdir()
    ports = {"PORT": free_port(), "SPARE": free_port() + 2}
    printed = run_commands(commands_of(name), tmp_path, variables | ports)
    assert re.search(USES[name][1], printed, re.S), printed
    assert "/nothing" not in printed


@pytest.mark.parametrize("command", FLAGS)
def test_the_help_has_every_flag(command, tmp_path):
    offered = re.findall(r"^  --([a-z-]+)", run_commands(f"{command} --help", tmp_path, {}), re.M)
    assert set(FLAGS[command].split()) - set(offered) == set()


@pytest.mark.parametrize(("name", "value"), TUNING.items())
def test_a_tuning_variable_becomes_its_setting(name, value, monkeypatch):
    """The tests of hedging, spreading, skew and read-ahead begin from these settings."""
    assert getattr(Settings.load(), name.lower()) != value
    monkeypatch.setenv(f"LUMABRI_{name}", str(value))
    assert getattr(Settings.load(), name.lower()) == value


def test_lumabri_alone_asks_for_swarm_key_and_role(variables):
    with Terminal(columns=200) as start:
        start.answer("Swarm", variables["SWARM"])
        start.answer("Operator's public key", PUBLIC)
        start.answer("Role", "chat")
        start.wait_for_prompt()


def make(target, *, cwd, **variables):
    """Run a target's recipe with the environment that runs these tests, which is built already."""
    built = ("--old-file", "build", f"VENV={sys.prefix}", "WORKERS=0")
    command = ["make", "--file", REPOSITORY / "Makefile", *built, target]
    return subprocess.check_output(command, cwd=cwd, env=os.environ | variables, text=True)


def test_make_fixture_gives_a_model_that_answers(swarm, tmp_path):
    make("fixture", cwd=tmp_path)
    assert len(swarm.chat("--local", tmp_path / "build/fixture", max_new=2)["token_ids"]) == 2


@pytest.mark.system
@pytest.mark.parametrize(("target", "file"), TEST_TARGETS.items())
def test_a_make_target_runs_its_tests_and_fails_with_them(target, file, tmp_path):
    """The suite runs the real tests anyway, so here each file has one, which passes or fails.

    `make install` is run in tests/test_install.py.
    """
    for real in REPOSITORY.glob("tests/**/test_*.py"):
        stand_in = tmp_path / real.relative_to(REPOSITORY)
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.write_text("def test_it(): pass")
    shutil.copy(REPOSITORY / "pyproject.toml", tmp_path)
    make(target, cwd=tmp_path)

    [stand_in] = tmp_path.glob(f"**/{file}")
    stand_in.write_text("def test_it(): assert False")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        make(target, cwd=tmp_path)
    assert f"{file}::test_it" in failure.value.output
