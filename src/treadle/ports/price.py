"""What tokens cost."""

from __future__ import annotations

import math

from msgspec import Struct

from treadle.core.errors import ConfigError
from treadle.core.usage import Usage


class Price(Struct, frozen=True):
    """Dollars per million tokens. Cache reads and writes cost what input does unless given.

    Each of `tiers` is `(tokens, price)`, in rising order: a request with more input than `tokens` pays
    that price for everything. `request` is dollars for each request, on top.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    tiers: tuple[tuple[int, Price], ...] = ()
    request: float = 0.0

    def __post_init__(self) -> None:
        for rate in (self.input, self.output, self.cache_read or 0, self.cache_write or 0, self.request):
            if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
                raise ConfigError(f"A price is dollars per million tokens, zero or more, not {rate!r}.")

    def cost(self, usage: Usage) -> float:
        """Dollars for one request."""
        rates = self
        for start, tier in self.tiers:
            if usage.input_tokens > start:
                rates = tier
        plain = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        millionths = (
            plain * rates.input
            + usage.cached_tokens * (rates.input if rates.cache_read is None else rates.cache_read)
            + usage.cache_write_tokens * (rates.input if rates.cache_write is None else rates.cache_write)
            + usage.output_tokens * rates.output
        )
        return millionths / 1e6 + self.request

    def worst(self, input_tokens: int) -> tuple[float, float]:
        """The most that one input and one output token can cost, in a request of up to this size."""
        rates = max(self.input, self.cache_read or 0, self.cache_write or 0) / 1e6, self.output / 1e6
        for start, tier in self.tiers:
            if input_tokens > start:
                per_input, per_output = tier.worst(0)
                rates = max(rates[0], per_input), max(rates[1], per_output)
        return rates
