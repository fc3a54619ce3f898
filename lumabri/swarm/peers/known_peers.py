"""The peers that a tracker last listed, kept on disk for the times when it is off.

They are as untrusted when read back as when they came: a handshake still proves each key, and a
peer's standing still comes from the token and the signed rosters.
"""

import base64
import hashlib
import json
import logging
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from lumabri.disk import disk_errors, read_file, write_whole
from lumabri.errors import LumabriError
from lumabri.limits import MAX_KNOWN_PEERS, MAX_OFFER_BYTES
from lumabri.rpc.address import Address
from lumabri.telemetry import Notice
from lumabri.v1 import tracker_pb2 as pb

log = logging.getLogger(__name__)

_FORMAT = 1
_MAX_FILE_BYTES = 2 * MAX_KNOWN_PEERS * MAX_OFFER_BYTES


class Remembered(NamedTuple):
    tracker_ip: str  # The tracker was reached here, which limits the addresses that it may name.
    entries: list[pb.Peer]


class KnownPeers:
    """For one model at one tracker. No fault of the file stops a command: the tracker mends it."""

    def __init__(self, home: Path, tracker: Address, name: str) -> None:
        self._subject = {"tracker": str(tracker).lower(), "model": name}
        digest = hashlib.sha256(" ".join(self._subject.values()).encode())
        self.path = home / "known_peers" / f"{digest.hexdigest()[:32]}.json"
        self._trouble = Notice(log)

    def read(self) -> Remembered:
        try:
            saved = json.loads(read_file(self.path, _MAX_FILE_BYTES, "delete it"))
            if saved["format"] != _FORMAT:
                raise ValueError
            entries = [pb.Peer.FromString(base64.b64decode(each)) for each in saved["peers"]]
            return Remembered(str(saved["tracker_ip"]), entries[:MAX_KNOWN_PEERS])
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, LumabriError, ValueError, LookupError, TypeError, DecodeError):
            self._trouble.say(
                f"{self.path} cannot be read, so the tracker must list its peers anew"
            )
        return Remembered("", [])

    def record(self, tracker_ip: str, entries: Iterable[pb.Peer], *, is_whole: bool) -> None:
        """A list that is not whole, as from a tracker that has just started, adds to the last."""
        before = self.read()
        by_key = {entry.key: entry for entry in islice(entries, MAX_KNOWN_PEERS)}
        if not is_whole and before.tracker_ip == tracker_ip:
            by_key |= {entry.key: entry for entry in before.entries if entry.key not in by_key}
        kept = list(by_key.values())[:MAX_KNOWN_PEERS]
        if not kept or before == (tracker_ip, kept):
            return
        peers = [base64.b64encode(entry.SerializeToString()).decode() for entry in kept]
        saved = {"format": _FORMAT, **self._subject, "tracker_ip": tracker_ip, "peers": peers}
        try:
            with disk_errors(self.path):
                write_whole(self.path, json.dumps(saved, indent=1).encode(), mode=0o600)
        except LumabriError as error:
            self._trouble.say(f"the swarm's peers are remembered for this run only: {error}")
