"""Checking a function that the user passes."""

import inspect
from typing import Any

from treadle.core.errors import ConfigError


def require_function(given: Any, preamble: str, *names: str) -> None:
    """Refuse now what could not be called with these arguments in the middle of a run."""
    try:
        inspect.signature(given).bind(*names)
    except ValueError:
        pass  # A built-in, whose signature is not known.
    except TypeError:
        name = getattr(given, "__name__", "")
        shown = f"{name}{inspect.signature(given)}" if callable(given) else repr(given)
        raise ConfigError(f"{preamble} a function of ({', '.join(names)}), not {shown}.") from None
