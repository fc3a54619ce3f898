import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lumabri import kernels
from lumabri.errors import BadInput, LumabriError
from lumabri.kernels import Format, Matrix, library
from lumabri.kernels.answers import KNOWN_ANSWERS
from lumabri.kernels.tiles import tile

X = np.random.default_rng(0).standard_normal((200, 200), np.float32)


@pytest.fixture(autouse=True)
def _restore_the_default():
    yield
    kernels.configure()


def test_every_build_gives_the_known_answers(isa):
    assert kernels.describe().isa == isa
    assert library.known_answers(library.native.lib) == KNOWN_ANSWERS


def test_a_build_that_fails_is_not_used(monkeypatch, caplog):
    real, results = library.known_answers, iter([{}])
    monkeypatch.setattr(library, "known_answers", lambda lib: next(results, real(lib)))
    fastest, second, *_ = kernels.runnable_isas()
    kernels.configure()
    assert kernels.describe().isa == second
    assert f"not using the {fastest} kernels" in caplog.text

    results = iter([{}])
    with pytest.raises(LumabriError, match="known-answer test"):
        kernels.configure(fastest)


def test_an_unknown_instruction_set_lists_the_known():
    with pytest.raises(BadInput, match=r"LUMABRI_ISA.*scalar"):
        kernels.configure("mmx")


def test_another_librarys_rounding_mode_changes_nothing():
    matrix = Matrix(Format.Q8, 200, 200, tile(Format.Q8, X))
    expected, libm = matrix(X), ctypes.CDLL("libm.so.6")
    toward_zero = 0xC00 if os.uname().machine == "x86_64" else 0xC00000
    try:
        assert libm.fesetround(toward_zero) == 0
        assert matrix(X).tobytes() == expected.tobytes()
    finally:
        libm.fesetround(0)


def test_threads_and_concurrent_callers_change_nothing():
    matrix = Matrix(Format.Q8, 200, 200, tile(Format.Q8, X))
    kernels.configure(threads=1)
    expected = matrix(X[:3]).tobytes()
    for threads in (2, 5):
        kernels.configure(threads=threads)
        with ThreadPoolExecutor(4) as callers:
            assert set(callers.map(lambda _: matrix(X[:3]).tobytes(), range(500))) == {expected}
