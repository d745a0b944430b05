"""The agent loop that cannot run away and cannot lose work."""

from importlib import import_module
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from treadle.agent import Agent
    from treadle.budget import Budget
    from treadle.core.errors import (
        ConfigError,
        JournalError,
        LimitReached,
        ModelError,
        NoOutput,
        RunBusy,
        RunEnded,
        RunNotFound,
        ToolError,
        TreadleError,
    )
    from treadle.core.events import Event
    from treadle.core.messages import Assistant, File, Image, Reply, Request, ToolCall, ToolResult, User
    from treadle.core.run import Run, RunFailed
    from treadle.core.usage import Usage
    from treadle.handle import Handle
    from treadle.journals import Journal
    from treadle.memory import Memory
    from treadle.minimal import run_agent
    from treadle.ports import Context, Hook, Limits, Model, Provider, Say, Stop, Tool
    from treadle.ports.price import Price
    from treadle.providers import load_model
    from treadle.stream import Stream
    from treadle.tools.function import tool
    from treadle.tools.mcp import MCP

# Each name is imported on first use, so that a program pays only for what it needs.
_MODULES = {
    "agent": "Agent",
    "budget": "Budget",
    "core.errors": "ConfigError JournalError LimitReached ModelError NoOutput RunBusy RunEnded RunNotFound "
    "ToolError TreadleError",
    "core.events": "Event",
    "core.messages": "Assistant File Image Reply Request ToolCall ToolResult User",
    "core.run": "Run RunFailed",
    "core.usage": "Usage",
    "handle": "Handle",
    "journals": "Journal",
    "memory": "Memory",
    "minimal": "run_agent",
    "ports": "Context Hook Limits Model Provider Say Stop Tool",
    "ports.price": "Price",
    "providers": "load_model",
    "stream": "Stream",
    "tools.function": "tool",
    "tools.mcp": "MCP",
}

__all__ = [
    "MCP", "Agent", "Assistant", "Budget", "ConfigError", "Context", "Event", "File", "Handle", "Hook",
    "Image", "Journal", "JournalError", "LimitReached", "Limits", "Memory", "Model", "ModelError", "NoOutput",
    "Price", "Provider", "Reply", "Request", "Run", "RunBusy", "RunEnded", "RunFailed", "RunNotFound", "Say",
    "Stop", "Stream", "Tool", "ToolCall", "ToolError", "ToolResult", "TreadleError", "Usage", "User",
    "load_model", "run_agent", "tool",
]  # fmt: skip

if not TYPE_CHECKING:  # A type checker should still catch a misspelt name.
    _public_name, __dir__, _ = lazy_loader.attach(
        __name__, submod_attrs={module: names.split() for module, names in _MODULES.items()}
    )

    def __getattr__(name: str) -> object:
        if name in ("evals", "events", "guards", "observe", "ports", "serve", "temporal", "testing", "tools"):
            return import_module(f"treadle.{name}")
        if name == "__version__":
            return import_module("importlib.metadata").version("treadle")
        with import_module("treadle.collector").paused():
            return globals().setdefault(name, _public_name(name))
