"""What a ceiling must know of a model: the input that its bytes do not show, and the valid output limits."""

from __future__ import annotations

import re
import sys

from treadle.ports import IMAGE_TOKENS

OWN_PROMPT = 2_048
"""Room for a system prompt that a service puts before every request. The largest seen is about 1,560."""

LEAST_THINKING = 1_024  # Claude's smallest budget, which must also be below the output limit.

_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?")
_SHORT = re.compile(r"gpt-3\.5|gpt-4-(turbo|\d+-preview)|gpt-4o-2024-05|claude-3-[a-z]")


class Bounds:
    """`hidden` is the input that a server adds to any request, and `hidden_for_tools` to one with tools."""

    def __init__(self, model: str) -> None:
        if "claude" in model:
            self.hidden, self.hidden_for_tools = 0, 804  # The longest tool-use prompt that Anthropic lists.
        elif re.search(r"(^|[/:])(gpt-\d|o\d|chatgpt|gemini)", model):
            self.hidden = self.hidden_for_tools = 0
        else:  # A chat template, which may explain at length how to call a tool.
            self.hidden, self.hidden_for_tools = 128, 512
        self.image = IMAGE_TOKENS
        if "gpt-4o-mini" in model:
            self.image = 2_833 + 8 * 5_667  # Its tokens are cheap, so each of up to 8 tiles counts for more.
        self.least_output, self.most_output = 1, 4_096 if _SHORT.search(model) else sys.maxsize

    def allow_own_prompt(self) -> None:
        self.hidden += OWN_PROMPT
        self.hidden_for_tools += OWN_PROMPT


def claude_version(model: str) -> tuple[int, int]:
    """A name with no version in it is taken for the newest."""
    found = _VERSION.search(model)
    return (int(found[1]), int(found[2] or 0)) if found else (99, 0)


def thinking_within(budget: int, limit: int, least: int = LEAST_THINKING) -> int:
    """The budget, or half of a limit that would leave no room for the answer."""
    return budget if budget < limit else max(least, limit // 2)
