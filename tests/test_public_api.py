"""The names, signatures, commands and flags that programs rely on, against the list in public_api.txt.

`python -m tests.test_public_api` writes the list anew.
"""

import ast
import inspect
from importlib import import_module
from pathlib import Path

import pytest

import treadle
from tests.docs import surface
from treadle.cli.app import app

PINNED = Path(__file__).with_name("public_api.txt")
UPDATE = "python -m tests.test_public_api"


def declared(name, value):
    awaited = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
    return f"{name}{surface.signature(value) if value else ''}{' async' * awaited}"


def library():
    seen = {}
    for module, name, value in surface.exports():
        path = f"{module}.{name}"
        if (first := seen.setdefault(id(value), path)) != path:
            yield f"{path} is {first}"
            continue
        yield declared(path, value)
        if inspect.isclass(value):
            builtin = [base for base in value.__mro__[1:-1] if base.__module__ == "builtins"]
            for base in (*surface.public_bases(value), *builtin):
                if base not in (Exception, BaseException):
                    yield f"{path} extends {base.__name__}"
            if issubclass(value, treadle.Event) and value is not treadle.Event:
                yield f"{path} has the type {value.__struct_config__.tag}"
            for member, method in surface.members(value).items():
                yield declared(f"{path}.{member}", method)
    yield f"treadle.Limits() is {treadle.Limits()}"


def commands(command=app, path="treadle"):
    yield f"$ {path}"
    place, usual = 0, app.default_parameter
    arguments = command.default_command and command.assemble_argument_collection(default_parameter=usual)
    for argument in arguments or ():
        if not argument.parse or argument.children:
            continue
        traits = f"{' required' * argument.required}{' flag' * argument.is_flag()}"
        if argument.field_info.is_positional:
            place += 1
            yield f"$ {path} argument {place} is {argument.field_info.name}{traits}"
        for name in (*argument.names, *(argument.parameter.env_var or ())):
            if not argument.field_info.is_positional_only:
                yield f"$ {path} {name}{traits}"
    for name in command:
        if not name.startswith("-"):
            yield from commands(command[name], f"{path} {name}")
        elif command is app:
            yield f"$ {path} {name}"


def current():
    return [*library(), *commands(), f"$ {app.help_epilogue}"]


def complaint(pinned, lines):
    """What to tell whoever changed the API, or nothing."""
    gone = [f"- {line}" for line in pinned if line not in lines]
    new = [f"+ {line}" for line in lines if line not in pinned]
    if gone:
        advice = f"This changes the public API, and may break programs. Undo it, or run {UPDATE}"
    else:
        advice = f"This adds to the public API. Make it private, or document it and run {UPDATE}"
    return "\n".join([advice, *gone, *new]) if gone or new else ""


def test_the_public_api_is_as_pinned():
    if text := complaint(PINNED.read_text("utf-8").splitlines(), current()):
        pytest.fail(text, pytrace=False)


@pytest.mark.parametrize(
    ("owner", "name", "value", "expected"),
    [
        (treadle.Journal, "get", lambda self, run_id: None, "may break programs"),
        (treadle.Journal.get, "__defaults__", ("latest",), '+ treadle.Journal.get(id="latest") async'),
        (treadle, "__all__", treadle.__all__[1:], f"- treadle.{treadle.__all__[0]}"),
        (treadle.Run, "cost", 0, "adds to the public API"),
    ],
)
def test_a_change_is_noticed(owner, name, value, expected, monkeypatch):
    before = current()
    monkeypatch.setattr(owner, name, value, raising=False)
    assert expected in complaint(before, current())


@pytest.mark.parametrize("module", ["treadle", "treadle.observe", "treadle.tools"])
def test_a_type_checker_sees_the_names_that_are_imported_late(module):
    module = import_module(module)
    body = ast.parse(inspect.getsource(module)).body
    [block] = [each for each in body if ast.unparse(each).startswith("if TYPE_CHECKING:")]
    assert sorted(name.name for line in block.body for name in line.names) == sorted(module.__all__)


if __name__ == "__main__":
    PINNED.write_text("\n".join([*current(), ""]), "utf-8")
