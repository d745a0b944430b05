"""What a provider's error means: its kind, and whether and when to try again."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from treadle.core.errors import ErrorKind, ModelError
from treadle.lazy import regex

_OVERFLOW = regex(
    r"context_length_exceeded|context_window_exceeded|exceed_context_size|too_many_prompt_tokens"
    r"|(prompt|input) (is )?too long|maximum (context|prompt|model) length|reduce the length of the messages"
    r"|(exceed\w*|greater than|longer than) [\w' ]{0,40}context (window|length|size|limit)"
    r"|context (window|length|size) [\w ]{0,12}exceed|input token count .{0,20}exceeds"
    r"|exceeded model token limit|`inputs` tokens \+ `max_new_tokens` must be"
    r"|(larger|bigger|more|higher) than [\w' ]{0,40}context|context (window|length|size) (is|of) only"
    r"|context (window |length )?overflow|overflows? the (\w+ )?context"
    r"|context (window |size )?is (full|too small)"
    r"|(not|n't) fit (in|into|within) [\w' ]{0,30}context|too (long|large|big) for [\w' ]{0,30}context"
    r"|(prompt|input)( length)? \(\d+ tokens\) (is too|exceeds)|(input|prompt) is too large to process"
    r"|(exceed\w*|longer than|greater than) [\w' ]{0,30}(max_model_len|max_seq_len|n_ctx|sequence length)"
    r"|n_keep\W+\d+\W+n_ctx|(input|prompt) (length|tokens?) [\w() ]{0,20}exceeds?|range of input length"
    r"|context (window|length|size) [\w' ]{0,24}(is only|is \d+\W+(tokens\W+)?but)|only \d+ tokens of context"
    r"|too many (input |prompt )?tokens in|`inputs` must have less than"
    r"|model (supports|takes) only \d+ tokens"
    r"|max_tokens must be at least 1, got -",  # vLLM's default limit is what the prompt leaves of the window.
    re.I,
)
_BAD_KEY = regex(r"(invalid|incorrect)[ _](x-)?api[ _-]key|api[ _]key[ _](not valid|invalid|expired)", re.I)
# Waiting does not refill credit or a daily quota, or shrink a prompt that is above a minute's allowance.
# Nor does it restart a server with another flag.
_LASTING = regex(
    r"insufficient[ _](quota|credit|balance|funds)|credit balance|billing_(error|hard_limit|not_active)"
    r"|credits are depleted|spend(ing)?[ _](limit|cap)|quotaId\W+\w+PerDay|request too large for"
    r"|requires --jinja",
    re.I,
)
# A filter's verdict on the conversation. An image that is refused can be left out, so that is no such case.
_FLAGGED = regex(
    r"content_(filter|policy_violation)|data_?inspection_?failed|content management policy"
    r"|content exists risk|(input|prompt|request|content) (was|has been|is) flagged"
    r"|flagged by [\w' ]{0,20}moderation|content violates usage|request blocked: |blocked by content filter",
    re.I,
)
# llama.cpp answers 500 when the chat template refuses a conversation, which no retry changes.
_TEMPLATE = regex(r"raise_exception|jinja exception|roles must alternate", re.I)
# An error inside a reply has no status of its own. These are the names that stand for one.
_STATUSES = (
    (429, re.compile(r"rate_?limit|too_many_requests|quota|resource_exhausted|billing", re.I)),
    (401, re.compile(r"authentic|permission", re.I)),
    (400, re.compile(r"invalid|not_found|bad_?request|policy|image|too_large", re.I)),
)


class Flagged(ModelError):
    """The provider's moderation turned the conversation down. The run takes it as the model's refusal."""


def failure(body: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for a reply with this parsed body. `status` is `None` if it came inside a 200."""
    headers = headers or {}
    fields = _fields(body)
    message = fields.get("message") or fields.get("detail") or body or "The reply has no body."
    message = message if isinstance(message, str) else json.dumps(message)
    if isinstance(param := fields.get("param"), str) and param not in message:
        message += f" (param: {param})"
    if isinstance(meta := fields.get("metadata"), dict) and isinstance(meta.get("raw"), str):
        message += f": {meta['raw'][:1500]}"  # What the provider behind OpenRouter said.
    labels = " ".join(str(fields.get(name) or "") for name in ("type", "code", "status"))
    # A failed generation is the model's own text, which must not be read for the provider's words.
    evidence = f"{labels} {message[:2000]} {str([fields.get('details'), fields.get('metadata')])[:4000]}"
    code = status or _implied_status(fields, labels)
    if code in (400, 403, 422, 451) and (flagged := _flagged(fields, labels, message, status)):
        return flagged
    kind = _kind(code, evidence)
    advice = headers.get("x-should-retry")
    error = ModelError(
        message,
        kind,
        status=status,
        request_id=str(fields.get("request_id") or "") or None,
        retryable={"true": True, "false": False}.get(advice or ""),
        retry_after=_wait(headers, evidence),
        free=status is not None or kind in ("overflow", "auth"),
    )
    if code == 402 or _LASTING.search(evidence):
        error.retryable = False
    elif fields.get("code") in ("tool_use_failed", "output_parse_failed", "json_validate_failed"):
        error.kind, error.retryable = "bad_request", True
        error.feedback = f"Your last reply was rejected: {message[:1000]}\nCorrect it and try again."
    return error


def _flagged(fields: dict[str, Any], labels: str, message: str, status: int | None) -> Flagged | None:
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    reasons = metadata["reasons"] if isinstance(metadata.get("reasons"), list) else []
    words = f"{labels} {metadata.get('error_type')} {message[:2000]}"
    if not (reasons or "flagged_input" in metadata) and (not _FLAGGED.search(words) or "image" in words):
        return None
    inner = fields.get("innererror")  # Azure's.
    if isinstance(inner, dict) and isinstance(verdicts := inner.get("content_filter_result"), dict):
        reasons = [name for name, each in verdicts.items() if isinstance(each, dict) and each.get("filtered")]
    why = f" Reasons: {', '.join(map(str, reasons))[:500]}." if reasons else ""
    text = f"The provider refused the request: {message[:1000].rstrip('. ')}.{why}"
    return Flagged(text, "bad_request", status=status)


def _fields(body: Any) -> dict[str, Any]:
    """The fields of an error and of the objects around it, the innermost winning."""
    fields: dict[str, Any] = {}
    if isinstance(body, list) and body:
        body = body[0]
    while isinstance(body, dict):
        fields |= body
        body = body.get("error")
    return fields | {"message": body} if isinstance(body, str) and not fields.get("message") else fields


def _implied_status(fields: dict[str, Any], labels: str) -> int:
    for name in ("status_code", "code", "status"):
        if re.fullmatch(r"[45]\d\d", str(fields.get(name))):
            return int(fields[name])
    return next((status for status, names in _STATUSES if names.search(labels)), 500)


def _kind(status: int, evidence: str) -> ErrorKind:
    if status in (402, 429):
        return "rate_limit"
    if status == 413 or _OVERFLOW.search(evidence):
        return "overflow"
    if status in (401, 403, 407) or (status == 400 and _BAD_KEY.search(evidence)):
        return "auth"
    failed = status >= 500 or status in (408, 409)
    return "server" if failed and not _TEMPLATE.search(evidence) else "bad_request"


def _wait(headers: Mapping[str, str], evidence: str) -> float | None:
    in_body = re.search(r"retryDelay\W+([\d.]+)s", evidence)
    after = headers.get("retry-after", "")
    for value, scale in (
        (headers.get("retry-after-ms", ""), 1000),
        (after, 1),
        (in_body[1] if in_body else "", 1),
    ):
        with suppress(ValueError):
            if math.isfinite(seconds := float(value) / scale):
                return max(0.0, seconds)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    return None
