"""Thinking that a model writes into its text, between tags, where the server has not taken it out."""

from __future__ import annotations

import re

from treadle.lazy import regex
from treadle.providers.quoting import MOST_QUOTES, in_code

_BLOCKS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
}
_HEADERS = ("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>")
"""What gpt-oss writes between its messages."""
_ENDS = ("<|return|>", "<|end|>")
"""What closes one of those messages."""

_OPENERS = (*_BLOCKS, *_HEADERS)
_OPENER = regex("|".join(map(re.escape, _OPENERS)))
_END = regex("|".join(map(re.escape, _ENDS)))
_CLOSER = "</think>"
_FIRST = frozenset(opener[0] for opener in _OPENERS)
_SPACE = regex(r"\s*")
_SENTENCE_GOES_ON = regex(r" [a-z(]|[,.;:)…/'’”。，、）]")
_NAMES_THE_TAG = regex(r"\b(?:tags?|token|marker|delimiter|(?:ends?|closed?s?) (?:with|by))\W*\Z", re.I)
_UNSPACED = regex(r"[\u3040-\u30ff\u4e00-\u9fff]")  # Scripts that put no space before a quoted word.
_VALUE_TAGS = (  # Around an argument of a call, which may hold any text.
    ("<parameter", "</parameter"),
    ("<arg_value>", "</arg_value>"),
    ("<｜DSML｜parameter", "</｜DSML｜parameter"),
)
_MOST_SPACE = 256  # Before the first tag.


class ThinkSplitter:
    """Parts thinking from the answer, with the same result however the text is cut into pieces.

    A block counts at the start of a reply. Some chat templates write the opening tag themselves, so with
    `unopened` a lone `</think>` ends one too. What came before it has by then been given out as the answer,
    and `restarts` says that it was taken back.
    """

    def __init__(self, unopened: bool = True) -> None:
        self.reasoning: list[str] = []
        self.answer: list[str] = []
        self.restarts = 0
        self._unopened = unopened
        self._rest = ""  # What cannot be placed until more has come.
        self._before = ""  # The last characters of the open block.
        self._closer = ""  # Set inside a block.
        self._tagged = self._answering = self._harmony = self._doubtful = False
        self._quotes = 0
        self._new: tuple[list[str], list[str]] = ([], [])

    def feed(self, piece: str, last: bool = False) -> tuple[str, str]:
        """The thinking and the answer that this piece adds."""
        if self._answering and not (self._rest or self._doubtful or "<" in piece):
            self.answer.append(piece)
            return "", piece
        text, at = self._rest + piece, 0
        while at < len(text):
            step = self._think if self._closer else self._answer if self._answering else self._open
            state = (at, self._answering)
            at = step(text, at, last)
            if state == (at, self._answering):
                break
        self._rest = text[at:]
        (thinking, answer), self._new = self._new, ([], [])
        return "".join(thinking), "" if self._doubtful else "".join(answer)

    def _open(self, text: str, at: int, last: bool) -> int:
        """At the start, or after a block: read a tag, or find that the answer begins."""
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        if self._tagged:
            at = start
        if self._tagged and _may_become(text[start : start + len(_CLOSER)], (_CLOSER,)):
            end = start + len(_CLOSER)
            if len(text) < end + 2 and not last:
                return at
            if end <= len(text) and not _SENTENCE_GOES_ON.match(text, end):  # The block is closed twice.
                return end
        if start - at <= _MOST_SPACE:
            if tag := _OPENER.match(text, start):
                return self._enter(tag, at, last)
            if not last and _may_become(text[start : start + 40], _OPENERS):
                return at
        self._answering = True
        return at

    def _enter(self, tag: re.Match[str], at: int, last: bool) -> int:
        if tag[0] == "<think>" and not self._tagged:
            after = tag.string[tag.end() : tag.end() + 2]
            if len(after) < 2 and not last:
                return at
            if _SENTENCE_GOES_ON.match(after):  # As in "<think> is a tag". What follows will tell.
                self._answering = self._doubtful = self._unopened = True
                return at
        self._closer, self._before = _BLOCKS.get(tag[0], ""), ""
        self._tagged, self._unopened = True, False
        self._harmony = self._harmony or tag[0] in _HEADERS
        if self._closer and self.reasoning:
            self._add_thinking("\n\n")
        return tag.end()

    def _think(self, text: str, at: int, last: bool) -> int:
        closer = self._closer
        found = text.find(closer, at)
        end = found + len(closer)
        if found < 0 or (end == len(text) and not last):
            stop = found if found >= 0 else len(text) if last else _partial(text, at, (closer,))
            self._add_thinking(text[at:stop])
            return stop
        self._add_thinking(text[at:found])
        if self._before.endswith("`") and self._before != "``" and text.startswith("`", end):
            self._add_thinking(closer)  # The model thinks about the tag.
        else:
            self._closer = ""
        return end

    def _answer(self, text: str, at: int, last: bool) -> int:
        if self._harmony:
            if ending := _END.search(text, at):
                self._add_answer(text[at : ending.start()])
                self._answering = False
                return ending.end()
            stop = len(text) if last else _partial(text, at, _ENDS)
        elif not self._unopened:
            stop = len(text)
        elif (stop := text.find(_CLOSER, at)) < 0:
            stop = len(text) if last else _partial(text, at, (_CLOSER,))
        elif last or len(text) >= stop + len(_CLOSER) + 2:
            self._add_answer(text[at:stop])
            end = stop + len(_CLOSER)
            self._lone_closer(text[end : end + 2])
            return end
        self._add_answer(text[at:stop])
        return stop

    def _lone_closer(self, after: str) -> None:
        before = "".join(self.answer)
        if self._doubtful:
            before = before.replace("<think>", "", 1)
            ended = re.search(r"\w[.!?]\Z", before[-2:]) or not _SENTENCE_GOES_ON.match(after)
            closes = bool(ended and after) and not in_code(before)
        else:
            closes = _ends_thinking(before, after)
        if closes:
            self.answer.clear()
            self._new[1].clear()
            self._add_thinking(before)
            self._tagged, self.restarts = True, self.restarts + 1
            self._answering = self._doubtful = self._unopened = False
        else:
            self._add_answer(_CLOSER)
            self._quotes += 1
            self._unopened = self._quotes < MOST_QUOTES

    def _add_thinking(self, text: str) -> None:
        if text:
            self.reasoning.append(text)
            self._new[0].append(text)
            self._before = (self._before + text[-2:])[-2:]

    def _add_answer(self, text: str) -> None:
        if text:
            self.answer.append(text)
            self._new[1].append(text)


def split(text: str, unopened: bool) -> tuple[str, str]:
    """The thinking in a whole text, and the answer."""
    if text.lstrip()[:1] not in _FIRST and _CLOSER not in text:
        return "", text
    splitter = ThinkSplitter(unopened)
    splitter.feed(text, last=True)
    return "".join(splitter.reasoning).strip(), "".join(splitter.answer)


def _ends_thinking(before: str, after: str) -> bool:
    """Whether a `</think>` between these texts is the model's own, and no part of a sentence or of code."""
    line = before.rpartition("\n")[2]
    if _SENTENCE_GOES_ON.match(after) or in_code(before) or re.search(r"(?<!`)<think>", before):
        return False
    if line.count('"') % 2 or line.count("“") > line.count("”") or line.endswith(("(", "[", "<", "‘", " '")):
        return False
    if any(before.rfind(a) > before.rfind(b) for a, b in _VALUE_TAGS):
        return False
    if (line.endswith("*") and after.startswith("*")) or (_UNSPACED.match(line[-1:]) and after[:1] != "\n"):
        return False
    last = before.rstrip()[-40:]
    if not last.endswith((".", "!", "?")) and _NAMES_THE_TAG.search(
        last.removesuffix(":").removesuffix(" is")
    ):
        return False
    if last.endswith((":", "：")):  # It introduces the tag, unless that stands just as templates write it.
        return not line and after == "\n\n"
    return not (line.strip() and line.endswith(" ")) or line.rstrip()[-1] in ".!?。"


def _may_become(text: str, tags: tuple[str, ...]) -> bool:
    return any(tag.startswith(text) for tag in tags)


def _partial(text: str, at: int, tags: tuple[str, ...]) -> int:
    """Where one of these tags may begin at the text's end, to be completed by the next piece."""
    start = text.rfind(tags[0][0], max(at, len(text) - 16))
    return start if start >= 0 and _may_become(text[start:], tags) else len(text)
