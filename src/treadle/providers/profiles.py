"""What each model accepts, as data. `adjustments.py` corrects a profile from the provider's refusals."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from treadle.lazy import regex
from treadle.ports import IMAGE_TOKENS

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SAMPLING = ("temperature", "top_p", "top_k")


class Profile(Struct, frozen=True):
    """The defaults are those of a model that the table does not know: it is sent what was asked for."""

    # Reasoning
    efforts: tuple[str, ...] | None = None  # Empty if the model takes no effort at all.
    reasons: bool = False  # With no effort set.
    budgeted: bool = False  # An effort is sent as a number of tokens.
    least_budget: int = 128  # Gemini's, for a budget that is not 0.
    budget_for_none: int = 0  # Above 0 if Gemini cannot stop thinking.
    thinking_off: str = "disabled"  # Claude's `thinking.type` for the effort "none".
    sampling: Literal["always", "never", "without_reasoning"] = "always"
    temperature_with_top_p: bool = True
    refused_sampling: frozenset[str] = frozenset()  # Those of `SAMPLING` that it never takes.
    encrypted_reasoning: bool = True  # Whether Responses may be asked to include it.

    # The request
    system_prompt: bool = True
    caches_instructions: bool = True  # If not, Responses gets them as the first message.
    alternating_roles: bool = False  # Its chat template refuses two turns of one role in a row.
    unknown_fields: frozenset[str] = frozenset()  # Of those that treadle adds.

    # Tools and schemas
    takes_tools: bool = True  # If not, they are described in the instructions.
    forced_calls: bool = True
    reasons_with_tools: bool = True
    answer_schema: bool = True
    sees_definitions: bool = True  # Whether its chat template shows a schema's `$defs`.
    sees_all_keywords: bool = True  # Whether the server passes `const` and `oneOf` on to the template.
    any_pattern: bool = True  # Whether a `pattern` may lack its `^` or `$`.
    schema_with_tools: bool = True  # Whether the answer's schema may be demanded beside tools.
    any_property_name: bool = True

    # Images and documents
    image_types: tuple[str, ...] | None = None  # Empty if the model takes no images.
    image_bytes: int = 15_000_000  # Before base64, which adds a third.
    image_side: int | None = None  # In pixels.
    image_tokens: int = IMAGE_TOKENS  # The most for one image, and for the picture of a PDF's page.
    media_in_results: bool = True  # Whether Gemini takes them inside a tool's result.
    pdf_pages: int = 0  # The most in one PDF. With none, it gets a PDF's text.
    pdf_bytes: int = 20_000_000

    # Tokens
    max_output: int | None = None
    hidden: int = 128  # Input that the server adds to any request: by default, a chat template.
    hidden_for_tools: int = 512

    def nearest_effort(self, effort: str) -> str | None:
        """The closest effort that the model takes. Of two, the higher: "minimal" must not become "none"."""
        if self.efforts is None or (self.efforts and effort not in EFFORTS):
            return effort
        distance = {each: abs(EFFORTS.index(each) - EFFORTS.index(effort)) for each in self.efforts}
        return min(reversed(distance), key=distance.__getitem__, default=None)

    def accepted(self, fields: dict[str, Any], tools: bool, warn: Callable[[str], None]) -> dict[str, Any]:
        """The user's settings as far as the model takes them. `warn` is told of each that changes."""
        fields = dict(fields)
        if asked := fields.pop("reasoning_effort", None):
            if (effort := self.nearest_effort(asked)) is None:
                warn("takes no reasoning_effort, so it is left out.")
            else:
                fields["reasoning_effort"] = effort
                if effort != asked:
                    warn(f"does not take reasoning_effort={asked!r}, so it gets {effort!r}.")
        elif tools and self.reasons and not self.reasons_with_tools and self.nearest_effort("none") == "none":
            fields["reasoning_effort"] = "none"
        for name in sorted(self.refused_sampling & fields.keys()):
            del fields[name]
            warn(f"takes no {name}, so that is left out.")
        if given := [name for name in SAMPLING if fields.get(name) is not None]:
            if self.sampling == "never":
                why = "takes no {}"
            elif self.sampling == "without_reasoning" and self._is_reasoning(fields):
                why = "takes no {} while it reasons"
            else:
                why = "takes no {} beside temperature"
                clash = {"temperature", "top_p"} <= {*given} and not self.temperature_with_top_p
                given = ["top_p"] if clash else []
            if given:
                warn(f"{why.format(' or '.join(given))}, so that is left out.")
            return {name: value for name, value in fields.items() if name not in given}
        return fields

    def _is_reasoning(self, fields: dict[str, Any]) -> bool:
        for name, key in ("thinking", "type"), ("reasoning", "effort"):
            if isinstance(fields.get(name), dict) and key in fields[name]:
                return fields[name][key] not in ("disabled", "none")
        return fields["reasoning_effort"] != "none" if "reasoning_effort" in fields else self.reasons


def _span(least: str, most: str) -> tuple[str, ...]:
    return EFFORTS[EFFORTS.index(least) : EFFORTS.index(most) + 1]


_WEB_IMAGES = ("image/png", "image/jpeg", "image/webp", "image/gif")
_OLD_CLAUDE = r"claude-[a-z]*-([23]|4\.[0-5])"
_GPT = r"(gpt-\d|o\d|chatgpt)"
_GPT_ALWAYS_REASONING = r"gpt-6(-astra|\.[12]-sol|\.[23]-astra)"
_GPT_OPTIONAL_REASONING = r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)"

# Each row whose pattern matches applies, in order. A pattern is tried on the model's bare name, and on
# "prefix:name". A family's first row describes its newest models, so that their successors start from it.
OLLAMA: dict[str, Any] = {"sees_definitions": False, "sees_all_keywords": False}
LLAMA_CPP: dict[str, Any] = {"any_pattern": False}
"""What these two servers do to any model, also where they are found under another prefix."""

_TABLE: list[tuple[str, dict[str, Any]]] = [
    (r"(openai|anthropic|gemini):", {"pdf_pages": 1000}),
    (r"anthropic:", {"efforts": ("none", *_span("low", "max"))}),
    # Anthropic. Names are in the form "claude-sonnet-4.5".
    ("claude", {"efforts": _span("low", "max"), "reasons": True, "sampling": "never", "forced_calls": False}),
    ("claude", {"image_types": _WEB_IMAGES, "image_bytes": 3_750_000, "image_side": 8000, "pdf_pages": 600}),
    ("claude", {"any_property_name": False, "hidden": 0, "hidden_for_tools": 804}),
    (r"claude-[a-z]*-[45]", {"max_output": 128_000}),
    (r"claude-[a-z]*-([234]|5\.0)|claude-haiku-5\.5", {"forced_calls": True}),
    (
        r"claude-(opus|sonnet)-(4|5\.0)|claude-(sonnet|haiku)-5\.5",
        {"efforts": ("none", *_span("low", "max"))},
    ),
    (r"claude-sonnet-5\.5", {"thinking_off": "between_tools"}),
    (r"openrouter:claude-sonnet-5\.5", {"efforts": _span("low", "max")}),
    (r"claude-[a-z]*-[234]", {"reasons": False}),
    (r"claude-[a-z]*-([23]|4\.[0-6])", {"sampling": "without_reasoning"}),
    (r"claude-[a-z]*-4\.[156]", {"temperature_with_top_p": False}),
    (r"claude-[a-z]*-4\.6", {"efforts": ("none", "low", "medium", "high", "max")}),
    (_OLD_CLAUDE, {"efforts": _span("none", "high"), "budgeted": True}),
    (_OLD_CLAUDE, {"max_output": 64_000, "pdf_pages": 100}),
    (r"claude-[a-z]*-([23]|4\.0)", {"answer_schema": False}),
    (r"claude-opus-4\.[01]", {"max_output": 32_000}),
    (r"claude-[a-z]*-(2|3\.[05])", {"efforts": (), "max_output": 8192}),
    (r"claude-[a-z]*-(2|3\.0)", {"max_output": 4096}),
    # OpenAI
    (_GPT, {"hidden": 0, "hidden_for_tools": 0, "image_types": _WEB_IMAGES, "pdf_pages": 1000}),
    (r"gpt-[5-9]|o\d", {"reasons": True, "sampling": "without_reasoning"}),
    (r"gpt-[56]", {"max_output": 128_000}),
    (_GPT_ALWAYS_REASONING, {"efforts": _span("low", "max")}),
    (f"openai-chat:{_GPT_ALWAYS_REASONING}", {"efforts": _span("low", "xhigh")}),
    (_GPT_OPTIONAL_REASONING, {"efforts": ("none", *_span("low", "max"))}),
    (f"openai-chat:{_GPT_OPTIONAL_REASONING}", {"efforts": ("none", *_span("low", "xhigh"))}),
    (r"openai:gpt-6\.[23]", {"caches_instructions": False}),
    (r"gpt-5\.[2-5]", {"efforts": ("none", *_span("low", "xhigh"))}),
    (r"gpt-5\.1", {"efforts": ("none", *_span("low", "high"))}),
    (r"gpt-5\.[1-4](?!-pro|-chat|-codex)", {"reasons": False}),
    (r"gpt-5\.\d-pro", {"efforts": _span("medium", "xhigh")}),
    (r"gpt-5\.\d-chat", {"efforts": ("medium",), "max_output": 16_384}),
    (r"gpt-5(-|$)", {"efforts": _span("minimal", "high")}),
    (r"gpt-5(\.1)?-codex", {"efforts": _span("low", "high")}),
    (r"gpt-5-pro", {"efforts": ("high",)}),
    (r"openai-chat:gpt-(5\.[46-9]|6)", {"reasons_with_tools": False}),
    (r"o\d", {"efforts": _span("low", "high"), "max_output": 100_000}),
    (r"gpt-4o|chatgpt|gpt-5-chat", {"reasons": False, "max_output": 16_384}),
    (r"gpt-4o-mini", {"image_tokens": 2_833 + 8 * 5_667}),  # Each of up to 8 tiles counts for more.
    (r"gpt-4\.1", {"max_output": 32_768}),
    (r"gpt-3\.5|gpt-4-(turbo|\d+-preview)|gpt-4o-2024-05", {"max_output": 4096}),
    (r"gpt-3|gpt-4(-|$)|gpt-4o-2024-05|chatgpt|o1-(mini|preview)", {"answer_schema": False}),
    (r"gpt-[34]|chatgpt|.*-chat-latest", {"encrypted_reasoning": False}),
    (r"o1-(mini|preview)", {"system_prompt": False}),
    (r"gpt-oss", {"efforts": _span("low", "high"), "sees_definitions": False}),
    (r"gpt-oss", {"image_types": (), "pdf_pages": 0}),
    # Google
    (r"gemini-", {"efforts": _span("low", "high"), "hidden": 0, "hidden_for_tools": 0, "pdf_pages": 1000}),
    (r"gemini-(2\.5|3|flash|pro)", {"max_output": 65_536}),
    (r"gemini-2\.0", {"max_output": 8192}),
    (r"gemini-(3(\.[156])?-flash|flash-lite)", {"efforts": _span("minimal", "high")}),
    (r"gemini-3-pro", {"efforts": ("low", "high")}),
    (r"gemini-4-(hydrogen|neon)", {"efforts": _span("low", "xhigh")}),
    (r"gemini-[12]\b", {"efforts": _span("none", "high"), "budgeted": True}),
    (r"gemini-[12]\b|gemini:gemma", {"schema_with_tools": False, "media_in_results": False}),
    (r"gemini-2\.5-pro", {"budget_for_none": 128}),
    (r"gemini-.*lite", {"least_budget": 512}),
    (r"gemini-helium", {"efforts": _span("minimal", "xhigh")}),
    (r"gemini:gemma", {"answer_schema": False}),
    (r"gemini:gemma-4", {"efforts": ("minimal", "high")}),
    # Others
    (r"grok", {"image_types": ("image/png", "image/jpeg", "image/webp", "image/x-icon")}),
    (r"grok-(4\.3|latest)", {"efforts": ("none", *_span("low", "high"))}),
    (r"grok-4\.[5-7]", {"efforts": _span("low", "high")}),
    (r"deepseek:|together:deepseek-v4", {"forced_calls": False}),  # Not while it thinks, its default.
    (r"(zai-)?glm-5[.-]3", {"efforts": ("low", "high", "max"), "sees_definitions": False}),
    (r"cerebras:kimi-k3", {"efforts": ("low", "high", "max")}),
    (r"mistral:(mi|magi)stral-(small|medium)(-latest|-26|-3[.-]5|$)", {"efforts": ("none", "high")}),
    (r"mistral:mistral-large-(latest|4)", {"efforts": _span("low", "high")}),
    (r"muse-", {"forced_calls": False}),
    (r"(groq|deepseek|together|litellm):", {"answer_schema": False}),  # Not every model there takes one.
    # Servers of open models, and the makers' own Chat Completions, may pass over a document in silence.
    (r".*(qwen|llama|gemma|deepseek|glm|kimi|minimax|[ms]tral|phi-?\d|smollm|\.gguf)", {"pdf_pages": 0}),
    (r"ollama:|openai-chat:(claude|gemini)", {"pdf_pages": 0}),
    (r"ollama:", OLLAMA),
    (r"llamacpp:", LLAMA_CPP),
]

_CLAUDE = regex(r"claude-(?:([a-z]+)-)?(\d)(?:[-.](\d)(?!\d))?(?:-([a-z]+))?")


def profile_of(service: str, model: str) -> Profile:
    """The profile of a model, under any name that a router, a cloud or fine-tuning gives it."""
    name = model.lower().rpartition("/")[2].removeprefix("ft:").removeprefix("openai.")
    if claude := _CLAUDE.search(name):
        name = f"claude-{claude[1] or claude[4] or ''}-{claude[2]}.{claude[3] or 0}"
    facts: dict[str, Any] = {}
    for pattern, row in _TABLE:
        if re.match(pattern, name) or (":" in pattern and re.match(pattern, f"{service}:{name}")):
            facts |= row
    return Profile(**facts)
