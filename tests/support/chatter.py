"""A chatter in the test's own process, and a swarm of real ones that several tests can share."""

from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import pytest

import lumabri
from lumabri.settings import Settings
from lumabri.swarm.peers.contact import Status
from lumabri.swarm.peers.speed import Speed
from tests.support.rogue import Rogue
from tests.support.swarm import Swarm, wait_until

PROMPT = list(range(40, 60))
TOKENS = 8


def reply_of(model):
    """The summary of the reply that every test compares."""
    with model.complete(PROMPT, max_new=TOKENS, temperature=0) as reply:
        reply.read()
        return reply.summary()


class Chatter:
    """It vouches for `only` those servers, and waits for them.

    Checks are off unless asked for. So is splitting, which would make counts depend on timing.
    """

    def __init__(self, origin, home, only=None, *, experts="remote", wait=True, **settings):
        trusted = ",".join(server.key.hex() for server in only) if only else "anyone"
        defaults = {"threads": 1, "verify": 0, "speculate": False, "trusted_peers": trusted}
        defaults["split"] = "never"
        self.model = lumabri.connect(
            origin.address,
            experts=experts,
            spans="never",
            settings=Settings(home, **defaults | settings),
        )
        self.swarm = self.model.swarm
        self.pack, self.layout = self.swarm.pack, self.swarm.pack.experts
        self.close = self.model.close
        if wait:
            self.wait_for(*only or ())

    def contact(self, server):
        return wait_until(lambda: self.swarm.table.contacts.get(server.key.hex()), "its listing")

    def wait_for(self, *servers, status=Status.READY):
        contacts = [self.contact(server) for server in servers]
        try:
            wait_until(lambda: all(r.status is status and r.held for r in contacts), status.name)
        except AssertionError as error:
            error.add_note(
                str([(r.name, r.status.name, r.experts_backoff.reason) for r in contacts])
            )
            raise

    def calls(self, server):
        return self.contact(server).calls

    def reply(self, before_call=None, do=None):
        """`do` happens before the expert call numbered `before_call`, from 0."""
        crew, calls = self.swarm.crew, []

        def counted(start, call):
            calls.append(call)
            if len(calls) - 1 == before_call:
                do()
            return start(call)

        with pytest.MonkeyPatch.context() as patch:
            for experts in {crew.experts, crew.fewest_experts}:
                patch.setattr(experts, "start", partial(counted, experts.start))
            summary = reply_of(self.model)
        assert len(calls) > (before_call or 0)
        return summary


@pytest.fixture(scope="session")
def local_reply(pack_dir, tmp_path_factory):
    settings = Settings(tmp_path_factory.mktemp("local"), threads=1, speculate=False)
    with lumabri.load(pack_dir, settings=settings) as model:
        return reply_of(model)


@pytest.fixture(scope="module")
def _cast(pack_dir, tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("cast")) as swarm:
        origin = swarm.serve("--model", pack_dir, "--no-exec")
        flags = {"whole": ("--stride", "1:0"), "even": ("--stride", "2:0")}
        flags["odd"] = ("--stride", "2:1")
        donors = {name: Rogue(swarm, "--join", origin.address, *flags[name]) for name in flags}
        for donor in donors.values():
            donor.wait_until_ready()
        yield SimpleNamespace(swarm=swarm, origin=origin, **donors)


@pytest.fixture
def cast(_cast):
    """An origin that runs no expert, and three `Rogue`s: `whole`, and its halves `even` and `odd`.

    `cast.chatter(only, ...)` opens a `Chatter` with a new home. The rogues begin each test honest.
    """
    with ExitStack() as stack:

        def chatter(only=None, home=None, **options):
            opened = Chatter(_cast.origin, home or _cast.swarm.new_home(), only, **options)
            return stack.enter_context(closing(opened))

        rogues = [_cast.whole, _cast.even, _cast.odd]
        yield SimpleNamespace(**vars(_cast), halves=rogues[1:], rogues=rogues, chatter=chatter)
        for rogue in rogues:
            rogue.thaw()
            rogue.behave("honest")


def pin_speed(contact, latency_s):
    """From now on, the chatter takes this peer to be so far away, and to compute in no time."""
    contact.speed = Speed()
    contact.speed.latency.add(latency_s)
    contact.speed.wire_byte.add(1e-15)
    contact.speed.record_call = lambda *_, **__: None
