import pytest

from lumabri.chat.report import checks
from lumabri.telemetry import Counts


@pytest.mark.parametrize(
    ("counts", "words"),
    [
        (Counts(rows_sent=9), "no checks"),
        (Counts(rows_checked=9), "checked"),
        (Counts(rows_checked=999, rows_unchecked=1), "sampled, the rest taken on trust"),
        (Counts(rows_unchecked=9), "taken on trust"),
        (Counts(lies=1), "checked, 1 wrong result caught and replaced"),
    ],
)
def test_a_reply_is_called_checked_only_if_every_result_was(counts, words):
    assert checks(counts) == words
