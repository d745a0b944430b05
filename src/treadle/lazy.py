"""Work that would slow every start, put off until it is needed: imports and regular expressions."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, AnyStr, cast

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


class _LazyPattern:
    def __init__(self, pattern: Any, flags: int) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(re.compile(self.pattern, self._flags), name))
        return value


def regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """`re.compile`, on first use. Use the result's methods: the functions of `re` do not take it."""
    return cast("re.Pattern[AnyStr]", _LazyPattern(pattern, flags))
