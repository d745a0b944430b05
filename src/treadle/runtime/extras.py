"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.core.errors import ConfigError


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Around the imports of an extra: turns a missing package into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs the {name!r} extra ({error.name} is missing): pip install 'treadle[{name}]'"
        ) from None
