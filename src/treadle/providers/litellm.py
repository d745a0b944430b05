"""Every other provider, through LiteLLM, which speaks Chat Completions on their behalf."""

from __future__ import annotations

import os
import re
from contextlib import aclosing, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from multidict import CIMultiDict
from yarl import URL

from treadle.core.errors import ModelError
from treadle.core.messages import Reply
from treadle.lazy import extra
from treadle.ports import Emit
from treadle.ports.price import Price
from treadle.providers import endpoint, prices
from treadle.providers.chat import Chat
from treadle.providers.failures import failure
from treadle.providers.hosted import MAX_REPLY_BYTES, HostedModel, pass_on, too_large
from treadle.providers.reader import Reader, decode
from treadle.providers.settings import Settings

_SECRET_NAME = re.compile(r"(api_key|secret|access_key|token)$", re.I)


@cache
def _litellm() -> Any:
    for table in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS"):  # Or it would fetch them from GitHub.
        os.environ.setdefault(f"LITELLM_LOCAL_{table}", "True")
    with extra("litellm"):
        module: Any = import_module("litellm")
    module.suppress_debug_info = True  # It prints advice to stdout.
    return module


class LiteLLMModel(HostedModel):
    """Settings that treadle does not know are arguments of `litellm.acompletion`."""

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key: str | None,
        window: int | None,
        price: Price | None,
        given: dict[str, Any],
    ) -> None:
        if find_spec("litellm") is None:
            _litellm()
        settings = Settings({key: value for key, value in given.items() if key != "extra_body"})
        super().__init__(Chat(name, "litellm", settings), settings, window, price)
        options = {"api_base": base_url, "api_key": api_key, "extra_body": given.get("extra_body")}
        self._options = {key: value for key, value in options.items() if value}
        if settings.headers:
            self._options["extra_headers"] = settings.headers
        for key, value in (*os.environ.items(), *given.items(), *self._options.items()):
            if _SECRET_NAME.search(key) and isinstance(value, str):
                self.conceal(value)
        for secret in endpoint.secrets(URL(base_url or "")):
            self.conceal(secret)

    def load(self) -> None:
        _litellm()
        super().load()

    def look_up(self) -> tuple[Price | None, int | None]:
        price, window = prices.look_up(self.dialect.model, "litellm")
        with suppress(Exception):  # It raises a plain Exception for a model that it does not know.
            info = _litellm().get_model_info(self.dialect.model)
            window = window or info["max_input_tokens"]
            if price is None and info["input_cost_per_token"]:
                names = ("input_cost_per_token", "output_cost_per_token")
                caching = ("cache_read_input_token_cost", "cache_creation_input_token_cost")
                price = Price(*(info.get(name) and info[name] * 1e6 for name in names + caching))
        return price, window

    async def send(self, body: bytes, stream: bool, reader: Reader, emit: Emit | None) -> Reply:
        # The engine retries, and must know of every attempt.
        arguments = {"timeout": self.silence(stream), "num_retries": 0, "max_retries": 0} | self._options
        response = await _translated(_litellm().acompletion(**decode(body) | arguments), sent=False)
        if not stream:
            reader.whole(response.model_dump())
            pass_on(reader, emit)
            return reader.reply()
        size = 0
        async with aclosing(response):
            while (chunk := await _translated(anext(response, None), sent=True)) is not None:
                data = chunk.model_dump_json(exclude_none=True).encode()
                if (size := size + len(data)) > MAX_REPLY_BYTES:
                    raise too_large()
                reader.read_event(data)
                pass_on(reader, emit)
        # LiteLLM makes up an ending for a stream that had none.
        if not (response.received_finish_reason or response.intermittent_finish_reason):
            raise ModelError("The reply broke off before its end.")
        return reader.reply()


async def _translated(step: Any, sent: bool) -> Any:
    try:
        return await step
    except Exception as cause:
        status = getattr(cause, "status_code", None)
        headers = getattr(cause, "litellm_response_headers", None) or {}
        message = str(getattr(cause, "message", cause)).partition("Traceback (most")[0]
        if type(cause).__name__ == "ContextWindowExceededError":
            raise ModelError(message, "overflow", status=status) from None
        body = {
            "message": message,
            "code": getattr(cause, "code", None),
            "details": getattr(cause, "body", None),
        }
        error = failure(body, status if isinstance(status, int) else None, CIMultiDict(headers.items()))
        error.request_id = getattr(cause, "request_id", None)
        # LiteLLM gives a broken connection a status too, so only a refusal is known to be free.
        error.free = not sent and error.kind != "server"
        raise error from None
