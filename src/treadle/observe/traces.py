"""Switching OpenTelemetry on and off."""

from __future__ import annotations

import os
import warnings
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

from treadle.core.errors import ConfigError
from treadle.engine.runner import Observer, observers
from treadle.lazy import extra

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_active: Observer | None = None


def instrument(
    endpoint: str | None = None, *, provider: TracerProvider | None = None, content: bool = False
) -> Tracing:
    """Give every run from now on spans for its agents, model requests and tool calls.

    They go to the `endpoint` or `provider` named here, or else to the process's own tracer provider, or
    else to `OTEL_EXPORTER_OTLP_ENDPOINT`. A second call replaces the first.

    Args:
        endpoint: The URL of a collector that takes OTLP over HTTP, such as `"http://localhost:4318"`.
        content: Whether spans hold messages, instructions, arguments, results and the text of errors.
    """
    global _active
    with extra("otel"):
        from treadle.observe.spans import Spans

    if endpoint is not None and provider is not None:
        raise ConfigError("Give an endpoint or a provider, not both. A provider has its own exporter.")
    if provider is not None and not hasattr(provider, "get_tracer"):
        raise ConfigError(f"provider must be a TracerProvider, not a {type(provider).__name__}.")
    if not isinstance(content, bool):
        raise ConfigError(f"content is True or False, not {content!r}.")
    provider = provider or _provider(endpoint)
    tracer = provider.get_tracer("treadle", version("treadle"))
    _stop(_active)
    _active = lambda id, tree: Spans(tracer, id, tree, content)  # noqa: E731
    observers.append(_active)
    return Tracing(provider, _active)


class Tracing:
    """What `instrument` returns. A program may ignore it: spans that still wait are sent at exit."""

    def __init__(self, provider: TracerProvider, observer: Observer) -> None:
        self._provider, self._observer = provider, observer

    def close(self) -> None:
        """Trace no further runs, and send the spans that wait."""
        _stop(self._observer)
        if flush := getattr(self._provider, "force_flush", None):
            flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()


def _stop(observer: Observer | None) -> None:
    if observer in observers:
        observers.remove(observer)


def _provider(endpoint: str | None) -> TracerProvider:
    from opentelemetry import trace

    current = trace.get_tracer_provider()
    unset = isinstance(current, trace.ProxyTracerProvider)
    if endpoint is not None or (unset and any(map(os.environ.get, _ENDPOINTS))):
        current = _exporting(None if endpoint is None else _traces_url(endpoint))
        if unset:  # So that the spans of a tool's own code arrive too.
            trace.set_tracer_provider(current)
    elif unset:
        warnings.warn(
            "Spans go nowhere until a tracer provider is set. To send them to a collector, give "
            f"instrument() its URL, or set {_ENDPOINTS[1]}.",
            stacklevel=3,
        )
    return current


@cache
def _exporting(url: str | None) -> TracerProvider:
    with extra("otel"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    return provider


def _traces_url(endpoint: object) -> str:
    try:
        url = urlsplit(endpoint.strip() if isinstance(endpoint, str) else "")
    except ValueError:
        url = urlsplit("")
    if url.scheme not in ("http", "https") or not url.hostname:  # Not echoed: it may hold a password.
        raise ConfigError(
            "endpoint must be a URL such as 'http://localhost:4318'. For a TracerProvider, use provider=."
        )
    path = url.path.rstrip("/")
    return url._replace(path=path if path.endswith("/traces") else f"{path}/v1/traces").geturl()
