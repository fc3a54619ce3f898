"""`Exec` itself, on a real donor, with requests that no chatter of ours would send."""

import struct
from contextlib import closing

import grpc
import numpy as np
import pytest

from lumabri.engine.run.experts import LocalExperts
from lumabri.limits import MAX_EXPERTS_PER_ROW, MAX_ROWS_PER_CALL
from lumabri.rpc.expert_wire import Codec, decode_fingerprint
from lumabri.v1.expert_pb2 import ExecRequest
from lumabri.v1.expert_pb2_grpc import ExpertStub
from tests.support.experts_suite import random_call
from tests.support.models import open_pack


@pytest.fixture
def pack(pack_dir):
    pack = open_pack(pack_dir)
    with closing(pack.store):
        yield pack


@pytest.fixture
def codec(pack):
    return Codec(pack.experts.shape.width, pack.experts.shape.row_bytes)


def stub_of(cast, donor):
    return ExpertStub(cast.chatter([donor]).contact(donor).executor.link.channel)


def refusal(call, request, **options):
    with pytest.raises(grpc.RpcError) as error:
        call(request, **options)
    return error.value.code(), error.value.details()


@pytest.mark.parametrize(
    ("gain", "packs", "field"),
    [(1, False, "sums_int32"), (1e6, False, "sums_int64"), (1e6, True, "sums_packed")],
)
def test_exec_gives_the_local_sums_in_the_narrowest_type(cast, pack, codec, gain, packs, field):
    call = random_call(pack, rows=5)
    call.gates[:] *= gain
    request = codec.encode_call(call)
    request.reads_packed_sums = packs
    reply, rpc = stub_of(cast, cast.whole).Exec.with_call(request)
    assert reply.WhichOneof("sums") == field
    assert (codec.decode_sums(reply, call.row_count) == LocalExperts(pack).start(call)()).all()
    assert reply.compute_us > 0
    assert decode_fingerprint(rpc.initial_metadata())["root"] == pack.store.root.hex()


def test_a_malformed_call_is_refused_by_its_cause_and_harms_nothing(cast, pack, codec):
    row, count = bytes(codec.row_bytes), pack.experts.count
    ones = pack.experts.shape.encode(np.ones((1, codec.width), np.float32)).tobytes()
    many, wide = MAX_ROWS_PER_CALL + 1, MAX_EXPERTS_PER_ROW + 1
    good = {"layer": 0, "rows": row, "experts": [0], "gates": [1]}
    faults = [
        ({"rows": b""}, "rows has 0 bytes"),
        ({"rows": row[1:]}, "bytes each"),
        ({"rows": row * many, "experts": [0] * many, "gates": [1] * many}, "send 1 to"),
        ({"experts": [], "gates": []}, "0 experts"),
        ({"gates": [1, 1]}, "2 gates"),
        ({"rows": row * 2, "experts": [0] * 3, "gates": [1] * 3}, "2 rows came with 3"),
        ({"experts": [0] * wide, "gates": [1] * wide}, f"{wide} experts"),
        ({"layer": pack.layer_count}, "layer"),
        ({"layer": 2**32 - 1}, "layer"),
        ({"experts": [count]}, "expert"),
        ({"experts": [2**31 - 1]}, "expert"),
        ({"experts": [-2]}, "expert"),
        ({"gates": [float("nan")]}, "finite"),
        ({"gates": [float("inf")]}, "finite"),
        ({"rows": struct.pack("<f", float("nan")) + row[4:]}, "finite"),
        ({"rows": ones, "gates": [1e38]}, "overflow"),
    ]
    stub = stub_of(cast, cast.whole)
    for fault, cause in faults:
        for call in (stub.Exec, lambda request: next(stub.ExecStream(iter([request])))):
            code, details = refusal(call, ExecRequest(**good | fault))
            assert code == grpc.StatusCode.INVALID_ARGUMENT, details
            assert cause in details
    assert stub.Exec(ExecRequest(**good)).sums_int32 == bytes(4 * codec.width)


def test_a_donor_runs_only_its_own_experts(cast, codec):
    request = ExecRequest(layer=0, rows=bytes(codec.row_bytes), experts=[0, 1], gates=[1, 1])
    code, details = refusal(stub_of(cast, cast.even).Exec, request)
    assert code == grpc.StatusCode.UNAVAILABLE
    assert "expert 1 of layer 0" in details


def test_the_executor_checks_the_fingerprint_too(cast, pack, codec):
    request = codec.encode_call(random_call(pack, rows=1))
    exec_ = stub_of(cast, cast.whole).Exec
    code, details = refusal(exec_, request, metadata=[("lumabri-numerics", "0")])
    assert code == grpc.StatusCode.FAILED_PRECONDITION
    assert "numerics" in details
