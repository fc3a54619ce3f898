"""Checks of peers' results, run in the background so that a distant auditor costs no speed.

The price is that a wrong result is found after it was used. That is why it taints every state,
and why a reply is not finished until `confirm` returns.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lumabri.errors import Tainted

_WORKERS = 4
_BACKLOG = 16


class Audits:
    """Any thread may call any method."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_WORKERS, thread_name_prefix="audit")
        self._changed = threading.Condition()
        self._open: set[Future[Any]] = set()  # results, given or to come, that await their check
        self._disputed = False
        self._findings: list[str] = []
        self._reported = 0

    def start(self, result: Future[Any], check: Callable[[], None]) -> None:
        """Run `check` once `result` has arrived. Waits if the checks have fallen far behind."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._due()) < _BACKLOG)
            self._open.add(result)
        result.add_done_callback(lambda _: self._submit(result, check))

    def dispute(self) -> None:
        """For a check that saw a mismatch: hold the reply while it finds out who is wrong."""
        self._disputed = True

    def taint(self, finding: str) -> None:
        """For a check that cannot vouch for the results given so far."""
        with self._changed:
            self._disputed = True
            self._findings.append(finding)

    def halt_if_disputed(self) -> None:
        """Like `confirm`, but returns at once unless a check has seen a mismatch."""
        if self._disputed:
            self.confirm()

    def confirm(self) -> None:
        """Wait for the checks of the results given so far, and raise `Tainted` if one failed."""
        with self._changed:
            known, due = self._reported, self._due()
            self._changed.wait_for(lambda: self._open.isdisjoint(due))
            if self._disputed:
                # Later results are as doubtful. Their findings must not stop the next reply.
                self._changed.wait_for(lambda: not self._due())
                self._disputed = False
            self._reported = len(self._findings)
            if findings := self._findings[known:]:
                raise Tainted("; ".join(dict.fromkeys(findings)))

    def close(self) -> None:
        self._pool.shutdown()

    def _due(self) -> set[Future[Any]]:
        return {result for result in self._open if result.done()}

    def _submit(self, result: Future[Any], check: Callable[[], None]) -> None:
        if result.cancelled() or result.exception():
            self._end(result)
        else:
            self._pool.submit(self._run, result, check)

    def _run(self, result: Future[Any], check: Callable[[], None]) -> None:
        try:
            check()
        except Exception as error:
            self.taint(f"an audit could not be finished ({error}); send the message again")
        finally:
            self._end(result)

    def _end(self, result: Future[Any]) -> None:
        with self._changed:
            self._open.discard(result)
            self._changed.notify_all()
