"""The public API, read from the code: each exported name with its members and signatures."""

import inspect
import json
import re
import typing
from importlib import import_module
from inspect import Parameter

import msgspec

import treadle

MODULES = [
    "treadle",
    "treadle.evals",
    "treadle.events",
    "treadle.guards",
    "treadle.journals",
    "treadle.journals.export",
    "treadle.memory",
    "treadle.observe",
    "treadle.observe.report",
    "treadle.ports",
    "treadle.serve",
    "treadle.temporal",
    "treadle.testing",
    "treadle.tools",
    "treadle.tools.sandbox",
]
WITHOUT_ALL = {"treadle.tools.sandbox": ["available"]}
# Without an underscore only because another part of treadle uses them. `Name()` is a constructor.
INTERNAL = {
    *("AgentSpec()", "Context()", "Handle()", "Model()", "Run()", "Stream()", "Toolset()"),
    *("Comparison()", "Report()", "Result()", "Budget.__aenter__"),
    *("Budget.stored", "Compaction.reader", "Journal.claim", "Memory.hook", "Memory.tools", "Price.worst"),
    *("Provider.slots", "Tool.spec", "save"),
    *("IMAGE_TOKENS", "Lease", "Ledger", "Reservation", "RunStatus", "Store"),
    *(f"Budget.{name}" for name in ("available", "hold", "release", "reserve", "settle")),
    *(f"AgentSpec.{name}" for name in ("all_tools", "filters", "holder", "key", "peers")),
    *(f"AgentSpec.{name}" for name in ("instructions_for", "nonblocking", "overriding", "require_prices")),
}
PROTOCOLS = {"__aenter__", "__aiter__", "__enter__", "__call__", "__add__"}


def exports():
    """Each module's public names, as (module, name, value)."""
    for module in map(import_module, MODULES):
        for name in sorted(set(WITHOUT_ALL.get(module.__name__) or module.__all__) - INTERNAL):
            value = getattr(module, name)
            if module.__name__ != "treadle.ports" or name not in treadle.__all__:
                yield module.__name__, name, value


def public_bases(kind):
    exported = {id(value) for _, _, value in exports()}
    return [base for base in kind.__mro__[1:] if id(base) in exported]


def members(kind):
    """What a class adds to its public bases: a function for each method, and `None` for each attribute."""
    found, inherited = {}, public_bases(kind)
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("treadle.") and owner not in inherited:
            found |= dict.fromkeys([*inspect.get_annotations(owner), *vars(owner), *_assigned(owner)])
    for base in inherited:
        found = {name: None for name in found if not hasattr(base, name)}
    return {
        name: value if inspect.isroutine(value := getattr(kind, name, None)) and callable(value) else None
        for name in sorted(found)
        if (name in PROTOCOLS or not name.startswith("_")) and f"{kind.__name__}.{name}" not in INTERNAL
    }


def _assigned(kind):
    targets = re.findall(r"^ +(self\.[\w., ]+)(?::.+)? = ", inspect.getsource(kind), re.M)
    return re.findall(r"self\.(\w+)", " ".join(targets))


def parameters(value):
    """With `**options` spelt out, and without types, whose text differs between versions of Python."""
    if typing.get_origin(value) or f"{value.__name__}()" in INTERNAL or inspect.ismodule(value):
        return None
    if inspect.isclass(value) and issubclass(value, Exception) and "__init__" not in vars(value):
        return None
    fields = msgspec.structs.fields(value) if isinstance(value, type(msgspec.Struct)) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    found = []
    for name, given in inspect.signature(value).parameters.items():
        if options := re.fullmatch(r"Unpack\[(\w+)\]", str(given.annotation)):
            names = value.__globals__[options[1]].__annotations__
            found += [Parameter(name, Parameter.KEYWORD_ONLY, default=_Text("...")) for name in names]
        elif name != "self" and f"{value.__name__}.{name}" not in INTERNAL:
            default = given.empty if given.default is given.empty else _shown(made.get(name, given.default))
            found.append(Parameter(name, given.kind, default=default))
    return found


def signature(value):
    return "" if (found := parameters(value)) is None else str(inspect.Signature(found))


class _Text(str):
    __repr__ = str.__str__


def _shown(default):
    if inspect.isclass(default):
        return _Text(default.__name__)
    if type(default).__module__.startswith("treadle.") and default == type(default)():
        return _Text(f"{type(default).__name__}()")
    if type(default) is object:  # A sentinel.
        return _Text("...")
    return _Text(json.dumps(default) if isinstance(default, str) else repr(default))
