"""A TCP delay line on loopback: distance, and a thin link, between a client and a server."""

import asyncio
import multiprocessing
import selectors
import threading
from contextlib import closing, contextmanager, suppress

import psutil

_CHUNK_BYTES = 64 << 10
_CHUNKS_IN_FLIGHT = 256
_MAX_OVERSLEEP_S = 0.0003


class _Wire:
    """One direction of the link. All connections share its bandwidth."""

    def __init__(self, bits_s):
        self.bits_s = bits_s
        self.free_at = 0.0
        self.carried_bytes = 0

    def sent_at(self, now, size_bytes):
        self.carried_bytes += size_bytes
        if self.bits_s:
            now = self.free_at = max(now, self.free_at) + 8 * size_bytes / self.bits_s
        return now


class DelayLine:
    """Forwards `port` to `target`, adding `rtt_s` to each round trip.

    `target` and `rtt_s` may be set at any time. "Up" is from the client to the target.
    Connections that the processes in `near` open have `near_rtt_s` instead, if that is set.
    """

    def __init__(self, target=None, rtt_s=0.0, up_bits_s=None, down_bits_s=None, port=0):
        self.target = target
        self.rtt_s = rtt_s
        self.near, self.near_rtt_s = [], None
        self.up, self.down = _Wire(up_bits_s), _Wire(down_bits_s)
        self._oversleep_s = 0.0
        self._connections = set()  # the loop holds its tasks only weakly
        # epoll rounds a timeout up to a whole millisecond, which would double a short delay.
        self._loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._connect, "127.0.0.1", port)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _stop(self):
        self._server.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _connect(self, from_client, to_client):
        self._connections.add(task := asyncio.current_task())
        task.add_done_callback(self._connections.discard)
        is_near = self._is_near(to_client.get_extra_info("peername")[1])
        with closing(to_client), suppress(OSError, ExceptionGroup, asyncio.CancelledError):
            from_target, to_target = await asyncio.open_connection(*self.target)
            with closing(to_target):
                async with asyncio.TaskGroup() as group:
                    for reader, writer, wire in (
                        (from_client, to_target, self.up),
                        (from_target, to_client, self.down),
                    ):
                        in_flight = asyncio.Queue(_CHUNKS_IN_FLIGHT)
                        group.create_task(self._take(reader, wire, in_flight, is_near))
                        group.create_task(self._deliver(in_flight, writer))

    def _is_near(self, port):
        sockets = (each for pid in self.near for each in psutil.Process(pid).net_connections())
        return any(each.laddr.port == port for each in sockets)

    async def _take(self, reader, wire, in_flight, is_near):
        chunk = True
        while chunk:
            chunk = await reader.read(_CHUNK_BYTES)
            sent_at = wire.sent_at(self._loop.time(), len(chunk))
            rtt_s = self.near_rtt_s if is_near and self.near_rtt_s else self.rtt_s
            await in_flight.put((sent_at + rtt_s / 2, chunk))

    async def _deliver(self, in_flight, writer):
        while True:
            due_at, chunk = await in_flight.get()
            await self._sleep_until(due_at)
            if not chunk:
                return writer.write_eof()
            writer.write(chunk)
            await writer.drain()

    async def _sleep_until(self, due_at):
        """Waking takes time, so aim early by as much as recent sleeps have overrun."""
        aimed_at = due_at - self._oversleep_s
        if (left_s := aimed_at - self._loop.time()) > 0:
            await asyncio.sleep(left_s)
            overrun_s = min(self._loop.time() - aimed_at, _MAX_OVERSLEEP_S)
            self._oversleep_s += (overrun_s - self._oversleep_s) / 8


@contextmanager
def delay_process(target, rtt_s):
    """Yields the port of a line in a process of its own, where it waits for nobody's GIL."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_serve, args=(target, rtt_s, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        ours.close()
        process.join()


def _serve(target, rtt_s, pipe):
    with DelayLine(target, rtt_s) as line, suppress(EOFError):
        pipe.send(line.port)
        pipe.recv()
