"""What a run starts from: a task, earlier messages from anywhere, or the first steps of another run."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from treadle.core import wording
from treadle.core.errors import ConfigError
from treadle.core.events import Ended, Replied, Stored
from treadle.core.messages import Assistant, File, Image, Message, ToolCall, ToolResult, User, with_unique_ids
from treadle.core.state import Tree

Task = str | User | Sequence[str | Image | File]


def as_user(task: Task) -> User:
    """A message from text, or from a list of text, images and files."""
    if isinstance(task, str):
        task = User(task)
    elif not isinstance(task, User):
        parts = task if isinstance(task, list | tuple) else [task]
        if strays := [part for part in parts if not isinstance(part, str | Image | File)]:
            raise ConfigError(
                f"A task is text, or a list of text, Image and File, not {type(strays[0]).__name__}. "
                "Earlier messages go in history=."
            )
        text = "\n\n".join(part for part in parts if isinstance(part, str))
        images = [part for part in parts if isinstance(part, Image)]
        task = User(text, images, [part for part in parts if isinstance(part, File)])
    if not task.text.strip() and not task.images and not task.files:
        raise ConfigError("The message is empty. Say what the agent should do.")
    return task


def conversation(history: Iterable[Message | Mapping[str, Any]]) -> list[Message]:
    """Each call gets one result, right after it. A result whose call was trimmed away is dropped."""
    if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
        raise ConfigError(
            f"history is a list of messages, such as run.messages, not a {type(history).__name__}."
        )
    messages: list[Message] = []
    taken: set[str] = set()
    given = [_read(item, position) for position, item in enumerate(history)]
    for position, message in enumerate(given):
        if isinstance(message, Assistant) and message.tool_calls:
            rest = (given[at] for at in range(position + 1, len(given)))
            turn = itertools.takewhile(lambda later: not isinstance(later, Assistant), rest)
            results = [later for later in turn if isinstance(later, ToolResult)]
            calls = with_unique_ids(message.tool_calls, taken, len(taken))
            taken.update(call.id for call in calls)
            same = calls == list(message.tool_calls)
            messages.append(message if same else replace(message, tool_calls=calls, native=None))
            for old, call in zip(message.tool_calls, calls, strict=True):
                if result := next((each for each in results if each.call_id == old.id), None):
                    results.remove(result)
                    messages.append(replace(result, call_id=call.id, name=call.name))
                else:
                    messages.append(wording.interrupted(call, started=True))
        elif isinstance(message, User) or (isinstance(message, Assistant) and message.text.strip()):
            messages.append(message)
    return messages


def _read(item: Message | Mapping[str, Any], position: int) -> Message:
    """A message as it is, or from a dict in its own or the Chat Completions form."""
    if isinstance(item, User | Assistant | ToolResult):
        return item
    with suppress(AttributeError, KeyError, TypeError, msgspec.ValidationError):  # The form of `to_dict`.
        kind = {"user": User, "assistant": Assistant, "tool": ToolResult}[item["role"]]
        if item.keys() <= {"role", *kind.__struct_fields__}:
            return cast(Message, msgspec.convert(item, kind))
    try:
        # Another API's form would read as empty.
        if not item.keys() & {"content", "text", "tool_calls"}:
            raise KeyError("content")
        content = item.get("content") or item.get("text") or ""
        parts: list[Any] = [{"text": content}] if isinstance(content, str) else content
        text = "\n".join(part["text"] for part in parts if not part.keys() & {"image_url", "file"})
        images = [_image(part["image_url"]["url"]) for part in parts if "image_url" in part]
        files = [_file(part["file"]) for part in parts if "file" in part]
        match item["role"]:
            case "user":
                return User(text, images, files)
            case "system" | "developer":
                return User(f"Instructions for this conversation:\n{text}" if text else "")
            case "assistant":
                calls = [
                    (call.get("id"), call.get("function", call)) for call in item.get("tool_calls") or ()
                ]
                return Assistant(text, [ToolCall.parse(id, f["name"], f.get("arguments")) for id, f in calls])
            case "tool":
                id = item.get("tool_call_id") or item.get("call_id") or ""
                return ToolResult(id, text, images=images, files=files)
        cause = f"its role is {item['role']!r}"
    except KeyError as error:
        cause = f"it lacks {error}"
    except (AttributeError, TypeError, ValueError):
        cause = "it has another shape"
    raise ConfigError(
        f"Cannot read history[{position}]: {cause}. Pass a run's messages, or Chat Completions dicts "
        'such as {"role": "user", "content": "..."}.'
    )


def _file(fields: Mapping[str, Any]) -> File:
    media_type, _, data = fields["file_data"].removeprefix("data:").rpartition(";base64,")
    return File(base64.b64decode(data), media_type or "application/pdf", fields.get("filename") or "")


def _image(url: str) -> Image:
    media_type, inline, data = url.removeprefix("data:").partition(";base64,")
    return Image(base64.b64decode(data), media_type) if inline else Image(url=url)


def through_step(id: str, events: Sequence[Stored], step: int) -> Sequence[Stored]:
    """The log up to the end of a step of the run's own agent, results included. Step 0 is the task alone."""
    tree, steps = Tree(), 0
    for count, event in enumerate(events):
        if steps == step and count and not (tree.root.calls or tree.root.awaits_message):
            done = next(
                (each for each in events[count:] if not each.path and isinstance(each, Ended | Replied)), None
            )
            answered = tree.root.draft.reply and isinstance(done, Ended) and done.status == "done"
            return events[: done.seq if answered and done else count]
        steps += isinstance(event, Replied) and not event.path and not tree.root.limited
        tree.apply(event)
    if steps != step:
        raise ConfigError(f"Run {id} has {steps} steps, so step must be from 0 to {steps}, not {step!r}.")
    return events
