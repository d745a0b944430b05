"""Ollama's own chat API. Unlike its Chat Completions, it takes a window, and can refuse to cut a prompt.

A request is written and adjusted as Chat Completions, and translated when it is sent.
"""

from __future__ import annotations

import re
from typing import Any

from yarl import URL

from treadle.core.errors import ConfigError, ModelError
from treadle.core.messages import Reply
from treadle.ports import Emit
from treadle.ports.price import Price
from treadle.providers import windows
from treadle.providers.chat import Chat, ChatReader
from treadle.providers.dialect import encode
from treadle.providers.reader import Json, Reader, decode
from treadle.providers.selfhosted import SelfHostedModel
from treadle.providers.settings import merge
from treadle.providers.windows import Served, field, tokens

REFUSES_TO_CUT = (0, 13)
"""From this version on, Ollama obeys `"truncate": false`."""

_OWN_FIELDS = ("model", "tools", "think", "format", "keep_alive", "truncate", "shift", "options")
_CHAT_FIELDS = ("stream_options", "tool_choice", "parallel_tool_calls", "user")  # It has no use for them.


class OllamaReader(ChatReader):
    """Reads either API."""

    def whole(self, body: Json) -> None:
        if "choices" in body:
            super().whole(body)
        else:
            self.event(body)

    def event(self, event: Json) -> None:
        if "done" not in event and "message" not in event:
            return super().event(event)
        message = event.get("message") or {}
        self.identify(None, event.get("model"))
        if thought := message.get("thinking"):
            self._field = "reasoning"
            self.think(thought)
        if content := message.get("content"):
            self.say(content)
        for call in message.get("tool_calls") or ():  # Each comes whole.
            self.call(call.get("id"), call["function"]["name"], call["function"].get("arguments") or {})
        if event.get("done"):
            counts = event.get("prompt_eval_count"), event.get("eval_count")
            self._usage = dict(zip(("prompt_tokens", "completion_tokens"), counts, strict=True))
            self.stop = "length" if event.get("done_reason") == "length" else "end"
            self.done()
        return None


class Ollama(Chat):
    reader = OllamaReader
    obeys_tool_choice = False


class OllamaModel(SelfHostedModel):
    """Falls back on Chat Completions where a gateway passes nothing else on."""

    dialect_class = Ollama
    _raise_window = "Set context_window=, or OLLAMA_CONTEXT_LENGTH where Ollama runs."

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key: str | None,
        window: int | None,
        price: Price | None,
        given: dict[str, Any],
    ) -> None:
        if (limit := given.get("num_predict") or field(given, "options", "num_predict")) and tokens(limit):
            given = {"max_tokens": limit} | given
        asked = given.get("num_ctx") or field(given, "options", "num_ctx")
        if asked is not None and not tokens(asked):
            raise ConfigError(f"num_ctx is a number of tokens, 1 or more, not {asked!r}.")
        super().__init__(name, base_url, api_key, asked or window, price, given)
        self._native = True
        self._reached: bool | None = None  # Whether Ollama's own API has ever answered. `None`: not known.
        self._num_ctx = self._given_window

    async def _running(self) -> Served | None:
        try:
            served = await windows.ollama(self._page, self.dialect.model)
        except ModelError:
            self._reached = bool(self._reached)
            raise
        self._reached = True
        return served

    async def _served(self) -> Served | None:
        model = self.dialect.model
        if not (self._native and (served := await self._running())):
            self._fall_back()
            return None
        shown = await self._page("/api/show", {"model": model})
        family = field(shown, "model_info", "general.architecture")
        trained = tokens(field(shown, "model_info", f"{family}.context_length"))
        own = re.search(r"^num_ctx\s+(\d{1,9})\s*$", str(field(shown, "parameters")), re.M)
        window = self._given_window or served.window or (int(own[1]) if own else None)
        if self._in_the_cloud() or field(shown, "remote_host"):
            window = self._given_window or trained
        elif window:
            # Sent with each request, or Ollama would reload a model that another client had loaded.
            window = self._num_ctx = min(window, trained or window)
        elif not (served.unloaded and await self._refuses_to_cut()):
            window = min(self._assumed_window(), trained or 1 << 31)
        if self._given_window:
            self._given_window = window
        abilities = field(shown, "capabilities")
        if isinstance(abilities, list):
            served = served._replace(takes_tools="tools" in abilities, takes_images="vision" in abilities)
        return served._replace(window=window)

    async def _refuses_to_cut(self) -> bool:
        version = re.findall(r"\d{1,9}", str(field(await self._page("/api/version"), "version")))
        return tuple(map(int, version)) >= REFUSES_TO_CUT

    def _fall_back(self) -> None:
        self._native = False
        if not self._window and not self._in_the_cloud():
            self._window = self._assumed_window()

    async def send(
        self, body: bytes, stream: bool, reader: Reader, emit: Emit | None, to: URL | None = None
    ) -> Reply:
        if not self._ask_at:  # Nobody has entered the model.
            await self._ask_if_due()
        if self._native and self._reached is False:
            await self._ask(loaded=False)  # Ollama may have come up since.
        if self._native and self._reached is False:
            # Ollama is down, or a gateway breaks off all but Chat Completions. A reply shows which.
            reply = await super().send(body, stream, reader, emit)
            if not self._reached:
                self._fall_back()
            return reply
        if self._native:
            native = encode(native_request(decode(body), self._num_ctx))
            try:
                return await super().send(native, stream, reader, emit, self._url("/api/chat"))
            except ModelError as error:
                if error.status not in (404, 405) or re.search(r"model .+ not found", str(error)):
                    raise self._advised(error) from None
                self._fall_back()
        return await super().send(body, stream, reader, emit)

    def _advised(self, error: ModelError) -> ModelError:
        said = str(error).rstrip(". ")
        if error.status == 404:
            error.args = (f"{said}. Get it with: ollama pull {self.dialect.model}",)
        elif error.kind == "overflow" and self._num_ctx:
            error.args = (f"{said} of {self._num_ctx:,} tokens. {self._raise_window}",)
        elif said.startswith("error parsing tool call"):
            error.feedback = f"Your last reply was rejected: {said[:1000]}\nCorrect it and try again."
        return error


def native_request(chat: Json, window: int | None) -> Json:
    """A Chat Completions request as `/api/chat` takes it. Settings that it does not name are options."""
    names: dict[str, str] = {}
    messages = [_message(message, names) for message in chat.pop("messages")]
    options: Json = {"num_ctx": window} if window else {}
    body = {"messages": messages, "stream": chat.pop("stream", False), "truncate": False, "shift": False}
    if form := chat.pop("response_format", None):
        body["format"] = field(form, "json_schema", "schema") or "json"
    if effort := chat.pop("reasoning_effort", None):
        body["think"] = effort if "gpt-oss" in chat["model"].lower() else effort != "none"
    limit = chat.pop("max_tokens", None) or chat.pop("max_completion_tokens", None)
    for name, value in chat.items():
        if name not in (*_OWN_FIELDS, *_CHAT_FIELDS):
            options[name] = value
    body = merge(body | {"options": options}, {name: chat[name] for name in _OWN_FIELDS if name in chat})
    if limit:  # A ceiling rests on it, whatever the user's options say.
        body["options"]["num_predict"] = limit
    return body


def _message(chat: Json, names: dict[str, str]) -> Json:
    """`names` gathers the tool of each call by its id, since Ollama's templates match results by name."""
    content = chat.get("content") or ""
    message = {"role": chat["role"], "content": content}
    if isinstance(content, list):
        message["content"] = "\n\n".join(part["text"] for part in content if part["type"] == "text")
        message["images"] = [_image(part["image_url"]["url"]) for part in content if "image_url" in part]
    if thinking := chat.get("reasoning"):
        message["thinking"] = thinking
    for call in chat.get("tool_calls", ()):
        name = names[call["id"]] = call["function"]["name"]
        function = {"name": name, "arguments": decode(call["function"]["arguments"].encode())}
        message.setdefault("tool_calls", []).append({"id": call["id"], "function": function})
    if id := chat.get("tool_call_id"):
        message |= {"tool_call_id": id, "tool_name": names.get(id, "")}
    return message


def _image(url: str) -> str:
    if not url.startswith("data:"):
        raise ModelError(f"Ollama takes an image's bytes, and does not fetch {url}", "bad_request")
    return url.partition(",")[2]
