"""`LUMABRI_RAM_GB` against what the kernel counts, for real processes under crowds of callers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed
from lumabri.engine.state_size import StateSize
from lumabri.limits import MIB
from lumabri.rpc.expert_wire import Codec
from lumabri.trust.version import read_versions
from lumabri.v1.expert_pb2_grpc import ExpertStub
from lumabri.v1.maintainer_pb2 import ReadRangeRequest
from lumabri.v1.maintainer_pb2_grpc import MaintainerStub
from lumabri.v1.span_pb2 import SpanFeed, SpanRequest
from lumabri.v1.span_pb2_grpc import SpanStub
from tests.support.experts_suite import random_call
from tests.support.footprint import peak_bytes
from tests.support.models import open_pack
from tests.support.span_stream import Stream

pytestmark = pytest.mark.system

RAM_BYTES, CALLERS, WIDTH, LAYERS = 50_000_000, 48, 512, 8
PLAINTEXT = {"LUMABRI_ENCRYPT": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A position's state is 32 KB, and a layer's dense weights are 2.3 MB."""
    folder = tmp_path_factory.mktemp("deep")
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": LAYERS}
    write_fixture(folder / "checkpoint", "qwen3_moe", **sizes, **heads, mlp_only_layers=[])
    return ensure_pack(str(folder / "checkpoint"), "q8", folder, out=folder / "pack")


class LentRam(ExitStack):
    """A server, and how much RAM it has taken since it was ready."""

    def __init__(self, swarm, *flags):
        super().__init__()
        self.server = swarm.serve(*flags, env=PLAINTEXT | {"LUMABRI_RAM_GB": RAM_BYTES / 1e9})
        self._process = psutil.Process(self.server.process.pid)
        maps = self._process.memory_maps()
        weights_bytes = sum(m.rss for m in maps if "experts-" in m.path or "dense-" in m.path)
        self._at_rest_bytes = self._process.memory_info().rss - weights_bytes
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # This resets the peak.

    def peak_bytes(self):
        return peak_bytes(self._process.pid) - self._at_rest_bytes

    def anonymous_bytes(self):
        memory = self._process.memory_info()
        return memory.rss - memory.shared

    def connect(self, service="executor"):
        """Each connection from this machine counts as a source of its own."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        address = self.server.facts[service]
        return self.enter_context(grpc.insecure_channel(address, options))

    def stream(self, channel=None):
        return self.enter_context(closing(Stream(SpanStub(channel or self.connect()))))


@pytest.fixture
def donor(swarm, model):
    origin = swarm.serve("--model", model, "--no-exec", env=PLAINTEXT)
    with LentRam(swarm, "--join", origin.address, "--layers", "0-1") as donor:
        yield donor


def feeds_and_outputs(model, span, rows, count):
    pack = open_pack(model)
    layers, hidden = LocalLayers(pack, LocalExperts(pack), span), np.random.default_rng(0)
    state, pairs = layers.open(), []
    for _ in range(count):
        carry = {"hidden": hidden.standard_normal((rows, WIDTH), np.float32)}
        request = SpanRequest(
            first_layer=span.start,
            end_layer=span.stop,
            feeds=[SpanFeed(position=state.length, rows=rows)],
            carry={"hidden": carry["hidden"].tobytes()},
        )
        pairs.append((request, layers.run(carry, [Feed(state, rows)])["hidden"].tobytes()))
    return pairs


def unless_refused(work):
    """Whether each caller's work was done. The only way to fail is to be refused."""

    def attempt(_):
        try:
            work()
        except grpc.RpcError as refusal:
            if refusal.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            return False
        return True

    with ThreadPoolExecutor(CALLERS) as threads:
        return list(threads.map(attempt, range(CALLERS)))


def test_a_crowd_of_conversations_stays_within_the_setting_and_some_finish(donor, model):
    pairs, caches = feeds_and_outputs(model, range(2), 64, 8), StateSize(open_pack(model)).caches
    assert CALLERS * sum(cache.most_bytes(512) for cache in caches(range(2))) > 4 * RAM_BYTES

    def converse():
        stream = donor.stream()
        for request, output in pairs:
            assert stream.call(request).carry["hidden"] == output

    assert set(unless_refused(converse)) == {True, False}
    assert donor.peak_bytes() < RAM_BYTES


def test_a_crowd_of_long_prompts_stays_within_the_setting(donor, model):
    pack = open_pack(model)
    call, codec = random_call(pack, 512, seed=0), Codec(WIDTH, pack.experts.shape.row_bytes)
    request, sums = codec.encode_call(call), LocalExperts(pack).start(call)()

    def ask():
        stub = ExpertStub(donor.connect())
        for _ in range(3):
            assert np.array_equal(codec.decode_sums(stub.Exec(request), 512), sums)

    assert any(unless_refused(ask))
    # gRPC takes in a whole request before the executor can see it, and refuse it.
    assert donor.peak_bytes() < RAM_BYTES + CALLERS * request.ByteSize()


def test_idle_streams_keep_nothing_of_their_last_call(donor, model):
    [(request, output)], channel = feeds_and_outputs(model, range(1), 512, 1), donor.connect()
    donor.stream(channel).call(request)
    before = donor.anonymous_bytes()
    for _ in range(CALLERS):
        assert donor.stream(channel).call(request).carry["hidden"] == output
    assert donor.anonymous_bytes() - before < CALLERS * len(output) / 2


def test_an_origin_checks_any_span_of_a_model_that_is_larger_than_its_ram(swarm, tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128}
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 14}
    write_fixture(tmp_path / "checkpoint", "qwen3_moe", **sizes, **heads, mlp_only_layers=[])
    model = ensure_pack(str(tmp_path / "checkpoint"), "f32", tmp_path, out=tmp_path / "pack")
    assert sum(open_pack(model).dense_extent(layer).size for layer in range(14)) > RAM_BYTES
    with LentRam(swarm, "--model", model) as origin:
        for span in (range(14), range(5, 13), range(13, 14)):
            stream, pairs = origin.stream(), feeds_and_outputs(model, span, 32, 2)
            for request, _ in pairs:
                stream.send(request)
            for _, output in pairs:
                assert next(stream.replies).carry["hidden"] == output
        assert origin.peak_bytes() < RAM_BYTES


def test_a_crowd_of_downloads_that_nobody_reads_stays_within_the_setting(swarm, tmp_path):
    data = np.random.default_rng(0).bytes(16 * MIB)
    (tmp_path / "files").mkdir()
    (tmp_path / "files/weights").write_bytes(data)
    with LentRam(swarm, "--model", tmp_path / "files", "--as-files") as origin:
        [version] = read_versions(origin.server.home / "signed_versions")
        request = ReadRangeRequest(root=version.root, file="weights", size=len(data))
        stubs = [MaintainerStub(origin.connect("maintainer")) for _ in range(CALLERS)]
        downloads = [stub.ReadRange(request) for stub in stubs]
        firsts = [next(download).data for download in downloads]
        for first, download in list(zip(firsts, downloads, strict=True))[:: CALLERS - 1]:
            assert first + b"".join(chunk.data for chunk in download) == data
        assert origin.peak_bytes() < RAM_BYTES
