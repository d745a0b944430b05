"""The built-in tools. `files(root)`, `shell(root)` and `web()` each return a list for `tools=`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.tools.filesystem import files
    from treadle.tools.internet import web
    from treadle.tools.terminal import shell

__all__ = ["files", "shell", "web"]

_MODULES = {"files": "filesystem", "shell": "terminal", "web": "internet"}


def __getattr__(name: str) -> object:
    # Every agent imports this package, and most use none of these.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
