"""Whether a model uses markup or only quotes it, judged by the text around it."""

from __future__ import annotations

import re

from treadle.lazy import regex

MOST_QUOTES = 32
"""A reply that has quoted markup so often is about markup. Looking no further keeps the time linear."""

_FENCE = regex(r"`{3,}|^ {0,3}~{3,}", re.M)
_TICKS = regex(r"`+")
_SENTENCES = regex(r"(?<=[.!?])\s+(?=[A-Z])|\n")
_EXAMPLE = regex(
    r"\b(?:(?:an|for) example|examples?(?: \w+)? ?:|example of|for instance|e\.g\.|looks? like"
    r"|like (?:this|so)|such as|syntax"
    r"|(?:explain|show|illustrate|describe)\b.{0,40}\b(?:format|markup|how (?:\w+ ){0,2}calls?\b))"
    r"|(?:beispiel|e[jx]empl[eo]|esempio|пример|例如|比如|示例|例えば|예시)\s?[:：]",
    re.I,
)
_ABOUT_MARKUP = regex(
    r"\b(?:would(?! like)|could|you (?:can|should|must)|formats?|form|markup|tags?|template)\b", re.I
)
_REPORTS = r"says?|said|reads|contains?|writes?|wrote|written|emits?|sends?|outputs|returned|shows?|quoted?"
_REPORT = regex(rf"\b(?:{_REPORTS}|contents?|output)\b", re.I)
_ENDS_IN_A_REPORT = regex(rf"(?:\b(?:{_REPORTS}|was|as)|\Aan? .* is)(?: this| the following)?\s?:?\Z", re.I)
_INTENT = regex(r"\b(?:let me|let['’]s|I['’]ll|I will|I need to|I['’]m going to|I am going to)\b", re.I)
_AT_WORK = regex(
    r"\A\W*(?:ok|okay|sure|alright|now|first|next|then|\w{2,}ing)\b|\bso\s?:\Z"
    r"|\b(?:I|we) (?:need|can|call|use|want|should|must|would like)\b",
    re.I,
)
"""Weaker signs than `_INTENT` that the model speaks of its own next step."""
_DECLINES = regex(
    r"\b(?:(?:will|do|should|must) not|(?:wo|do|should)n['’]t|never|refuse to|not going to)"
    r" (?:run|execute|make|call|send|follow) (?:th(?:is|at|ese)|it|the (?:following|(?:tool )?calls?))\b",
    re.I,
)


def in_code(before: str) -> bool:
    """Whether what follows `before` is in a Markdown fence, code span, indented block or quotation."""
    fence, end = "", 0
    for found in _FENCE.finditer(before):
        mark = found[0].lstrip()
        if not fence:
            fence = mark
        elif mark.startswith(fence):
            fence, end = "", found.end()
    line = before[end:].rpartition("\n")[2]
    if fence or len(_TICKS.findall(line)) % 2 or line.lstrip().startswith(">"):
        return True
    return line in ("    ", "\t") and before.endswith(f"\n\n{line}") and not before.isspace()


def introduces_a_quote(lead: str) -> bool:
    """Whether the markup after `lead` is what a sentence speaks of, where a call would stand by itself."""
    if not lead.strip():
        return False
    line, sentence = lead.rpartition("\n")[2], _SENTENCES.split(lead.rstrip()[-400:])[-1]
    if line.count('"') % 2 or line.endswith(("(", "[", "“", "‘", "«", " '")) or line.strip() in ("-", "*"):
        return True
    *declined, after = _DECLINES.split(sentence)
    if declined and not _INTENT.search(after):
        return True
    ended = sentence.endswith((".", "!", "?", "。", "！", "…")) and not sentence.endswith("e.g.")
    if _EXAMPLE.search(sentence) and not (ended and _INTENT.search(sentence)):
        return True
    if ended or _INTENT.search(sentence):
        return False
    if _ABOUT_MARKUP.search(sentence) or _ENDS_IN_A_REPORT.search(sentence):
        return True
    if _AT_WORK.search(sentence):
        return False
    in_a_sentence = bool(line.strip()) and line.endswith(" ") and not sentence.endswith((":", "："))
    return in_a_sentence or bool(_REPORT.search(sentence))


def announces_calls(lead: str, rest: str) -> bool:
    """Whether the text around calls says that the model is making them, and does not explain them."""
    around = f"{lead[-400:]}\n{rest[:400]}"
    return bool(_INTENT.search(around)) and not _EXAMPLE.search(around)
