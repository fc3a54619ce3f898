"""A swarm inside the test's own process, on real ports, so that every family can afford one."""

import itertools
import math
import random
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from lumabri import kernels
from lumabri.engine.fixture import write_fixture
from lumabri.engine.generate.drafts import budget
from lumabri.engine.generate.generation import Generator
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.packing import ensure_pack
from lumabri.peer.compute.budget import HoldOptions
from lumabri.peer.compute.executor import Executor
from lumabri.peer.files.publisher import Publisher
from lumabri.peer.node import Node
from lumabri.rpc.address import Address
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.swarm import layers as swarm_layers
from lumabri.swarm.connect import open_swarm
from lumabri.swarm.peers.contact import Status
from lumabri.swarm.spans import span_call
from lumabri.tracker.holdings import Service
from lumabri.v1.span_pb2_grpc import add_SpanServicer_to_server
from tests.support.delay import DelayLine
from tests.support.drafts import ScriptedDrafts
from tests.support.families import DESIGNS
from tests.support.models import local_generator, open_pack
from tests.support.swarm import free_port, wait_until

PROMPT = random.Random(0).choices(range(40, 200), k=70)  # more than one chunk of a pipeline

# A text of two letters is full of matches, so it draws drafts, both right and wrong.
TWO_LETTERS = random.Random(0).choices([65, 66], k=140)
ONLY_THOSE = {65: 100, 66: 100}


def tokens_of(generator, prompt=PROMPT, count=12, midway=None, **sampling):
    """A finished `Generation`. `midway` is called after a quarter of its tokens.

    A reply runs a few tokens ahead of its reader, so it needs twelve or more to feel that.
    """
    generation = generator.generate(prompt, Sampling(**{"temperature": 0} | sampling), count)
    for number, _ in enumerate(generation):
        if midway and number == count // 4 - 1:
            midway()
    assert len(generation.token_ids) == count
    return generation


def dense_layers_fetched(chatter):
    pack = chatter.pack
    return [i for i in range(pack.layer_count) if pack.store.has(pack.dense_extent(i))]


def rows_fed(holder):
    return sum(feed.rows for request in holder.requests for feed in request.feeds)


def by_use(chatter, *holders):
    """The holder on the route comes first."""
    return sorted(holders, key=lambda holder: holder.id not in chatter.places)


def flip_a_bit(reply):
    if name := max(reply.carry, key=lambda name: len(reply.carry[name]), default=None):
        reply.carry[name] = bytes([reply.carry[name][0] ^ 1]) + reply.carry[name][1:]
    return reply


class Holder:
    """An executor. `line` is its delay line, if it has one."""

    def __init__(self, stack, store, version, holding, settings, rtt_s):
        self.line, port, advertise = None, 0, None
        if rtt_s is not None:
            port = free_port()
            self.line = stack.enter_context(DelayLine(("127.0.0.1", port + 2), rtt_s))
            advertise = Address("127.0.0.1", self.line.port - 2)
        node = Node(
            settings, [Service.EXECUTOR], listen="127.0.0.1", port=port, advertise=advertise
        )
        self.executor = Executor(store, version, holding, settings)
        stack.enter_context(node).serve([self.executor])
        self.key, self.id, self.kill = node.key, node.key.hex(), node.close
        self.requests = []
        self.meddle = lambda request, answer: answer()

        service = self.executor.servicers[add_SpanServicer_to_server]
        honest = service._answer

        def answer(stream, request):
            self.requests.append(request)
            return self.meddle(request, lambda: honest(stream, request))

        service._answer, self.conversations = answer, service._conversations
        self.neighbours, self.inboxes = service._neighbours, service._inboxes

    def flip_a_bit(self, after=0):
        """In one reply only, `after` honest ones."""
        calls = itertools.count()

        def meddle(request, answer):
            reply = answer()
            return flip_a_bit(reply) if next(calls) == after else reply

        self.meddle = meddle


class Chatter:
    def __init__(self, swarm, speculate):
        self.swarm, self.layers, self.pack = swarm, swarm.layers, swarm.pack
        self.generator = Generator(swarm.pack, swarm.layers, speculate=speculate)
        self._texts = []

    @property
    def counts(self):
        return self.swarm.tally.read()

    @property
    def places(self):
        return [leg.place for leg in self.layers.route]

    @property
    def banned(self):
        contacts = self.swarm.table.contacts.values()
        return {contact.id for contact in contacts if contact.status is Status.BANNED}

    def reply(self, **options):
        return tokens_of(self.generator, **options).logits_sha256

    def wait_for(self, *holders):
        def ready(holder):
            contact = self.swarm.table.contacts.get(holder.id)
            return contact and contact.status is Status.READY

        wait_until(lambda: all(map(ready, holders)), "the holders to be measured")

    def wait_for_hops(self):
        """Until each holder on the route forwards to the next, however busy this machine is."""
        hops, contacts = self.layers._routing.estimator.hops, self.swarm.table.contacts
        pairs = list(itertools.pairwise(contacts[place] for place in self.places))

        def have_met():
            hops.measure(pairs)
            return all(hops._hop(*pair).round_trip_s < math.inf for pair in pairs)

        wait_until(have_met, "the holders to meet")
        for pair in pairs:
            hops._hop(*pair).round_trip_s, hops._hop(*pair).ask_at = 0, math.inf
        self.reply(prompt=[1], count=1)  # A holder's first reply says how to forward to it.

    def draft(self, chance, **options):
        """From now on, guesses at the reply to `tokens_of` follow each other, so often right."""
        local = tokens_of(local_generator(self.pack, speculate=False), **options)
        self._texts.insert(0, [*options.get("prompt", PROMPT), *local.token_ids])
        self.generator.draft_source = ScriptedDrafts(self._texts, chance)
        return local.logits_sha256

    def close(self):
        self.generator.close()
        self.swarm.close()


class Holders(ExitStack):
    """An origin that runs nothing, and what is made with it. Other keywords are settings.

    So that a loaded machine cannot change a test, routes move only when they must, guessing is
    never found too slow, and a handover is never late.
    """

    def __init__(self, folder, pack_dir):
        super().__init__()
        kernels.configure(None, 1)
        self.enter_context(mock.patch.object(swarm_layers, "REPLAN_S", math.inf))
        self.enter_context(mock.patch.object(budget, "_OVERDRAFT_PASSES", math.inf))
        self.enter_context(mock.patch.object(span_call, "HANDOVER_PATIENCE_S", 60))
        self._homes = (folder / f"home{number}" for number in itertools.count())
        self.pack, settings = open_pack(pack_dir), Settings(next(self._homes))
        self._store = self.enter_context(closing(Folder(pack_dir, settings.home)))
        self._publisher = Publisher(self._store, "model", settings, (), ())
        origin = Node(settings, [Service.MAINTAINER], listen="127.0.0.1", host_tracker=True)
        self.enter_context(origin).serve([self._publisher])
        self.tracker = str(origin.tracker)
        layers = self.pack.experts.layers
        cuts = [len(layers) * n // 3 for n in range(4)]
        self.thirds = [layers[start:stop] for start, stop in itertools.pairwise(cuts)]

    def settings(self, home=None, **settings):
        return Settings(home or next(self._homes), tracker=self.tracker, threads=1, **settings)

    def holder(self, layers=None, *, rtt_s=None, cache=None, **settings):
        holding, version = HoldOptions(layers=layers, cache=cache), self._publisher.version
        return Holder(self, self._store, version, holding, self.settings(**settings), rtt_s)

    def chatter(self, *only, experts="remote", spans="always", speculate=False, **settings):
        """It vouches for `only` those holders, or allows all.

        Checks are off unless asked for. So is splitting, which would make counts depend on timing.
        """
        trusted = ",".join(holder.id for holder in only) or "anyone"
        settings = self.settings(
            **{"verify": 0, "split": "never", "trusted_peers": trusted} | settings
        )
        chatter = Chatter(open_swarm(settings, experts=experts, spans=spans), speculate)
        self.enter_context(closing(chatter)).wait_for(*only)
        return chatter

    def local_reply(self, **options):
        return tokens_of(local_generator(self.pack, speculate=False), **options).logits_sha256


# Between them these have keys, windows, recurrences and a wide carry, so `make test` has only them.
_QUICK = ("qwen3_5_moe", "deepseek_v4")


@pytest.fixture(
    scope="session",
    params=[
        name if name in _QUICK else pytest.param(name, marks=pytest.mark.system) for name in DESIGNS
    ],
)
def family_pack_dir(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return ensure_pack(str(write_fixture(folder / "checkpoint", request.param)), "q8", folder)


@pytest.fixture
def holders(tmp_path, pack_dir):
    with Holders(tmp_path, pack_dir) as opened:
        yield opened
