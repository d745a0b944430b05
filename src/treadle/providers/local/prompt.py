"""A request as chat turns that a small model can follow.

The format matters more than the model: with its own template's tool format, a small model answers too early,
guesses values and gives up at the first error. A longer history only adds turns, so the runtime can reuse
its work on the earlier ones.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.core.messages import Assistant, Message, Request, ToolCall, ToolResult, ToolSpec, User
from treadle.core.text import clip

Turn = tuple[str, str]
"""A role and what it says."""

REMINDER_CHARS = 600
"""How much of the task, and of a call, is repeated beside each result."""

SYSTEM = (
    "You complete tasks by calling tools, one at a time. Reply with one JSON object: "
    '{"tool": name, "arguments": {...}} to call a tool, or {"answer": ...} when the whole task is done. '
    "Never guess a value that a tool can give you. If a call fails, read the error and try another way."
)


def turns(request: Request) -> list[Turn]:
    """The system turn, if there is one, and then user and assistant by turns."""
    shape = ""
    if request.output_schema is not None:
        shape = f"Give the answer as JSON: {_type(request.output_schema, request.output_schema)}"
    if not request.tools:
        system = _paragraphs(request.instructions, shape)
        return _merged([("system", system), *map(_plain, request.messages)])
    tools = "\n".join(["Tools:", *map(_signature, request.tools)])
    opening = _paragraphs("That task is over. Here is a new one.", tools, request.instructions, shape)
    steps = _steps(request.messages, structured=bool(shape), closing=request.tool_choice == "none")
    return _merged([("system", SYSTEM), *_EXAMPLE, ("user", opening), *steps])


def _steps(messages: Sequence[Message], *, structured: bool = False, closing: bool = False) -> Iterator[Turn]:
    task = ""
    calls: dict[str, ToolCall] = {}
    working = False  # What the user says between a result and the next reply is a remark, not a new task.
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if isinstance(message, User):
            if not working:
                task = clip(message.text, REMINDER_CHARS)
            yield "user", message.text if working else f"Task: {message.text}"
        elif isinstance(message, Assistant):
            calls = {call.id: call for call in message.tool_calls}
            working = bool(calls)
            if not calls:
                yield "assistant", _json({"answer": _decoded(message.text) if structured else message.text})
        else:
            # Calls that another model made together are shown one by one, as this model must make them.
            if call := calls.get(message.call_id):
                yield "assistant", _json({"tool": call.name, "arguments": call.arguments})
            yield "user", _result(call, message)
            if closing and following is None:
                yield "user", f"Task: {task}\nAnswer now, from the results so far."
            elif not isinstance(following, User):
                yield "user", f"Task: {task}\n{_AFTER_ERROR if message.is_error else _AFTER_RESULT}"


_AFTER_RESULT = "If any part of the task is still open, call the next tool. Otherwise, answer."
_AFTER_ERROR = "That call did not work. Correct it, or call another tool to find out what you need."


def _result(call: ToolCall | None, result: ToolResult) -> str:
    source = result.name or "The tool"
    if call:
        arguments = ", ".join(f"{name}={_json(value)}" for name, value in call.arguments.items())
        source = f"{call.name}({clip(arguments, REMINDER_CHARS)})"
    text = _paragraphs(result.text, *["(an image, which you cannot see)"] * len(result.images))
    return f"{source} {'failed' if result.is_error else 'returned'}:\n{text or '(nothing)'}"


def _plain(message: Message) -> Turn:
    if isinstance(message, ToolResult):
        return "user", _result(None, message)
    if isinstance(message, User):
        return "user", message.text
    calls = [f"I call {call.name} with {_json(call.arguments)}." for call in message.tool_calls]
    return "assistant", _paragraphs(message.text, *calls)


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    """Many chat templates refuse two turns of one role in a row."""
    merged: list[Turn] = []
    for role, text in turns:
        if merged and merged[-1][0] == role:
            merged[-1] = role, _paragraphs(merged[-1][1], text)
        elif text or role != "system":
            merged.append((role, text))
    return merged


def _signature(tool: ToolSpec) -> str:
    """One line, such as `- add(a: integer, b?: integer): The sum.`"""
    description = " ".join(tool.description.split())
    return f"- {tool.name}({_fields(tool.parameters, tool.parameters)}){description and ': '}{description}"


def _fields(schema: dict[str, Any], root: dict[str, Any], inside: tuple[str, ...] = ()) -> str:
    fields = []
    for name, field in schema.get("properties", {}).items():
        text = f"{name}{'' if name in schema.get('required', ()) else '?'}: {_type(field, root, inside)}"
        if isinstance(field, dict) and field.get("default") is not None:
            text += f" = {_json(field['default'])}"
        if isinstance(field, dict) and field.get("description"):
            text += f" ({' '.join(field['description'].split())})"
        fields.append(text)
    return ", ".join(fields)


def _type(schema: Any, root: dict[str, Any], inside: tuple[str, ...] = ()) -> str:
    """A schema in few tokens. `inside` holds the references being spelled out, which may be recursive."""
    match schema:
        case {"$ref": str(ref)}:
            if ref in inside or len(inside) > 3:
                return "object"
            target: Any = root
            for key in ref.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return _type(target, root, (*inside, ref))
        case {"const": value}:
            return _json(value)
        case {"enum": values}:
            return " | ".join(map(_json, values))
        case {"properties": dict()}:
            return f"{{{_fields(schema, root, inside)}}}"
        case {"anyOf": options} | {"oneOf": options} | {"allOf": [_] as options}:
            return " | ".join(_type(option, root, inside) for option in options)
        case {"prefixItems": items}:
            return f"[{', '.join(_type(item, root, inside) for item in items)}]"
        case {"items": item}:
            return f"[{_type(item, root, inside)}, ...]"
        case {"format": "date"}:
            return '"YYYY-MM-DD"'
        case {"type": "string", "format": str(name)} | {"type": str(name)}:
            return name
        case {"type": list(names)}:
            return " | ".join(names)
    return "any"


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _example() -> list[Turn]:
    """A worked task on a subject of its own, in which a call fails and is corrected."""
    tools = (
        "Tools:\n"
        "- get_recipe(title: string): The ingredients of a recipe.\n"
        "- list_recipes(): The titles of all recipes.\n"
        "- multiply(x: number, y: number): The product of two numbers."
    )
    messages: list[Message] = [User("How much flour do I need for 3 batches of pancakes?")]
    calls: list[tuple[str, dict[str, Any], str]] = [
        ("get_recipe", {"title": "pancakes"}, "No recipe has that title."),
        ("list_recipes", {}, '["Onion soup", "Sunday pancakes"]'),
        ("get_recipe", {"title": "Sunday pancakes"}, "2 eggs, 240 g flour, 500 ml milk"),
        ("multiply", {"x": 240, "y": 3}, "720"),
    ]
    for step, (name, arguments, text) in enumerate(calls):
        messages += [Assistant("", [ToolCall("", name, arguments)]), ToolResult("", text, is_error=step == 0)]
    return [("user", tools), *_steps([*messages, Assistant("You need 720 g of flour.")])]


_EXAMPLE = _example()
