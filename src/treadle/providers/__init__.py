"""Models by name. A protocol's code, and the HTTP client, are imported when a model needs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle import collector
from treadle.core.errors import ConfigError
from treadle.ports import Provider
from treadle.ports.price import Price
from treadle.providers.prices import as_price
from treadle.providers.services import SERVICES
from treadle.runtime.slots import Slots

if TYPE_CHECKING:
    from treadle.providers.http import HttpModel

__all__ = ["default_model", "load_model"]


def load_model(
    string: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    context_window: int | None = None,
    price: Price | Sequence[float] | Mapping[str, float] | None = None,
    concurrency: int | None = None,
    **settings: Any,
) -> Provider:
    """The model that a string such as `"openai:gpt-6.1-terra"` names. Loading it sends nothing.

    Args:
        base_url: Where the server is, if not at the prefix's usual address.
        api_key: By default, from the prefix's usual variable. A missing key fails the first reply.
        context_window: Tokens of input that the model takes. By default, looked up by name, or asked of
            a self-hosted server. Ollama is told to load the model with it.
        price: A `Price`, its fields as a dict, or dollars per million `(input, output)` tokens. By
            default, looked up by name.
        concurrency: The most requests in flight at once, over all runs, loops and threads.
        settings: `max_tokens`, `temperature`, `top_p`, `stop`, `seed`, `reasoning_effort`, `headers`,
            `timeout`, `retries` and `stream`. Any other is sent as a field of the request.

    Raises:
        ConfigError: The string or a setting cannot be used.
    """
    if not isinstance(string, str):
        raise ConfigError(f"A model is named by a string such as 'openai:gpt-6.1-terra', not {string!r}.")
    string = string.strip()
    prefix, _, model = string.partition(":")
    if context_window is not None and (not isinstance(context_window, int) or context_window < 1):
        raise ConfigError(f"context_window is a number of tokens, 1 or more, not {context_window!r}.")
    rates = as_price(price)
    slots = None if concurrency is None else Slots(concurrency)
    provider: Provider

    if prefix == "local":
        if base_url or api_key:
            raise ConfigError("A local model has no base_url or api_key. For a server, use openai-chat:NAME.")
        local = import_module("treadle.providers.local").LocalModel
        provider = local(model or None, context_window=context_window, price=rates, **settings)
    elif prefix not in SERVICES and prefix != "litellm":
        raise ConfigError(_unknown(string, prefix))
    elif not model:
        raise ConfigError(f"{string!r} names no model. Write {prefix}:NAME.")
    elif prefix == "litellm":
        from treadle.providers.litellm import LiteLLMModel

        provider = LiteLLMModel(string, base_url, api_key, context_window, rates, settings)
    else:
        kind = _http_class(prefix, model, base_url, context_window)
        provider = kind(string, base_url, api_key, context_window, rates, settings)
    provider.slots = slots or provider.slots
    return provider


def _http_class(prefix: str, model: str, base_url: str | None, window: int | None) -> type[HttpModel]:
    with collector.paused():
        from treadle.providers import endpoint
        from treadle.providers.http import HttpModel
        from treadle.providers.markup import may_write_markup

    service = SERVICES[prefix]
    if prefix == "ollama":
        from treadle.providers.ollama import OllamaModel

        return OllamaModel
    # People also point OpenAI's and Anthropic's prefixes at a server of their own.
    unknown = window is None and prefix in ("openai", "openai-chat", "anthropic") and may_write_markup(model)
    if service.self_hosted or (unknown and not endpoint.is_hosted(endpoint.base_url(service, base_url))):
        from treadle.providers.selfhosted import SelfHostedModel

        return SelfHostedModel
    return HttpModel


def default_model() -> tuple[str, str] | None:
    """A model of the first provider whose key is set, and the name of that variable."""
    for prefix, service in SERVICES.items():
        if service.default and (variable := service.key_variable()):
            return f"{prefix}:{service.default}", variable
    return None


def _unknown(string: str, prefix: str) -> str:
    from difflib import get_close_matches

    prefixes = [*SERVICES, "litellm", "local"]
    guess = get_close_matches(prefix.lower().partition("/")[0], prefixes, 1, 0.75)
    hint = f" Did you mean {guess[0]}:?" if guess else ""
    return (
        f"Unknown model {string!r}.{hint} Write PREFIX:NAME, with one of the prefixes {', '.join(prefixes)}."
    )
