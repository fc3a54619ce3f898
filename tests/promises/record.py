"""Keep what a release offers and stores: `python -m tests.promises.record CHECKOUT`.

CHECKOUT is a clone of the release in which `make build` has run, and its programs do all the work.
This writes `releases/VERSION/`, which is committed and never changed again.
"""

import json
import re
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from tests.support.swarm import Swarm, environment, python_of
from tests.support.terminal import Terminal

RELEASES = Path(__file__).with_name("releases")
NAME, PACK = "kept", "packs/granitemoe-q4"
_FOR_DEVELOPERS = {"architecture.md", "adding-a-family.md"}
# The docs offer these to programs without naming each field: protos, events and JSON.
_OFFERED_WHOLE = re.compile(r"enum|field|rpc|http|json|python (event|view)")
_BANS = "# Peers that gave a wrong result (format 1). Delete a line to lift its ban.\n{}\n"


def store(swarm, python, kept):
    """Use Lumabri as an operator, a donor and a chatter would, each with a home in `kept`."""
    run = swarm.run
    model = ("--model", kept / PACK, "--model-name", NAME)
    operator = run("key", "--out", kept / "operator").stdout.strip()
    signing = ("--key", kept / "operator.key", "--out", kept / "model.sig")
    run("sign", *model, *signing, home=kept / "origin").check_returncode()
    origin = swarm.serve(*model, "--signature", kept / "model.sig", home=kept / "origin")
    donor = swarm.serve("--join", origin.address, "--donate", 1, home=kept / "donor")

    home = kept / "chatter"
    with Terminal("--max-new", 4, python=python, columns=200, LUMABRI_HOME=str(home)) as chat:
        chat.answer("Swarm", origin.address)
        chat.answer("Operator's", "")
        chat.answer("Role", "1")
        for line in ("/system Be brief.", "Remember me", "/save talk"):
            chat.enter(line)
    reply = swarm.chat("--experts", "local", home=home)["logits_sha256"]
    (home / "banned_peers").write_text(_BANS.format(origin.key.hex()))
    facts = dict(origin=origin.key.hex(), donor=donor.key.hex(), operator=operator, reply=reply)
    (kept / "facts.json").write_text(json.dumps(facts, indent=1))
    return origin


def documented(facts, checkout):
    """The facts whose names the user docs show."""
    pages = [*checkout.glob("*.md"), *checkout.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name not in _FOR_DEVELOPERS)
    code = " ".join(re.findall(r"^```.*?^```|`[^`]+`", text, re.M | re.S))
    shown = set(re.findall(r"[\w.-]*\w", code)) | set(re.findall(r"[\w-]+", code))
    shown |= {f"LUMABRI_{name.upper()}" for name in shown} | {"VALUE"}

    def is_shown(fact):
        if _OFFERED_WHOLE.match(fact):
            return True
        if fact.startswith("make "):
            return re.search(rf"{fact}(?![\w-])", code)
        if fact.startswith("command "):  # a flag, and the value if it is one of a list
            return shown.issuperset(re.findall(r"\S+", "".join(fact.partition(" -")[1:])))
        return re.findall(r"[\w-]+", re.split(r" requires | in place ", fact)[0])[-1] in shown

    return filter(is_shown, facts)


def write_archive(path, folder):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(path, "w:xz", preset=9) as archive:
        archive.add(folder, ".", filter=anonymous)


def main(checkout):
    python = python_of(checkout)
    out = RELEASES / tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    if out.exists():
        raise SystemExit(f"{out} is a promise already; raise the version in pyproject.toml")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Swarm(Path(scratch, "swarm"), defaults=True, python=python) as swarm,
    ):

        def printed_by(script, *arguments, home):
            command = [*python, Path(__file__).with_name(script), *arguments]
            env = environment(home, defaults=True)
            return subprocess.check_output(command, env=env, text=True)

        kept = Path(scratch, "kept")
        logits = printed_by("packs.py", kept / "packs", home=swarm.new_home())
        origin = store(swarm, python, kept)
        facts = printed_by("surface.py", kept / PACK, origin.address, home=swarm.new_home())
        for server in reversed(swarm.servers):
            server.stop()
        out.mkdir(parents=True)
        (out / "logits.json").write_text(logits)
        promised = documented(facts.splitlines(), checkout)
        (out / "surface.txt").write_text("".join(f"{fact}\n" for fact in promised))
        write_archive(out / "stored.tar.xz", kept)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
