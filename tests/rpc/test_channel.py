import pytest

from lumabri.v1.tracker_pb2 import LocateRequest
from lumabri.v1.tracker_pb2_grpc import TrackerStub


@pytest.mark.parametrize("fields", [{}, {"token": "secret"}], ids=["open", "private"])
def test_a_call_on_a_closed_link_is_an_error_and_no_crash(nodes, fields):
    link = nodes.link(nodes.tracker(**fields), **fields)
    early = TrackerStub(link.channel)
    link.close()
    for stub in (early, TrackerStub(link.channel)):
        with pytest.raises(ValueError, match="closed"):
            stub.Locate(LocateRequest())
