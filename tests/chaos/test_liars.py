"""With default settings and real processes, no liar gets a wrong token out.

Each reply comes from a new home, which has banned nobody. Only replies in which the liar did lie,
in the role that the test names, count towards LIAR_REPLIES.
"""

import os
import random
import shutil
from contextlib import ExitStack, closing

import pytest

import lumabri
from lumabri.settings import Settings
from tests.chaos.peers import BYTES, EXPERTS, TRACKER, Peer
from tests.support.rogue import Rogue
from tests.support.swarm import Swarm, wait_until

REPLIES = int(os.environ.get("LIAR_REPLIES", 5))
TOKENS, LAYERS = 12, 4

# The planner gives a near peer experts and a distant one a span. The origin is further than both.
LIAR_RTT_S = {"experts": 0, "span": 0.01}
ORIGIN_RTT_S = 0.04


def reply_of(model, number):
    prompt = random.Random(number).choices(range(40, 200), k=20)
    with model.complete(prompt, max_new=TOKENS, temperature=1, seed=number) as reply:
        reply.read()
        return reply.summary()


@pytest.mark.system
@pytest.mark.timeout(120 + 20 * REPLIES)
@pytest.mark.parametrize("beside", ["an honest origin", "nobody"])
@pytest.mark.parametrize("how", ["always", "once"])
@pytest.mark.parametrize("role", ["experts", "span"])
def test_every_reply_is_the_local_one(pack_dir, tmp_path, role, how, beside):
    with ExitStack() as stack:
        swarm = stack.enter_context(Swarm(tmp_path, defaults=True))
        flags = ["--model", pack_dir] + ["--no-exec"] * (beside == "nobody")
        origin = stack.enter_context(closing(Peer(swarm, [TRACKER, BYTES, EXPERTS], *flags)))
        wait_until(origin.is_ready)
        origin.lines[EXPERTS].rtt_s = ORIGIN_RTT_S
        invitation = origin.server.invitation
        # A loaded machine can make a near peer look distant, so that one offers no span.
        env = {"LUMABRI_SPAN_GB": 0} if role == "experts" else {}
        flags = "--join", invitation, "--stride", "1:0"
        liar = stack.enter_context(closing(Peer(swarm, [EXPERTS], *flags, env=env)))
        wait_until(liar.is_ready)
        liar.lines[EXPERTS].rtt_s = LIAR_RTT_S[role]
        local = stack.enter_context(lumabri.load(pack_dir, settings=Settings(tmp_path, threads=1)))

        lied_in = 0
        for number in range(10 + 3 * REPLIES):
            expected, home, lies = reply_of(local, number), swarm.new_home(), liar.server.lies
            call = random.Random(number).randrange(LAYERS * len(expected.token_ids))
            liar.server.behave("wrong" if how == "always" else f"wrong once:{call}")
            with lumabri.connect(invitation, settings=Settings(home, threads=1)) as model:
                is_span = model.swarm.layers.route[0].place == liar.server.key.hex()
                reply = reply_of(model, number)
            assert reply.token_ids == expected.token_ids
            assert reply.logits_sha256 == expected.logits_sha256
            if liar.server.lies > lies and is_span == (role == "span"):
                assert (home / "banned_peers").read_text().split()[-1] == liar.server.key.hex()
                lied_in += 1
            shutil.rmtree(home)
            if lied_in == REPLIES:
                break
        assert lied_in == REPLIES
        print(f"{role}, {how}, beside {beside}: lied in {lied_in} of {number + 1} replies")


def test_a_donor_in_an_open_swarm_gets_no_activation_until_the_user_agrees(pack_dir, tmp_path):
    with Swarm(tmp_path, defaults=True) as swarm:
        origin = swarm.serve("--model", pack_dir, "--open", "--no-exec")
        donor = Rogue(swarm, "--join", origin.address, "--stride", "1:0").wait_until_ready()
        alone = swarm.chat("--tracker", origin.address, "--spans", "always")
        refused = swarm.run("chat", "--tracker", origin.address, "--experts", "remote", stdin="Hi")
        assert refused.returncode
        assert "LUMABRI_TRUSTED_PEERS=anyone" in refused.stderr
        assert (donor.activations, alone["rows_sent"]) == (0, 0)

        agreed = swarm.chat("--tracker", origin.address, env={"LUMABRI_TRUSTED_PEERS": "anyone"})
        assert donor.activations
        assert agreed["logits_sha256"] == alone["logits_sha256"]
        assert agreed["rows_checked"] == agreed["rows_sent"]
