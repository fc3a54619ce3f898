"""Keep what this release offers and stores: `python -m tests.promises.record`.

It writes `releases/VERSION/`, which is committed with the release and never changed again.
"""

import json
import os
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from lumabri.engine.fixture import write_fixture
from lumabri.settings import Settings
from lumabri.swarm.peers.permits import Permits
from tests.promises.surface import surface
from tests.support.swarm import Swarm
from tests.support.terminal import Terminal

RELEASES = Path(__file__).with_name("releases")
NAME = "kept"
BANNED = "3d4017c3e843895a92b70aa74d1b7ebc9c982ccf2ec4968cc0cd55f12af4660c"


def store(swarm, kept):
    """Use Lumabri as an operator, a donor and a chatter would, each with a home in `kept`."""
    run = swarm.run
    small = dict(hidden_size=64, intermediate_size=32, num_hidden_layers=2, num_local_experts=6)
    checkpoint = write_fixture(swarm.folder / "checkpoint", **small)
    replies = {}
    for quant in ("q8", "q4"):
        pack = kept / f"pack-{quant}"
        run("pack", checkpoint, "--quant", quant, "--out", pack).check_returncode()
        replies[quant] = swarm.chat("--local", pack)["logits_sha256"]

    model = ("--model", kept / "pack-q4", "--model-name", NAME)
    operator = run("key", "--out", kept / "operator").stdout.strip()
    signing = ("--key", kept / "operator.key", "--out", kept / "model.sig")
    run("sign", *model, *signing, home=kept / "origin").check_returncode()
    origin = swarm.serve(*model, "--signature", kept / "model.sig", home=kept / "origin")
    donor = swarm.serve("--join", origin.address, "--donate", 1, home=kept / "donor")

    home = kept / "chatter"
    home.mkdir()
    Permits(Settings(home)).ban(bytes.fromhex(BANNED))
    with Terminal("--max-new", 4, columns=200, LUMABRI_HOME=str(home)) as chat:
        chat.answer("Swarm", origin.address)
        chat.answer("Operator's", "")
        chat.answer("Role", "1")
        for line in ("/system Be brief.", "Remember me", "/save talk"):
            chat.enter(line)
    swarm.chat("--experts", "local", home=home)
    facts = dict(origin=origin.key.hex(), donor=donor.key.hex(), operator=operator)
    (kept / "facts.json").write_text(json.dumps(facts | replies, indent=1))


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main():
    out = RELEASES / version("lumabri")
    if out.exists():
        raise SystemExit(f"{out} is a promise already; raise the version in pyproject.toml")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LUMABRI_HOME"] = f"{scratch}/home"
        (kept := Path(scratch, "kept")).mkdir()
        with Swarm(Path(scratch, "swarm")) as swarm:
            store(swarm, kept)
        facts = sorted(surface(kept / "pack-q8"))
        out.mkdir(parents=True)
        (out / "surface.txt").write_text("".join(f"{fact}\n" for fact in facts))
        with tarfile.open(out / "stored.tar.xz", "w:xz") as archive:
            archive.add(kept, ".", filter=anonymous)


if __name__ == "__main__":
    main()
