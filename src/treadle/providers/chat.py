"""OpenAI's Chat Completions, with the ways in which compatible servers depart from it."""

from __future__ import annotations

import re
from typing import Any

from treadle.core.errors import ModelError
from treadle.core.messages import (
    Assistant,
    File,
    Image,
    Request,
    StopReason,
    ToolCall,
    ToolResult,
    ToolSpec,
    User,
)
from treadle.core.text import clean
from treadle.core.usage import Usage
from treadle.providers import schemas, templates
from treadle.providers.adjustments import Adjustment
from treadle.providers.bounds import thinking_within
from treadle.providers.call_pieces import CallPieces
from treadle.providers.dialect import (
    EMPTY,
    THINKING_TOKENS,
    UNSIGNED,
    Dialect,
    call_name,
    encode,
    file_fields,
    image_url,
    media,
    said,
)
from treadle.providers.markup import may_write_markup
from treadle.providers.profiles import Profile
from treadle.providers.reader import Json, Reader, as_count, checked, count, decode
from treadle.providers.settings import Settings, merge

_STOPS: dict[str, StopReason] = {
    **dict.fromkeys(("length", "model_length", "max_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "refusal"),
}
_FAILED = ("error", "abort", "cancelled", "timeout", "insufficient_system_resource", "network_error")


class ChatReader(Reader):
    serves_open_models = True

    def __init__(self, dialect: Dialect, request: Request, live: bool) -> None:
        super().__init__(dialect, request, live)
        self._calls: list[CallPieces] = []
        self._by_index: dict[Any, CallPieces] = {}
        self._usage: Json = {}
        self._field = ""  # The name under which reasoning came.
        self._native: Json = {}
        self._refused = False

    def whole(self, body: Json) -> None:
        if not (choices := body.get("choices")):
            raise ModelError("The reply has no choices.")
        message = choices[0]["message"]
        self._calls += map(CallPieces.of, message.get("tool_calls") or ())
        self._usage = body.get("usage") or {}
        self.identify(body.get("id"), body.get("model"))
        self._choice(choices[0], message)
        self.done()

    def event(self, event: Json) -> None:
        self._usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or self._usage
        if not self.id:
            self.identify(event.get("id"), event.get("model"))
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._choice(choice, delta := choice.get("delta") or {})
                for call in delta.get("tool_calls") or ():
                    self._add_piece(call.get("index"), CallPieces.of(call))

    def done(self) -> None:
        self.closed, self.stop = True, self.stop or "end"

    def _choice(self, choice: Json, delta: Json) -> None:
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            self._field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
            self.think(thought)
        if content := delta.get("content"):
            self._content(content)
        if refusal := delta.get("refusal"):
            self._refused = True
            self.say(refusal)
        for detail in delta.get("reasoning_details") or ():
            self._detail("reasoning_details", detail)
            if not thought and detail.get("text"):
                self.think(detail["text"])
        for block in delta.get("thinking_blocks") or ():
            self._detail("thinking_blocks", block)
        if extra := delta.get("extra_content"):
            self._native["extra_content"] = extra
        if reason := checked(choice).get("finish_reason"):
            if (reason := str(reason).lower()) in _FAILED:
                raise ModelError(f"The model stopped with {reason!r}.")
            self.stop = _STOPS.get(reason, self.stop or "end")

    def _content(self, content: str | list[Json]) -> None:
        if isinstance(content, str):
            return self.say(content)
        for part in content:
            if part["type"] == "text":
                self.say(part["text"])
            elif part["type"] == "thinking":
                self._field = "content"
                self.think("".join(item.get("text", "") for item in part["thinking"]))
                if part.get("signature"):
                    self._native["signature"] = part["signature"]
        return None

    def _add_piece(self, index: Any, piece: CallPieces) -> None:
        call = self._by_index.get(index)
        if call is None or call.precedes(index, piece, self._offers):
            self._calls.append(call := piece)
        else:
            call.extend(piece)
        self._by_index[index] = self._by_index[None] = call

    def _offers(self, name: str) -> bool:
        return any(spec.name == name for spec in self.request.tools)

    def _detail(self, field: str, detail: Json) -> None:
        """OpenRouter and LiteLLM stream a block of reasoning in pieces, and then its signature."""
        details = self._native.setdefault(field, [])
        last = details[-1] if details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        text = detail.get("text") or detail.get("thinking")
        if not details or not same or "data" in detail or (last.get("signature") and text):
            details.append(detail)
            return
        if text and detail.get("signature") and text == (last.get("text") or last.get("thinking")):
            last.clear()  # The signature came with the whole text again.
        for name, value in detail.items():
            if value or name not in last:
                joined = name in ("text", "summary", "thinking") and last.get(name)
                last[name] = last[name] + value if joined else value

    def finish(self) -> tuple[Usage, Any]:
        cut, native = self.stop == "length", self._native
        for pieces in self._calls:
            if self.add(pieces.call(self._offers), cut, pieces.arguments) and pieces.extra:
                native.setdefault("calls", {})[str(len(self.calls) - 1)] = pieces.extra
        for made in self.calls:  # This server made these ids, so it gets them back as they are.
            if made.id and not self.dialect.takes(made.id):
                native.setdefault("ids", []).append(made.id)
        if self._field:
            native["reasoning"] = self._field
        if self._refused:
            self.stop = "refusal"
        needed = self.calls or "signature" in native or self.dialect.service == "deepseek"
        return _usage(self._usage), native if needed else None


def _usage(usage: Json) -> Usage:
    details = usage.get("prompt_tokens_details") or {}
    cached = (
        details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens")
    )
    written = details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens")
    prompt, output = as_count(usage.get("prompt_tokens")), as_count(usage.get("completion_tokens"))
    # xAI and Gemini leave reasoning out of the completion, but not out of the total.
    if prompt and (total := usage.get("total_tokens")):
        output = max(output, as_count(total) - prompt)
    return Usage(
        input_tokens=prompt,
        cached_tokens=as_count(cached) if cached else 0,
        cache_write_tokens=as_count(written) if written else 0,
        output_tokens=output,
    )


class Chat(Dialect):
    reader = ChatReader
    flat = True
    obeys_tool_choice = True

    def __init__(self, name: str, service: str, settings: Settings) -> None:
        super().__init__(name, service, settings)
        self._openai = service == "openai-chat" and bool(re.match(r"(ft:)?(gpt-\d|o\d|chatgpt)", self.model))
        newer = self._openai or service == "cerebras" or settings.limit_name == "max_completion_tokens"
        self._limit_name = "max_completion_tokens" if newer else "max_tokens"
        direct = service == "openai-chat"  # Routers see to these two themselves.
        self._signs = direct and bool(re.match(r"(google/|models/)?gemini-(?![12]\b)", self.model))
        self._reasons = service == "deepseek" or (direct and self.model.startswith(("kimi-", "deepseek-")))
        self._keeps_tags = "minimax" in self.model.lower()  # It works worse without its earlier thinking.
        # llama.cpp ignores a choice by name, and LM Studio refuses it.
        self._forces_by_name = not (
            service in ("openai-chat", "llamacpp", "lmstudio") and may_write_markup(self.model)
        )
        self._claude = "claude" in self.model
        self._budgeted = self._claude and self.profile.budgeted
        budget = THINKING_TOKENS.get(str(self.fields.get("reasoning_effort")))
        if budget and self._budgeted and service == "litellm":  # Its own choice takes no heed of the limit.
            del self.fields["reasoning_effort"]
            self.fields.setdefault("thinking", {"type": "enabled", "budget_tokens": budget})
        if service == "mistral" and "seed" in self.fields:
            self.fields["random_seed"] = self.fields.pop("seed")
        if service == "openrouter" and self.model.startswith("anthropic/"):
            self.fields.setdefault("cache_control", {"type": "ephemeral"})

    def path(self, base: str, stream: bool) -> str:
        return base.removesuffix("/chat/completions") + "/chat/completions"

    def body(self, request: Request, limit: int | None, stream: bool) -> Json:
        body: Json = {"model": self.model, "messages": self._messages(request)}
        if self.profile.alternating_roles or not self.profile.takes_tools:
            body["messages"] = self._for_template(decode(encode(body["messages"])), request)
        if request.tools:
            body |= self._offer(request)
        # Elsewhere than at OpenAI a schema binds the whole reply, so that no call could be made.
        may_bind = request.output_schema is not None and (self._openai or not request.tools)
        if may_bind and (form := self.answer_format(request.output_schema)):
            body["response_format"] = form
        if stream:
            body["stream"] = True
            if self.service != "mistral":
                body["stream_options"] = {"include_usage": True}
        if fields := self.fields_for(request):
            body = merge(body, fields)
        if "tools" in body and request.tool_choice == "none":
            body["tool_choice"] = "none"
        elif "tools" not in body:
            body = merge(body, {"tool_choice": None, "parallel_tool_calls": None})
        if limit:
            body[self._limit_name] = limit
        if self._claude:
            self._fit_thinking(body, request, limit)
        return body

    def adjustment(self, refusal: str, profile: Profile, request: Request) -> Adjustment | None:
        return templates.adjustment(refusal, profile, request) if may_write_markup(self.model) else None

    def _for_template(self, messages: list[Json], request: Request) -> list[Json]:
        if not self.profile.takes_tools:
            messages = templates.tools_as_text(
                messages, request.tools if request.tool_choice != "none" else ()
            )
            if messages and messages[0]["role"] == "system" and not self.profile.system_prompt:
                messages[0]["role"] = "user"
        return templates.alternating(messages)

    def _offer(self, request: Request) -> Json:
        """The tools, and the choice among them."""
        offer: Json = {"tools": self.tools(request.tools)} if self.profile.takes_tools else {}
        if request.tool_choice == "auto":
            return offer
        if offer and self.obeys_tool_choice:
            return offer | self._choice(request)
        if request.tool_choice == "none":
            return {}
        if self.profile.answer_schema and (schema := templates.forced_call(request)):
            form = {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}
            return offer | {"response_format": form}
        self.warn("cannot be forced to call these tools, so it is left to choose.")
        return offer

    def _choice(self, request: Request) -> Json:
        if (choice := request.tool_choice) in ("none", "required"):
            return {"tool_choice": choice}
        if self._forces_by_name:
            return {"tool_choice": {"type": "function", "function": {"name": choice}}}
        only = [spec for spec in request.tools if spec.name == choice]
        return {"tool_choice": "required", "tools": self.tools(only or request.tools)}

    def _fit_thinking(self, body: Json, request: Request, limit: int | None) -> None:
        """Claude's rules for a thinking budget hold behind OpenRouter and LiteLLM too."""
        for field, name in (
            ("thinking", "budget_tokens"),
            ("reasoning", "max_tokens"),
            ("reasoning_effort", ""),
        ):
            given = body.get(field)
            budget = count(given, name) if isinstance(given, dict) else 0
            if not (budget or (given and self._budgeted)):
                continue
            if not self.can_think(request.messages, limit):
                del body[field]
            elif limit and budget:
                body[field] = body[field] | {name: thinking_within(budget, limit)}

    def _messages(self, request: Request) -> list[Any]:
        messages: list[Any] = []
        if request.instructions:
            messages.append({"role": "system", "content": clean(request.instructions)})
        # Mistral refuses a user's message straight after a result.
        bridge = [templates.BRIDGE] if self.service == "mistral" else []
        transcript = self.transcript(request.messages)
        if not (bridge or transcript.images):
            return messages + transcript.joined
        images: list[Any] = []
        after_result = False
        for piece in transcript.pieces:
            if piece.role == "tool":
                images += piece.later
                after_result = True
            elif after_result and piece.items:
                if images or piece.role == "user":
                    messages += bridge
                if images:
                    messages.append({"role": "user", "content": images})
                    images = []
                after_result = False
            messages += piece.items
        return [*messages, *bridge, {"role": "user", "content": images}] if images else messages

    def user(self, message: User) -> list[Json]:
        text, parts = said(message), media(message)
        return [{"role": "user", "content": self._parts(text, *parts) if parts else text}]

    def assistant(self, message: Assistant) -> list[Json]:
        if not message.tool_calls and not message.text.strip():
            return []
        item: Json = {"role": "assistant"}
        if message.text or not self._openai:  # Some chat templates fail without content.
            item["content"] = message.text
        if message.tool_calls:
            item["tool_calls"] = [self._call(call, message) for call in message.tool_calls]
        if self._keeps_tags and message.tool_calls and message.reasoning and not message.native:
            item["content"] = f"<think>\n{message.reasoning}\n</think>\n\n{message.text}"
        if (native := self.own(message)) or self._signs or self._reasons:
            self._add_native(item, message, native or {})
        return [item]

    def _add_native(self, item: Json, message: Assistant, native: Json) -> None:
        """The turn's reasoning and signatures, or stand-ins where the server insists on them."""
        for position, call in enumerate(item.get("tool_calls", ())):
            if extra := native.get("calls", {}).get(str(position)):
                call["extra_content"] = extra
        if message.tool_calls and self._signs and not native:
            item["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": UNSIGNED}}
        if (field := native.get("reasoning")) == "content":
            thinking = {"type": "thinking", "thinking": self._parts(message.reasoning)}
            if "signature" in native:
                thinking["signature"] = native["signature"]
            item["content"] = [thinking, *self._parts(message.text)]
        elif field:
            item[field] = message.reasoning
        elif self._reasons:  # DeepSeek and Kimi want it on every turn, and Kimi not empty.
            item["reasoning_content"] = " "
        item |= {
            n: native[n] for n in ("reasoning_details", "extra_content", "thinking_blocks") if n in native
        }

    def _call(self, call: ToolCall, turn: Assistant) -> Json:
        function = {"name": call_name(call.name), "arguments": encode(call.arguments).decode()}
        return {"id": self._id(call.id, turn), "type": "function", "function": function}

    def takes(self, id: str) -> bool:
        if self.service == "mistral":
            return len(id) == 9 and id.isascii() and id.isalnum()
        return 0 < len(id) <= 40 and "\n" not in id

    def _id(self, id: str, turn: Assistant) -> str:
        kept = self.takes(id) or (turn.native and id in (self.own(turn) or {}).get("ids", ()))
        return id if kept else self.call_id(id)

    def result(self, message: ToolResult, turn: Assistant) -> tuple[list[Json], list[Json]]:
        id = self._id(message.call_id, turn)
        parts, what = media(message), "files" if message.files else "images"
        text = message.text or (f"(see the {what} that follow)" if parts else EMPTY)
        later = self._parts(f"{what.title()} from the result of call {id}:", *parts) if parts else []
        return [{"role": "tool", "tool_call_id": id, "content": text}], later

    def tool(self, spec: ToolSpec) -> Json:
        function = {"name": spec.name, "description": spec.description}
        return {"type": "function", "function": function | {"parameters": schemas.for_tool(spec.parameters)}}

    def format(self, schema: Json) -> Json | None:
        strict = schemas.closed(schema)
        return strict and {
            "type": "json_schema",
            "json_schema": {"name": "answer", "strict": True, "schema": strict},
        }

    def _parts(self, text: str, *attached: Image | File) -> list[Json]:
        parts: list[Json] = [{"type": "text", "text": text}] if text else []
        detail = {"detail": "high"} if self._openai else {}  # The default has no bound in tokens.
        return parts + [
            {"type": "file", "file": file_fields(part)}
            if isinstance(part, File)
            else {"type": "image_url", "image_url": {"url": image_url(part)} | detail}
            for part in attached
        ]
