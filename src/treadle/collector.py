"""Sparing Python's garbage collector from walking many objects that are all in use."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MANY_OBJECTS = 10_000

MANY_RUNS = 2_000
USUAL, RARE = 10, 1_000
"""The collector's third threshold, which spaces full collections: Python's own, and that for many runs."""


@contextmanager
def paused() -> Iterator[None]:
    """Around a large import, which makes no garbage but so many objects that it sets off many collections."""
    if collecting := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if collecting:
            # Moves the new objects to the oldest generation unexamined, unless the program froze its own.
            if gc.get_count()[0] > MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


class _LiveRuns:
    """Makes full collections rare while thousands of runs are live. Each would stall them all, for nothing.

    A threshold that the program has set is left alone.
    """

    def __init__(self) -> None:
        self._runs: set[int] = set()  # Not a count, which threads would need a lock for.
        self._raised = False

    def add(self, run: object) -> None:
        self._runs.add(id(run))
        if len(self._runs) >= MANY_RUNS and _change_threshold(USUAL, RARE):
            self._raised = True

    def discard(self, run: object) -> None:
        self._runs.discard(id(run))
        if self._raised and len(self._runs) < MANY_RUNS // 2:
            self._raised = False
            _change_threshold(RARE, USUAL)


def _change_threshold(old: int, new: int) -> bool:
    young, middle, full = gc.get_threshold()
    if full == old:
        gc.set_threshold(young, middle, new)
    return full == old


live_runs = _LiveRuns()
