"""Waiting for the network without letting the core sleep. c/awake.c says when, and why."""

from lumabri.kernels.library import native


class _Awake:
    is_allowed = True  # This is the setting, for the whole process.

    def __enter__(self) -> None:
        if self.is_allowed:
            native.lib.lk_begin_wait()

    def __exit__(self, *_: object) -> None:
        if self.is_allowed:
            native.lib.lk_end_wait()


AWAKE = _Awake()
"""Any thread may wait in a `with` block of this."""
