"""What every verb shows on standard error while it works: bars and one-line notices."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lumabri.errors import without_tokens
from lumabri.terminal import Bars, inert


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: whatever holds the screen swaps `sys.stderr` to print above itself.
        print(inert(without_tokens(record.getMessage())), file=sys.stderr)


@contextmanager
def show_progress(*, plain: bool = False) -> Iterator[Bars]:
    """Yield a `Progress`, and meanwhile print warnings, unless a log already does."""
    logger, printer = logging.getLogger("lumabri"), _WarningPrinter(logging.WARNING)
    if not logger.hasHandlers():
        logger.addHandler(printer)
    try:
        with Bars(plain=plain) as bars:
            yield bars
    finally:
        logger.removeHandler(printer)
