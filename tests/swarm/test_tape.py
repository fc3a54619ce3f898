import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lumabri.swarm.spans.tape import Tape


@given(st.integers(0, 40), st.lists(st.integers(-40, 40).filter(bool), max_size=12), st.data())
def test_a_tape_is_a_list_of_rows_that_never_changes(first, steps, data):
    versions, counter = [(Tape(first, first), [])], 0
    for step in steps:
        tape, rows = versions[-1]
        if step > 0:
            new = list(range(counter, counter := counter + step))
            versions.append((tape.extended({"x": np.array(new)}), rows + new))
        else:
            kept = max(len(rows) + step, 0)
            versions.append((tape.cut(first + kept), rows[:kept]))
    for tape, rows in versions:
        assert (tape.first, tape.end) == (first, first + len(rows))
        if rows:
            start = data.draw(st.integers(0, len(rows) - 1))
            stop = data.draw(st.integers(start + 1, len(rows)))
            assert tape.read(first + start, first + stop)["x"].tolist() == rows[start:stop]
