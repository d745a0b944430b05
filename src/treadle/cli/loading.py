"""A user's own Python: an agent by name, and the tools of a file."""

from __future__ import annotations

import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import treadle
from treadle.cli import screen
from treadle.core.errors import ConfigError


def load_agent(reference: str) -> treadle.Agent[Any]:
    """The `Agent` that `module:name` or `file.py:name` names."""
    agent = load_object(reference)
    if not isinstance(agent, treadle.Agent):
        raise ConfigError(f"{reference} is a {type(agent).__name__}. Name a treadle.Agent.")
    return agent


def load_object(reference: str) -> Any:
    """What `module:name` or `file.py:name` names. A module is looked for in the current folder first."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ConfigError(f"{reference!r} names nothing. Write module:name, as in app:agent.")
    if source.endswith(".py"):
        module = _execute(Path(source))
    else:
        with _importing(source, Path.cwd()):
            module = importlib.import_module(source)
    if not hasattr(module, name):
        agents = [key for key, value in vars(module).items() if isinstance(value, treadle.Agent)]
        raise ConfigError(f"{source} has no {name!r}. Its agents: {', '.join(agents) or 'none'}.")
    return getattr(module, name)


def load_tools(path: str) -> list[Any]:
    """The public functions that a file defines, or else what its `__all__` lists."""
    module = _execute(Path(path))
    names = vars(module)
    if "__all__" in names:
        if missing := [name for name in names["__all__"] if name not in names]:
            raise ConfigError(f"The __all__ of {path} lists {missing[0]!r}, which the file does not define.")
        found = [value for name in names["__all__"] if not inspect.isclass(value := names[name])]
    else:
        found = [value for name, value in names.items() if name[0] != "_" and _defined_in(module, value)]
    if not found:
        raise ConfigError(f"{path} defines no public function. Write each tool as a def at its top level.")
    return list({id(each): each for each in found}.values())


def _defined_in(module: ModuleType, value: Any) -> bool:
    if isinstance(value, treadle.Tool):  # One that is made here may wrap a function from anywhere.
        home = getattr(value.function, "__module__", None)
        other = sys.modules.get(home or "", module)
        return other is module or not any(each is value for each in vars(other).values())
    wraps_function = (
        callable(value) and not inspect.isclass(value) and inspect.isfunction(inspect.unwrap(value))
    )
    return wraps_function and value.__module__ == module.__name__


def _execute(path: Path) -> ModuleType:
    # Under a name of its own, so that a file called json.py or tools.py displaces no other module.
    module = ModuleType(f"treadle_file_{len(sys.modules)}")
    module.__file__ = str(path := path.expanduser().absolute())
    sys.modules[module.__name__] = module
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Name a Python file.") from None
    if b"\0" in source:
        raise ConfigError(f"{path} is not UTF-8 text. Name a Python file, saved as UTF-8.")
    with _importing(str(path), path.parent):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _importing(what: str, folder: Path) -> Iterator[None]:
    screen.stdout()
    sys.path.insert(0, str(folder))
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [
            frame for frame in frames if frame.name == "<module>" and frame.filename.startswith(str(folder))
        ]
        where = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
        raise ConfigError(f"Cannot load {what}: {type(error).__name__}: {error}{where}") from None
    finally:
        # From now on it comes last, so that a file which a model writes there cannot stand in for a library.
        sys.path = [entry for entry in sys.path if entry != str(folder)] + [str(folder)]
