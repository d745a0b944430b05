"""What a refusal shows about a model that its profile did not say."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from treadle.core.messages import Request
from treadle.lazy import regex
from treadle.providers.attachments import has_pillow
from treadle.providers.profiles import EFFORTS, SAMPLING, Profile
from treadle.providers.reader import Json

_OPTIONAL = (
    *("cache_control", "stream_options", "include", "includeThoughts", "strict", "detail", "title", "store"),
    *("phase", "status", "namespace", "citations", "is_error", "tool_choice", "toolConfig"),
    *("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks"),
    *("extra_content", "thoughtSignature"),
)
"""The fields that treadle adds and a request can do without."""

_ANY_MENTION = {
    "cache_control": r"cache_control|prompt caching",
    "stream_options": r"stream_?options|include_usage",
    "include": r"reasoning\.encrypted_content",
}
"""Of those, the ones that no server demands, so that any refusal with these words is cured without them."""

_LIMITS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_DATA = (
    *("parameters", "input_schema", "parametersJsonSchema", "schema", "responseJsonSchema", "format"),
    *("args", "arguments", "response", "metadata"),
)
_UNSUPPORTED = regex(
    r"unsupported|unknown|unrecognized|unexpected|deprecated|extra_forbidden|incompatible|only supported"
    r"|(not|n't|no longer) (currently |yet |be )?"
    r"(support|permit|allow|accept|enabled|available|compatible|use)"
    r"|cannot (both|be used|be specified)|may only be|unavailable|no endpoints found|supported values"
    r"|only \S+ is (supported|allowed)|is mandatory|cannot be disabled",
    re.I,
)
_NO_IMAGES = regex(
    r"(not|n't|no endpoints found that) support (image|vision|multimodal)s?( inputs?| content)?"
    r"(?![/\w]| (type|format|url|larger|smaller|over|above|of|with|in)(s|\b))"
    r"|(images|vision)( inputs?)? (is|are) not (supported|enabled) (for|by|with|on|-) (?!messages)"
    r"|image inputs? (modality )?(is|are) not (supported|enabled)|image_url is only supported by"
    r"|unknown variant .image_url|not a multi-?modal|at most 0 image"
    r"|content\W*(value )?must be a string",
    re.I,
)


class Adjustment(NamedTuple):
    """Fields of the profile to change, and a sentence that says what the next attempt does."""

    facts: dict[str, Any]
    note: str

    def applied(self, profile: Profile) -> Profile:
        unknown = profile.unknown_fields | self.facts.get("unknown_fields", frozenset())
        return replace(profile, **self.facts | {"unknown_fields": unknown})


class _Refusal(NamedTuple):
    text: str
    profile: Profile  # As it was when the request was written.
    sent: dict[str, Any]  # Each field of the request, at any depth.
    settings: Json  # The user's own.
    request: Request

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.text, re.I))

    @property
    def unsupported(self) -> bool:
        return bool(_UNSUPPORTED.search(self.text))


def adjustment(
    text: str, profile: Profile, body: Json, settings: Json, request: Request
) -> Adjustment | None:
    """How to correct `profile`, by which `request` was written as `body` and refused with this text."""
    refusal = _Refusal(text, profile, dict(_fields(body)), settings, request)
    for rule in _RULES:
        if (found := rule(refusal)) and any(getattr(profile, k) != v for k, v in found.facts.items()):
            return found
    return None


def without(node: Any, names: frozenset[str]) -> Any:
    """A decoded request without these fields. The output limit only changes its name: ceilings rest on it."""
    if isinstance(node, list):
        return [without(item, names) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        _LIMITS[name] if name in names else name: value if _is_data(name, value) else without(value, names)
        for name, value in node.items()
        if name not in names or name in _LIMITS
    }


def _is_data(name: str, value: Any) -> bool:
    return name in _DATA or (name == "input" and isinstance(value, dict))


def _fields(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _fields(item)
    elif isinstance(node, dict):
        for name, value in node.items():
            if not _is_data(name, value):
                yield from _fields(value)
            yield name, value


def _tools_without_reasoning(refusal: _Refusal) -> Adjustment | None:
    if not refusal.says("tools with reasoning_effort") or "reasoning_effort" in refusal.sent:
        return None
    if refusal.profile.nearest_effort("none") != "none":
        return None
    return Adjustment({"reasons": True, "reasons_with_tools": False}, "With tools, the effort is now 'none'.")


def _sampling(refusal: _Refusal) -> Adjustment | None:
    named = [n for n in SAMPLING if n in refusal.settings and refusal.says(rf"\b{n.replace('_', '_?')}\b")]
    fixed = refusal.says(r"must be (set to |exactly )?\d+(\.\d+)?(\.?$| (for|when|with))")
    if not (named and (refusal.unsupported or fixed)):
        return None
    if len(named) > 1 and refusal.says("both|together|only one"):
        return Adjustment({"temperature_with_top_p": False}, "top_p is left out.")
    if "temperature" not in named:
        refused = refusal.profile.refused_sampling.union(named)
        return Adjustment({"refused_sampling": refused}, f"It is asked again without {' and '.join(named)}.")
    given = " and ".join(name for name in SAMPLING if name in refusal.settings)
    return Adjustment({"sampling": "never"}, f"It is asked again without {given}.")


def _forced_calls(refusal: _Refusal) -> Adjustment | None:
    forced = refusal.request.tool_choice not in ("auto", "none")
    named = refusal.says(r"tool[ _]?choice|function[ _]?calling[ _]?(config|mode)|forc\w+ (tool|function)")
    if forced and named and (refusal.unsupported or refusal.says("invalid|must be|should be")):
        return Adjustment({"forced_calls": False}, "The call is no longer forced.")
    return None


def _answer_schema(refusal: _Refusal) -> Adjustment | None:
    named = refusal.says(
        r"response_?format|text\.format|output_(config\.)?format|output format|response_?(json_?)?schema"
        r"|response[ _]?mime|json_schema|json mode|structured outputs?|compiled grammar|output_config: "
        r"|schema is too complex|too many states"
    )
    sent = refusal.sent.keys() & {"response_format", "format", "responseJsonSchema"}
    if named and sent and refusal.request.output_schema and not sent & dict(_fields(refusal.settings)).keys():
        return Adjustment(
            {"answer_schema": False}, "The answer's schema is no longer sent, only checked here."
        )
    return None


def _effort(refusal: _Refusal) -> Adjustment | None:
    profile, asked = refusal.profile, refusal.settings.get("reasoning_effort")
    if refusal.says(
        "tools with reasoning_effort|signature|thinking`? block|reasoning_(content|details)|thoughts"
    ):
        return None
    if not asked:  # Then it was treadle that sent "none".
        if refusal.sent.get("reasoning_effort") == "none" and refusal.says("effort|'none'"):
            return Adjustment({"efforts": EFFORTS[1:]}, "No effort is sent.")
        return None
    effort = profile.nearest_effort(asked)
    named = refusal.says(rf"effort|think|reasoning|budget \d+ is|value: '{re.escape(str(effort))}'")
    if (
        effort not in EFFORTS
        or not named
        or not (refusal.unsupported or refusal.says("invalid|must be|should be"))
    ):
        return None
    if refusal.says("between_tools") and effort == "none" and profile.thinking_off == "disabled":
        return Adjustment({"thinking_off": "between_tools"}, "It now thinks only between tool calls.")
    if not profile.budgeted and refusal.says(
        "adaptive thinking is not|thinking.type.adaptive. is not|thinking level is not"
    ):
        return Adjustment({"budgeted": True}, "The effort is sent as a budget.")
    if profile.budgeted and refusal.says("thinking.type.enabled"):
        return Adjustment({"budgeted": False}, "The effort is sent as a level.")
    listed = re.split(
        r"(?i)supported (?:values|levels)|valid (?:values|levels)|one of|should be", refusal.text, maxsplit=1
    )
    efforts = tuple(each for each in EFFORTS if re.search(rf"(?i)\b{each}\b", "".join(listed[1:])))
    if not efforts and refusal.says(
        rf"\b{effort}\b" + r"|disabled|mandatory|between_tools|budget 0" * (effort == "none")
    ):
        efforts = profile.efforts or EFFORTS
    efforts = tuple(each for each in efforts if each != effort)
    nearest = Profile(efforts=efforts).nearest_effort(asked)
    return Adjustment(
        {"efforts": efforts},
        f"The effort is now {nearest!r}." if nearest else "reasoning_effort is left out.",
    )


def _limit_name(refusal: _Refusal) -> Adjustment | None:
    unknown = refusal.profile.unknown_fields
    for name, other in _LIMITS.items():
        named = refusal.says("max_completion_tokens") and refusal.says(name) and refusal.unsupported
        if named and name in refusal.sent and other not in unknown and not refusal.says("too (large|high)"):
            return Adjustment({"unknown_fields": unknown | {name}}, f"The output limit is sent as {other}.")
    return None


def _system_prompt(refusal: _Refusal) -> Adjustment | None:
    named = refusal.says(
        r"support 'system'|(developer|system)[ _]?(instructions?|role|messages?)"
        r" (is |are )?not (enabled|supported)"
        r"|(unsupported|unknown) (parameter|name):? .(instructions|system|system_?instruction)['\"]"
        r"|^system: extra inputs"
    )
    if named and (refusal.request.instructions or not refusal.profile.takes_tools):
        return Adjustment({"system_prompt": False}, "The instructions are sent as the user's words.")
    return None


def _media(refusal: _Refusal) -> Adjustment | None:
    if refusal.says(
        "multimodal function responses? (is|are) not|function_?response\\.parts.{0,20}not supported"
    ):
        return Adjustment({"media_in_results": False}, "Images and documents now follow the results.")
    if not any(getattr(message, "images", ()) for message in refusal.request.messages):
        return None
    if _NO_IMAGES.search(refusal.text):
        return Adjustment({"image_types": ()}, "A note takes the place of each image.")
    side = re.search(r"dimensions? exceeds?\D*(\d{3,5}) ?(pixels|px)", refusal.text)
    # Without Pillow nothing can be scaled, so the image is left out like any other refused part.
    if side and has_pillow() and int(side[1]) < (refusal.profile.image_side or 1 << 30):
        return Adjustment({"image_side": int(side[1])}, f"Images are scaled down to {side[1]} pixels.")
    return None


def _property_names(refusal: _Refusal) -> Adjustment | None:
    if refusal.says("property keys should match"):
        return Adjustment({"any_property_name": False}, "Such parameters are renamed.")
    return None


def _optional_field(refusal: _Refusal) -> Adjustment | None:
    own = {*dict(_fields(refusal.settings))}
    if not isinstance(refusal.sent.get("reasoning"), str):  # As an object, it holds the user's effort.
        own.add("reasoning")
    if "disable_parallel_tool_use" in refusal.sent:  # The user's `parallel_tool_calls`, in Claude's form.
        own.add("tool_choice")
    for name in _OPTIONAL:
        pattern = re.sub("_|(?=[A-Z])", "_?", name)
        if pattern == name:  # An ordinary word, which must be marked as a name.
            pattern = rf"""(['"`]){name}\1(?!\s*:)|\.{name}\b|^{name}:"""
            pattern += rf"|(param\w*|field|supplied|name):? \W?{name}\b"
        named = refusal.unsupported and refusal.says(pattern)
        named = named or (name in _ANY_MENTION and refusal.says(_ANY_MENTION[name]))
        if named and name in refusal.sent and name not in own:
            unknown = refusal.profile.unknown_fields | {name}
            return Adjustment({"unknown_fields": unknown}, f"{name}, which treadle added, is left out.")
    return None


_RULES: tuple[Callable[[_Refusal], Adjustment | None], ...] = (
    *(_tools_without_reasoning, _sampling, _forced_calls, _answer_schema, _limit_name, _system_prompt),
    *(_media, _property_names, _optional_field, _effort),
)
