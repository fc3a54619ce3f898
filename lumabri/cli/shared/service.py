"""What a long-running server owes its operator: a log, metrics and a clean stop."""

import logging
import signal
import sys
from types import FrameType

from prometheus_client import start_http_server

from lumabri.errors import BadInput, without_tokens
from lumabri.rpc.address import Address
from lumabri.terminal import inert

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Lines(logging.Formatter):
    """A message may quote a peer, so it stays one inert line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return inert(without_tokens(super().formatMessage(record))).replace("\n", " ")


def start_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("lumabri")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def stop_on_signals() -> None:
    """The first signal unwinds the main thread, and exits with 0. A second one does not wait."""

    def stop(number: int, frame: FrameType | None) -> None:
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        sys.exit(0)

    for each in _STOP_SIGNALS:
        signal.signal(each, stop)


def export_metrics(where: str) -> Address:
    """Serve Prometheus metrics at `PORT` on loopback, or at `HOST:PORT`."""
    if where.isdecimal() and int(where) < 65536:
        address = Address("127.0.0.1", int(where))
    else:
        address = Address.parse(where, default_port=0)
    try:
        server, _ = start_http_server(address.port, address.host)
    except OSError as error:
        raise BadInput(
            f"cannot serve metrics on {address}: {error.strerror}; choose another --metrics"
        ) from None
    return Address(address.host, server.server_port)
