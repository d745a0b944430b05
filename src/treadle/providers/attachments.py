"""Images and documents in a form that a model takes, or as text in their place. These functions block."""

from __future__ import annotations

import binascii
import logging
import re
from base64 import b64decode
from contextlib import suppress
from hashlib import sha256
from importlib.util import find_spec
from io import BytesIO
from typing import TypeVar

from treadle.core.messages import File, Image, Message, Request, ToolResult, User
from treadle.core.text import byte_length, clean, head
from treadle.documents import PDF, media_type, page_count, text_of
from treadle.providers.profiles import Profile

M = TypeVar("M", User, ToolResult)

SCALED_SIDE = 2_000
"""The longer side of an image that had to be made smaller. Claude takes no more in a request with many."""

_ASSUMED_WINDOW = 128_000

_log = logging.getLogger("treadle")


def digest(part: Image | File) -> str:
    return sha256(part.data or clean(getattr(part, "url", None) or "").encode()).hexdigest()[:12]


def cut_mark(file: File, size: int) -> str:
    """Stands among the digests of what was refused, for a document whose text must fit in `size` bytes."""
    return f"{digest(file)}<{size}"


def _cut(file: File, refused: frozenset[str], room: int) -> int:
    marks = [each.split("<") for each in refused if "<" in each]
    return min([room, *(int(size) for marked, size in marks if marked == digest(file))])


def fitted(message: M, model: str, profile: Profile, refused: frozenset[str], window: int | None) -> M:
    """`message` with only the images and PDFs that the model takes. Its text says what became of the rest."""
    images, files = [], []
    notes: list[str] = []
    for given in message.images:
        try:
            image, note = _image(given, profile)
        except ValueError as error:
            notes.append(f"(An image was left out here: {error}.)")
            _log.warning("%s gets a note in place of an image: %s.", model, error)
            continue
        if refused and digest(image) in refused:
            notes.append("(An image was left out here: the provider refused it.)")
        else:
            images.append(image)
            notes += [note] * bool(note)
    share = _room(message, window)
    for file in message.files:
        room = _cut(file, refused, share)
        if file.media_type != PDF and media_type(file.data) == PDF:
            file = File(file.data, PDF, file.name)
        if refused and digest(file) in refused:
            notes.append(_as_text(file, room, ", which the provider refused"))
        elif _takes(file, profile):
            files.append(file)
        else:
            notes.append(_as_text(file, room))
    if not notes and (images, files) == (message.images, message.files):
        return message
    return message.replace(text="\n\n".join(filter(None, [message.text, *notes])), images=images, files=files)


def documents_as_text(request: Request, window: int | None) -> Request:
    def plain(message: Message) -> Message:
        if message.role == "assistant" or not message.files:
            return message
        texts = [message.text, *(_as_text(file, _room(message, window)) for file in message.files)]
        return message.replace(text="\n\n".join(filter(None, texts)), files=[])

    return request.replace(messages=[*map(plain, request.messages)])


def pdf_tokens(file: File, profile: Profile) -> int:
    """A bound on what a PDF counts for: a picture of each page, and a token for each byte of its text."""
    if pages := page_count(file):
        return pages * profile.image_tokens + byte_length(text_of(file))
    pages = len(re.findall(rb"/Type\s*/Page\b", file.data))  # The provider may open what pypdf cannot.
    return max(1, pages) * profile.image_tokens + len(file.data)


def is_damaged(part: Image | File) -> bool:
    """Whether it cannot be opened here either."""
    if isinstance(part, File):
        return not page_count(part)
    if part.url or not has_pillow():
        return False
    import PIL.Image

    try:
        PIL.Image.open(BytesIO(part.data)).load()
    except Exception:  # Each decoder has errors of its own.
        return True
    return False


def _takes(file: File, profile: Profile) -> bool:
    fits = file.media_type == PDF and 0 < len(file.data) <= profile.pdf_bytes
    return fits and profile.pdf_pages > 0 and page_count(file) <= profile.pdf_pages


def _room(message: User | ToolResult, window: int | None) -> int:
    """The most bytes of text for one document, such that all of the message's fill about half the window."""
    left = 2 * (window or _ASSUMED_WINDOW)
    if len(message.files) > 1:  # What a short document does not need goes to the others.
        sizes = sorted(byte_length(text_of(file)) for file in message.files)
        for position, size in enumerate(sizes[:-1]):
            if size > (share := left // (len(sizes) - position)):
                return share
            left -= size
    return left


def _as_text(file: File, room: int, remark: str = "") -> str:
    name, whole = clean(file.name) or "a document", text_of(file)
    if len(text := head(whole, room)) < len(whole):
        shown = f"{len(text):,} of {len(whole):,} characters"
        _log.warning("The text of %s does not fit the context window. The model gets %s.", name, shown)
        text += f"\n(The rest does not fit: this is {shown}.)"
    return f"(The text of {name}{remark}:)\n{text}\n(End of the document.)"


def _image(image: Image, profile: Profile) -> tuple[Image, str]:
    """The image to send and a note on how it differs. `ValueError` says why none can be sent."""
    if profile.image_types == ():
        raise ValueError("this model takes no images")
    if image.url:
        if not (inline := re.match(r"data:([^;,]*)[^,]*;base64,", image.url)):
            return image, ""
        try:
            image = Image(b64decode(image.url[inline.end() :]), inline[1])
        except binascii.Error:
            raise ValueError("its base64 is not valid") from None
    if not image.data:
        raise ValueError("it is empty")
    shown, size = _header(image.data)
    kind = shown or image.media_type.lower().replace("image/jpg", "image/jpeg")
    if profile.image_types and kind not in profile.image_types:
        raise ValueError(f"it is {kind[:60]}, and this model takes only {', '.join(profile.image_types)}")
    side = profile.image_side or 1 << 30
    if len(image.data) <= profile.image_bytes and max(size) <= side:
        return image if kind == image.media_type else Image(image.data, kind), ""
    with suppress(Exception):  # Damaged, or too many pixels to decode.
        smaller, scaled = _scaled(image.data, min(side, SCALED_SIDE), profile.image_bytes)
        note = "(An image was scaled down from {}x{} to {}x{} pixels.)".format(*size, *scaled)
        return smaller, note if scaled != size else ""
    why = "could not be made smaller" if has_pillow() else "scaling it down needs treadle's `images` extra"
    raise ValueError(f"it is too large for this model ({len(image.data):,} bytes), and {why}")


def has_pillow() -> bool:
    """It is an extra, since it is nearly half as large as all the rest of an install."""
    return find_spec("PIL") is not None


def _header(data: bytes) -> tuple[str | None, tuple[int, int]]:
    """The type and size that the bytes show. A type that a tool or a file's name gives is often wrong."""
    kind = media_type(data)
    if not has_pillow():
        return kind, (0, 0)
    import PIL.Image

    try:
        with PIL.Image.open(BytesIO(data)) as opened:
            return kind or opened.get_format_mimetype(), opened.size
    except PIL.Image.DecompressionBombError:
        return kind, (1 << 31, 1 << 31)
    except Exception:  # The provider decides.
        return kind, (0, 0)


def _scaled(data: bytes, side: int, most_bytes: int) -> tuple[Image, tuple[int, int]]:
    import PIL.Image
    import PIL.ImageOps

    with PIL.Image.open(BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP")) as opened:
        opened.thumbnail((side, side))
        upright = PIL.ImageOps.exif_transpose(opened).convert("RGBA")
        formats = ("JPEG",) if opened.format in ("JPEG", "MPO") else ("PNG", "JPEG")
    picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    while True:
        for name in formats:
            picture.save(out := BytesIO(), name, quality=85)
            if out.tell() <= most_bytes or max(picture.size) < 64:
                return Image(out.getvalue(), f"image/{name.lower()}"), picture.size
        picture = picture.reduce(2)
