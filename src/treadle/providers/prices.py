"""Prices and context windows: as the user gives them, or from the genai-prices catalogue."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from treadle import collector
from treadle.core.errors import ConfigError
from treadle.ports.price import Price


def as_price(value: Any) -> Price | None:
    if value is None or isinstance(value, Price):
        return value
    with suppress(TypeError, AttributeError):
        if value == 0:
            return Price(0, 0)
        if isinstance(value, Mapping):
            return Price(**{name.removesuffix("_mtok"): rate for name, rate in value.items()})
        if isinstance(value, list | tuple) and len(value) <= 4:
            return Price(*value)
    raise ConfigError(
        "price is dollars per million tokens: (input, output), or a dict or Price with input, output and "
        f"optionally cache_read and cache_write, not {value!r}."
    )


@lru_cache(maxsize=256)
def look_up(
    model: str, catalogue: str, url: str = "", long_cache: bool = False
) -> tuple[Price | None, int | None]:
    """A model's price and window, at the service that `url` belongs to or else at `catalogue`. Offline."""
    if not catalogue:
        return None, None
    with collector.paused():
        from genai_prices.data_snapshot import get_snapshot

        snapshot = get_snapshot()
    if url:
        with suppress(LookupError):
            catalogue = snapshot.find_provider(None, None, url).id
    try:
        _, entry = snapshot.find_provider_model(model, None, catalogue, None)
    except LookupError:
        return None, None
    # Some prices change with the hour. A ceiling must hold at the dearest.
    now = datetime.now(UTC)
    hourly = [_convert(vars(entry.get_prices(now.replace(hour=hour))), long_cache) for hour in range(24)]
    return max(hourly, key=lambda price: price.output if price else 0), entry.context_window


def _convert(rates: dict[str, Any], long_cache: bool) -> Price | None:
    if rates.get("input_mtok") is None and any(rates.values()):
        return None  # It is not priced by the token.
    write = (long_cache and rates.get("cache_write_1h_mtok")) or rates.get("cache_write_mtok")
    columns = [
        rates.get("input_mtok") or 0,
        rates.get("output_mtok") or 0,
        rates.get("cache_read_mtok"),
        write,
    ]

    def above(tokens: int) -> list[Any]:
        return [None if rate is None else _rate_above(rate, tokens) for rate in columns]

    starts = sorted({tier.start for rate in columns for tier in getattr(rate, "tiers", ())})
    tiers = tuple((start, Price(*above(start))) for start in starts)
    return replace(Price(*above(-1)), tiers=tiers, request=float(rates.get("requests_kcount") or 0) / 1000)


def _rate_above(rate: Any, tokens: int) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= tokens]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
