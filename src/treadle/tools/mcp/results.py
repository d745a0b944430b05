"""What an MCP tool returned, as a model can take it."""

import base64
import json
import re
from collections.abc import Iterator

from mcp import types

from treadle.core.errors import ToolError
from treadle.core.messages import Image

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def unpack(result: types.CallToolResult) -> str | list[str | Image]:
    """The result's text, with its images if it has any. Raises `ToolError` for an error result."""
    parts = _content(result)
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise ToolError(text or "The tool failed, and gave no reason.")
    return parts if any(isinstance(part, Image) for part in parts) else text


def _content(result: types.CallToolResult) -> list[str | Image]:
    parts = [*map(_part, result.content)]
    data = result.structured_content
    if data is not None and all(block.type == "text" for block in result.content):
        text = "\n".join(map(str, parts))
        # Most servers repeat the data as text, and some give only a line about it.
        repeated = text.lstrip().startswith(("{", "[")) or set(_words(data)) <= set(_words(text))
        if not text or not repeated:
            parts.append(json.dumps(data, ensure_ascii=False))
    return parts


def _words(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)
    else:
        yield from re.findall(r"\w+", str(value).lower())


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[Resource {block.name}: {block.uri}] {block.description or ''}".rstrip()
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[Resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            data, kind = resource.blob, resource.mime_type
        case types.ImageContent() | types.AudioContent():
            data, kind = block.data, block.mime_type
    try:
        if kind in IMAGE_TYPES:
            return Image(base64.b64decode(data), kind)
    except ValueError:
        kind = f"damaged {kind}"
    return f"[Content that cannot be shown: {kind or 'binary data'}]"
