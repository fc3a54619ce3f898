"""Damaged `Exec` and span messages, through the real services and into the real kernels.

Each is answered or refused with a reason, and in the same way by every instruction set: else a
stranger's rows could make an honest peer fail an audit.
"""

import copy
from contextlib import closing, suppress
from unittest import mock

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from lumabri import kernels
from lumabri.bitset import Bitset
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import ExpertCall, Feed
from lumabri.errors import LumabriError
from lumabri.kernels.library import native
from lumabri.peer.compute.batcher import Batcher
from lumabri.peer.compute.conversations import ConversationStore
from lumabri.peer.compute.expert_service import ExpertService
from lumabri.peer.compute.ram_pool import CallRam
from lumabri.peer.compute.span_service import SpanService
from lumabri.rpc.expert_wire import Codec
from lumabri.rpc.span_wire import Boundary
from lumabri.swarm.spans.tape import end_to_end, part
from lumabri.v1.span_pb2 import SpanFeed, SpanFork, SpanReply, SpanRequest
from tests.fuzz.mutation import damage, overwritten, rounds, spliced
from tests.support.builds import load_builds
from tests.support.families import IDS, every_design

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on an overflow


class Context:
    def peer(self):
        return "ipv4:127.0.0.1:1"

    def invocation_metadata(self):
        return ()

    def send_initial_metadata(self, metadata):
        pass

    def is_active(self):
        return True


@pytest.fixture(scope="module")
def unanimous():
    """Runs a function on each build of the kernels, and returns the result that they all give."""
    libraries = load_builds(threads=2)

    def run(function, *arguments):
        results = []
        for library in libraries:
            with mock.patch.object(native, "lib", library):
                results.append(function(*arguments))
        assert all(result == results[0] for result in results)
        return results[0]

    return run


def damaged(dice, message):
    """Changed field by field, and sometimes on the wire too, as far as protobuf still reads it."""
    message = type(message).FromString(message.SerializeToString())
    for _ in range(dice.choice([1, 1, 2, 4])):
        damage(dice, message)
    if dice.random() < 0.1:
        with suppress(DecodeError):
            return type(message).FromString(
                spliced(dice, message.SerializeToString(deterministic=True))
            )
    return message


def transcript(method, requests):
    """The replies on one stream, and `None` if it ended in a refusal."""
    replies = []
    try:
        for reply in method(iter(copy.deepcopy(requests)), Context()):
            reply.queue_us = reply.compute_us = 0
            if isinstance(reply, SpanReply):
                reply.ClearField("inbox")
            replies.append(reply)
    except LumabriError:
        replies.append(None)
    return replies


def every_expert(pack):
    return dict.fromkeys(pack.experts.layers, Bitset.below(pack.experts.count))


@pytest.mark.parametrize(
    ("family", "quant"),
    [("olmoe", "q8"), ("olmoe", "q4"), ("olmoe", "f32"), ("gpt_oss", "q8"), ("kimi_k3", "q4")],
)
def test_exec(zoo, family, quant, unanimous, outcomes):
    pack = zoo.pack(family, quant)
    layout, shape = pack.experts, pack.experts.shape
    service = ExpertService(pack, {}, Batcher(LocalExperts(pack)), CallRam(10**9))
    service.held, codec = every_expert(pack), Codec(shape.width, shape.row_bytes)
    for dice in rounds(300, family, quant):
        random = np.random.default_rng(dice.getrandbits(32))
        size = dice.choice([1, 1, 2, 3, 17]), dice.choice([1, layout.top_k, 5])
        call = ExpertCall(
            dice.choice(layout.layers),
            shape.encode(random.standard_normal((size[0], shape.width), np.float32)),
            random.integers(-1, layout.count, size, np.int32),
            random.random(size, np.float32),
        )
        request = damaged(dice, codec.encode_call(call))
        [reply] = unanimous(transcript, service.ExecStream, [request])
        outcomes[reply is not None] += 1
        if reply is not None:
            rows = len(request.rows) // shape.row_bytes
            assert codec.decode_sums(reply, rows) is not None
            if (sums := codec.decode_sums(damaged(dice, reply), rows)) is not None:
                expected = sums.astype(np.float32) / np.float32(1 << 24)
                assert kernels.from_fixed(sums).tobytes() == expected.tobytes()


@every_design
def test_span(zoo, family, unanimous, outcomes):
    pack = zoo.pack(family)
    experts, ends, count = LocalExperts(pack), pack.ends(), pack.layer_count
    carries = [ends.embed(np.int32(IDS[:20]))]
    for layer in range(count):
        layers = LocalLayers(pack, experts, range(layer, layer + 1))
        carries.append(layers.run(carries[-1], [Feed(layers.open(), 20)]))
    boundaries = [Boundary(pack.family, layer) for layer in range(count + 1)]

    def rows_at(layer, *counts):
        """A conversation's first rows are sound at any position, since none points ahead."""
        return boundaries[layer].encode(end_to_end([part(carries[layer], 0, n) for n in counts]))

    def conversation(dice):
        """Sound requests that feed, rewind, fork and close."""
        first, lengths = dice.randrange(count), [0, 0, 0]
        end = dice.randint(first + 1, min(first + 2, count))
        for _ in range(3):
            request = SpanRequest(first_layer=first, end_layer=end)
            twin, source, closed = dice.sample(range(3), 3)
            if dice.random() < 0.4:
                lengths[twin] = max(lengths[source] - dice.randrange(3), 0)
                request.forks.append(
                    SpanFork(conversation=twin, source=source, length=lengths[twin])
                )
            if dice.random() < 0.2:
                request.closed.append(closed)
                lengths[closed] = 0
            for number in dice.sample(range(3), dice.randint(1, 2)):
                position = max(lengths[number] - dice.choice([0, 0, 1, 17]), 0)
                rows = dice.choice([1, 2, 20])
                request.feeds.append(SpanFeed(conversation=number, position=position, rows=rows))
                lengths[number] = position + rows
            request.carry.update(rows_at(first, *(feed.rows for feed in request.feeds)))
            yield request

    def logits(reply):
        with suppress(LumabriError):
            result = ends.logits(boundaries[count].decode(reply.carry, 2))
            return result.tobytes() if np.isfinite(result).all() else None

    budgets, nobody = (CallRam(0), ConversationStore(10**9, 600)), mock.Mock(link=lambda key: None)
    with closing(SpanService(pack, {}, Batcher(experts), *budgets, nobody)) as service:
        service.offer(Bitset.below(count), Bitset.below(count // 2))
        for dice in rounds(30, family):
            requests, victim = list(conversation(dice)), dice.randrange(3)
            if dice.random() < 0.5:  # only the carry reaches C, so it gets more than its share
                requests[victim].carry.update(_damaged_carry(dice, requests[victim].carry))
            else:
                requests[victim] = damaged(dice, requests[victim])
                requests[victim].ClearField("withdrawn")  # Its effect depends on when it arrives.
            replies = unanimous(transcript, service.Run, requests)
            assert None not in replies[:victim]
            outcomes[replies[-1] is not None] += 1
            unanimous(logits, SpanReply(carry=_damaged_carry(dice, rows_at(count, 2))))


def _damaged_carry(dice, carry):
    name = dice.choice(sorted(carry))
    return {**carry, name: overwritten(dice, carry[name])}
