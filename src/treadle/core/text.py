"""Text made safe to encode, and short enough to show."""


def clean(text: str) -> str:
    """`text` as a plain `str` that UTF-8 can hold: surrogate pairs are joined, and lone halves replaced."""
    if type(text) is str and text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def clip(text: str, limit: int, gap: str = " … ") -> str:
    """The head and tail of `text`, `limit` characters in all, around `gap`."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    return text[: limit - tail] + gap + text[len(text) - tail :]


def head(text: str, size: int) -> str:
    """As much of the start of `text` as fits in `size` bytes."""
    return text[:size].encode()[:size].decode(errors="ignore")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
