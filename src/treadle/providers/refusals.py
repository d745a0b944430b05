"""Which image, document, signature or tool a provider refused, so that a run can go on without that part."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, Literal, NamedTuple

from treadle.core.errors import ModelError
from treadle.core.messages import Assistant, File, Image, Request, ToolSpec
from treadle.core.text import byte_length
from treadle.documents import page_count, text_of
from treadle.lazy import regex
from treadle.providers import attachments, schemas
from treadle.providers.dialect import encode, inline

Kind = Literal["signature", "tool", "document", "image"]
Part = Assistant | ToolSpec | File | Image

MAX_SINGLE_GUESSES = 8
"""How many parts are left out one by one. A refusal costs nothing, but a step may adjust only 16 times."""

_SHORTEST_TEXT = 2_000  # Bytes. Documents with less text than this are not the cause of an overflow.
_PAGE_BYTES = 8_000  # Text that takes about as many tokens as the picture of a page.

_KEYWORDS: dict[Kind, str] = {
    "signature": r"signature|thinking`? blocks?|redacted_thinking|encrypted[ _]content|server_tool_use"
    r"|item with id|\brs_\w+|reasoning item|type 'reasoning'|`thinking`.{0,40}(modified|cannot)",
    "tool": r"\btools(\.\d+|\[\d+\])|input_schema|function_?declarations?|\bschemas?\b|function name"
    r"|parameters.{0,30}(function|tool)|(function|tool).{0,80}parameters|tool definition|parse grammar",
    "document": r"\bpdfs?\b|\bdocuments?\b|input_file|file_data",
    "image": r"\bimages?\b|image_|_image|\bpixels\b|\bvision\b|error while downloading|fetch content from",
}
_ANY_ATTACHMENT = regex(
    r"base64|\bmime ?_?type|\bmedia|multi-?modal|modality|inline_?data|attachment|content[ _](type|part)"
    r"|\bfiles?\b|download|\bphoto|\bpicture|\b(png|jpe?g|gif|webp)\b",
    re.I,
)
# The refusal gives no cause, or none in English.
_VAGUE = regex(
    r"(invalid arguments?( passed to the model)?|invalid request content|provider returned error)\W*$"
    r"|^\W*(\d+ )?(bad request|invalid (request|input)|unprocessable \w+|the reply has no body)\W*$"
    r"|^[^a-z]*$",
    re.I,
)
_PATH = regex(r"\b(?:messages|input|contents|tools)(?:\.\d+|\[\d+\])(?:\.\w+|\[\d+\])*")
_TOOL_NAME = regex(
    r"""(?:function|tool)(?: name)?:? ['"`]?([\w-]+)|['"`]([\w-]+)['"`] (?:function|tool)""", re.I
)
_IMAGE_COUNT = regex(r"(?:up to|at most|maximum(?: allowed)? of|more than|max(?:imum)?:?) (\d+) image", re.I)
_TOO_MANY_IMAGES = regex(
    r"too (?:many images|much media)(?:.{0,60}> (\d+))?|number of images.{0,60}?(\d+)", re.I
)


def digest(part: Part) -> str:
    if isinstance(part, Image | File):
        return attachments.digest(part)
    if "digest" not in part.__dict__:
        if isinstance(part, ToolSpec):
            content: Any = [part.name, part.parameters]
        else:
            content = [part.native and part.native.data, [call.id for call in part.tool_calls]]
        part.__dict__["digest"] = sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
    return str(part.__dict__["digest"])


class _Candidate(NamedTuple):
    part: Part
    new: bool  # No reply has followed the part, so the provider has never accepted it.


class RefusedParts:
    """The parts to leave out of one request, found over its attempts.

    Where a refusal does not name the part, each likely part is left out in turn and the previous one is put
    back, so that good parts are not lost with a bad one. A guess that changes the refusal was right.
    """

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._guess: dict[str, Sequence[Part]] = {}  # By refusal, as are the guesses that remain.
        self._remaining: dict[str, Iterator[Sequence[Part]]] = {}
        self._attempts = 0
        self.digests: frozenset[str] = frozenset()

    def leave_out_more(self, error: ModelError, request: Request, body: Any, model: str) -> str | None:
        """Returns a sentence on what is now left out, or `None` if no part can be the cause of `error`."""
        refusal = str(error)
        candidates = {kind: _candidates(kind, request, model) for kind in _KEYWORDS}
        kinds = _kinds_at_fault(error, candidates, body)
        self._attempts += 1
        parts: Sequence[Part] = ()
        for kind in kinds:
            if parts := _named_parts(kind, refusal, candidates[kind], body):
                if self._attempts > MAX_SINGLE_GUESSES and kind in ("image", "document"):
                    parts = [*parts, *(each.part for each in candidates[kind] if each.new)]
                self._named.update(map(digest, parts))
                break
        # An index that names none of the agent's tools points to a provider's tool that the user set.
        if kinds and not parts and not re.search(r"\btools(\.|\[)\d", refusal):
            key = re.sub(r"\S*\d\S*", "", refusal)  # Positions and request ids differ between attempts.
            if key not in self._remaining:
                self._remaining[key] = iter(_guesses(refusal, [c for k in kinds for c in candidates[k]]))
            parts = self._guess[key] = next(self._remaining[key], ())
            if not parts:
                del self._remaining[key]
        self.digests = frozenset(self._named).union(*(map(digest, each) for each in self._guess.values()))
        return _describe(parts) if parts else None

    def shorten_documents(self, given: Request, sent: Request, size: int) -> str | None:
        """After an overflow: halve the text of the new documents, if it is most of the `size` bytes sent."""
        files: list[File] = []
        text_bytes = 0
        for original, fitted in zip(reversed(given.messages), reversed(sent.messages), strict=False):
            if isinstance(original, Assistant):
                break
            files += original.files
            text_bytes += byte_length(fitted.text) - byte_length(original.text)
        if not files or text_bytes < max(size // 2, _SHORTEST_TEXT * len(files)):
            return None
        most = text_bytes // (2 * len(files))
        self._named.update(attachments.cut_mark(file, most) for file in files)
        self.digests |= self._named
        return f"The text of each new document is cut to {most:,} bytes."


def _candidates(kind: Kind, request: Request, model: str) -> list[_Candidate]:
    if kind == "tool":
        return [_Candidate(spec, True) for spec in request.tools]
    turns = [(at, turn) for at, turn in enumerate(request.messages) if isinstance(turn, Assistant)]
    if kind == "signature":
        return [
            _Candidate(t, False) for _, t in turns if t.native and t.native.source == model and t.native.data
        ]
    return [
        _Candidate(part, not turns or at > turns[-1][0])
        for at, message in enumerate(request.messages)
        if not isinstance(message, Assistant)
        for part in (message.images if kind == "image" else message.files)
    ]


def _kinds_at_fault(error: ModelError, candidates: dict[Kind, list[_Candidate]], body: Any) -> list[Kind]:
    """What the refusal may be about. A kind counts even with no candidate, as a guess may have removed it."""
    refusal = str(error)
    if error.kind == "overflow":  # Compaction drops old parts, but cannot help with new ones.
        if re.search("per minute|TPM", refusal):
            return []
        size = len(encode(body))
        if error.status == 413:
            bulky: list[Kind] = ["document", "image"]
            return [k for k in bulky if 2 * sum(_size(c.part) for c in candidates[k] if c.new) > size]
        new = [c.part for c in candidates["document"] if c.new and isinstance(c.part, File)]
        as_text = sum(page_count(file) * _PAGE_BYTES + byte_length(text_of(file)) for file in new)
        encoded = sum(map(_size, new))
        return ["document"] if max(as_text, encoded) > size - encoded else []
    if kinds := [kind for kind, words in _KEYWORDS.items() if re.search(words, refusal, re.I)]:
        return kinds
    if _VAGUE.search(refusal):
        return ["document", "image", "signature", "tool"]
    attached = [each.part for each in candidates["document"] + candidates["image"]]
    points_to_one = any(_parts_at(path, body, attached) for path in _PATH.findall(refusal))
    return ["document", "image"] if points_to_one or _ANY_ATTACHMENT.search(refusal) else []


def _size(part: Part) -> int:
    return len(part.data) * 4 // 3 if isinstance(part, Image | File) else 0


def _named_parts(kind: Kind, refusal: str, candidates: list[_Candidate], body: Any) -> list[Part]:
    """The parts that the refusal points to, by a path into the request, a name or an address."""
    parts = [each.part for each in candidates]
    at_paths = [_parts_at(path, body, parts) for path in dict.fromkeys(_PATH.findall(refusal))]
    if kind == "signature":  # Each is bound to all that came before it, so the later ones go too.
        return parts[min((parts.index(found[0]) for found in at_paths if found), default=len(parts)) :]
    named = [found[0] for found in at_paths if len({*map(digest, found)}) == 1]
    if kind == "tool" and not named:
        names = {name for pair in _TOOL_NAME.findall(refusal) for name in pair}
        return [part for part in parts if isinstance(part, ToolSpec) and part.name in names]
    if kind == "image" and (most := _IMAGE_COUNT.search(refusal) or _TOO_MANY_IMAGES.search(refusal)):
        keep = int(most[most.lastindex] if most.lastindex else 0) or len(parts) // 2
        newest = {*map(digest, parts[-keep:])} if keep else set()
        return [part for part in parts if digest(part) not in newest]
    return named or [part for part in parts if isinstance(part, Image) and part.url and part.url in refusal]


def _parts_at(path: str, node: Any, parts: list[Part]) -> list[Part]:
    """The parts in the deepest item that holds any, along a path such as `messages.2.content.0.image`."""
    found: list[Part] = []
    for step in re.findall(r"\w+", path):
        if step.isdigit():
            if not isinstance(node, list) or int(step) >= len(node):
                break
            text = encode(node := node[int(step)])
            found = [part for part in parts if _needle(part) in text] or found
        elif isinstance(node, dict):  # A step that is no key is the name of a type.
            node = node.get(step, node.get(re.sub("_(.)", lambda m: m[1].upper(), step), node))
    return found


def _needle(part: Part) -> bytes:
    """Bytes by which the part is found in an encoded request."""
    if isinstance(part, ToolSpec):
        return b'"name":' + encode(part.name)
    if isinstance(part, Assistant):
        data = encode(part.native and part.native.data)
        signed = re.search(rb'(?:ignature|encrypted_content|"data|"id)":("[^"]+")', data)
        return signed[1] if signed else data
    return (data64[1].encode() + b'"') if (data64 := inline(part)) else encode(getattr(part, "url", ""))


def _guesses(refusal: str, candidates: list[_Candidate]) -> list[Sequence[Part]]:
    """Sets of parts to leave out, the likeliest and smallest first."""
    attached = [each.part for each in candidates if isinstance(each.part, Image | File)]
    new = [each.part for each in candidates if each.new and isinstance(each.part, Image | File)]
    largest = sorted(new or attached, key=_size, reverse=True)[:MAX_SINGLE_GUESSES]
    tools = [each.part for each in candidates if isinstance(each.part, ToolSpec)]
    guesses: list[Sequence[Part]] = [
        [part for part in attached if attachments.is_damaged(part)],
        *([part] for part in largest),
        new,
        attached,
        [each.part for each in candidates if isinstance(each.part, Assistant)],
        *_tool_guesses(refusal, tools, MAX_SINGLE_GUESSES - len(largest)),
    ]
    return list({frozenset(map(digest, parts)): parts for parts in guesses if parts}.values())


def _tool_guesses(refusal: str, tools: list[ToolSpec], singles: int) -> list[list[ToolSpec]]:
    """Single tools, by the words that the refusal quotes and by rare features, and then all unusual ones."""
    quoted = [text.encode() for text in re.findall(r"""['"`]([^'"`\s]{2,})['"`]""", refusal)]
    features = {tool.name: schemas.unusual_features(tool.parameters) for tool in tools}
    users = Counter(feature for each in features.values() for feature in each)

    def suspicion(tool: ToolSpec) -> tuple[int, float, int]:
        text = encode(tool)
        return sum(each in text for each in quoted), sum(1 / users[f] for f in features[tool.name]), len(text)

    unusual = [tool for tool in tools if features[tool.name]]
    ranked = sorted(unusual if _VAGUE.search(refusal) else tools, key=suspicion, reverse=True)
    return [*([tool] for tool in ranked[:singles]), unusual]


def _describe(parts: Sequence[Part]) -> str:
    count = len({*map(digest, parts)})
    if names := [*dict.fromkeys(part.name for part in parts if isinstance(part, ToolSpec))]:
        subject = f"The tool {names[0]} is" if count == 1 else f"The tools {', '.join(names)} are"
        return f"{subject} left out, and the model is told."
    if isinstance(parts[0], Assistant):
        return f"The reasoning of {len(parts)} of the earlier replies is left out."
    if all(isinstance(part, File) for part in parts):
        return f"The model gets the text of {'the document' if count == 1 else f'{count} documents'}."
    return f"A note takes the place of {'the image' if count == 1 else f'{count} images or documents'}."
