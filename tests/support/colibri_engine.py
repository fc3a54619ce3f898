"""Speaks Colibri's protocol. Its reply is what it was given, and a digest of the model's weights.

Words in the prompt make it misbehave. Run it with any name; it reports which.
"""

import hashlib
import json
import mmap
import os
import sys
from pathlib import Path

requests, folder = sys.stdin.buffer, Path(os.environ["SNAP"])


def say(frame):
    sys.stdout.buffer.write(frame + b"\n")
    sys.stdout.flush()


def data(request, piece):
    say(b"DATA %s %d\n%s" % (request, len(piece), piece))


def digest():
    shard, page = os.open(folder / "weights.bin", os.O_DIRECT), mmap.mmap(-1, 1 << 22)
    return hashlib.sha256(page[: os.preadv(shard, [page], 0)]).hexdigest()


def answer(request, prompt, settings):
    if b"refuse" in prompt:
        return say(b"ERROR %s BAD_REQUEST" % request)
    if b"crash" in prompt:
        data(request, b"so far")
        print("out of memory", file=sys.stderr, flush=True)
        os.kill(os.getpid(), 9)
    if b"garble" in prompt:
        return say(b"DATA %s lots" % request)
    if b"ramble" in prompt:
        data(request, b"on and on")
        assert requests.readline() == b"CANCEL %s\n" % request
        data(request, b"late")
        return say(b"ERROR %s CANCELLED" % request)
    if b"ponder" in prompt:
        reasons = prompt.endswith((b"<think>", b"G 1\n"))
        for byte in b"1 < 2</think>\n" * reasons + b"Yes <3":
            data(request, bytes([byte]))
        return say(b"DONE %s STAT 12 3.50 80.0 0.1 9 0" % request)
    report = {
        "command": [Path(sys.argv[0]).name, *sys.argv[1:]],
        "variables": {name: text for name, text in os.environ.items() if len(text) < 5},
        "prompt": prompt.decode(),
        "settings": settings,
        "digest": digest(),
    }
    say(b"EMAP 1 1 " + b"DONE 1 STAT " * 5000)
    for byte in json.dumps(report, ensure_ascii=False, indent=0).encode():
        data(request, bytes([byte]))  # which splits characters
        data(request, b"")
    (folder / ".usage").write_bytes(request)
    return say(b"DONE %s STAT 12 3.50 80.0 0.1 9 %d" % (request, settings[1] == "1"))


for line in range(100):
    print(f"loading layer {line}", file=sys.stderr)
if sys.argv[1] == "13":
    sys.exit("a cap of 13 is unlucky")
say(b"\x01\x01READY\x01\x01\nSTAT 0 0.00 0.0 0.1")
for line in requests:
    verb, request, *fields = line.split()
    if verb == b"SUBMIT":
        slot, size, *rest = (field.decode() for field in fields)
        prompt = requests.read(int(size))
        assert requests.read(1) == b"\n"
        answer(request, prompt, [slot, *rest])
