"""A process that reads the whole model of `LUMABRI_TRACKER`, and prints what that took."""

import json
import sys
from contextlib import closing
from hashlib import sha256

from lumabri.errors import LumabriError
from lumabri.settings import Settings
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.files import open_model
from lumabri.telemetry import Tally

COMMAND = (sys.executable, __file__)


def main():
    settings, tally = Settings.load(), Tally()
    with (
        Directory(settings) as directory,
        closing(open_model(directory, None, settings, tally)) as mirror,
    ):
        print(mirror.folder, flush=True)
        digests = {
            file: sha256(mirror.map(Extent(file, 0, size))).hexdigest()
            for file, size in mirror.sizes.items()
        }
    print(json.dumps({"digests": digests, "bytes_fetched": tally.read().bytes_fetched}))


if __name__ == "__main__":
    try:
        main()
    except LumabriError as error:
        sys.exit(f"error: {error}")
