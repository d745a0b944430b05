"""Logs, traces and reports. All of them only read events."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.observe import report
    from treadle.observe.traces import instrument

__all__ = ["instrument", "report"]

if not TYPE_CHECKING:  # On first use, since every Agent imports this package for its logs.

    def __getattr__(name: str) -> Any:
        if name == "instrument":
            return import_module("treadle.observe.traces").instrument
        if name == "report":
            return import_module("treadle.observe.report")
        raise AttributeError(f"module 'treadle.observe' has no attribute {name!r}")
