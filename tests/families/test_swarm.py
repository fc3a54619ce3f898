"""A model's logits are the same bits here and with its experts on two peers.

`MODEL=DIR` in the environment runs this on that checkpoint or pack instead of the tiny ones.
"""

import os
from contextlib import closing

import numpy as np
import pytest

from lumabri.engine.packing import ensure_pack
from tests.support.chatter import Chatter
from tests.support.families import DESIGNS, IDS
from tests.support.models import LASTING_HOME, local_generator, open_pack
from tests.support.swarm import Swarm

MODEL = os.environ.get("MODEL")
CASES = [(design, "q8") for design in DESIGNS] + [("qwen3_moe", "q4s"), ("deepseek_v4", "q4s")]


@pytest.mark.system
@pytest.mark.timeout(0 if MODEL else 300)
@pytest.mark.parametrize(("model", "quant"), [(MODEL, None)] if MODEL else CASES)
def test_two_peers_give_the_local_bits(zoo, model, quant, tmp_path):
    folder = ensure_pack(model, quant, LASTING_HOME) if MODEL else zoo.pack_dir(model, quant)
    pack = open_pack(folder)
    with Swarm(tmp_path) as swarm:
        origin = swarm.serve("--model", folder, "--no-exec")
        donors = [swarm.start("--join", origin.address, "--stride", f"2:{i}") for i in range(2)]
        for donor in donors:
            donor.wait_until_ready()
        with closing(Chatter(origin, swarm.new_home(), donors)) as chatter:
            logits = chatter.model.logits(IDS)
            assert all(map(chatter.calls, donors))
            assert chatter.model.tally.read().expert_bytes_fetched == 0
    assert np.array_equal(logits, local_generator(pack).logits(IDS))
