"""Imports that are put off until they are needed: of optional dependencies, and of large ones."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.core.errors import ConfigError

MANY_OBJECTS = 10_000


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Around the imports of an extra: turns a missing package into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs the {name!r} extra ({error.name} is missing): pip install 'treadle[{name}]'"
        ) from None


@contextmanager
def without_gc() -> Iterator[None]:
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
