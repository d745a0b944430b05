"""What the tests of the loop share."""

import itertools

from treadle import Assistant, ToolResult
from treadle.core.wording import signature
from treadle.testing import Script, call


def lookup(name: str) -> int:
    """The number of a city."""
    return {"London": 9, "Paris": 11}[name]


def calc(a: int, b: int) -> int:
    """The sum of two numbers."""
    return a + b


def endless(closing="So far, so good.", name="calc", **script):
    """A model that calls a tool with new arguments until calls are forbidden."""
    count = itertools.count()

    def turn(request):
        return closing if request.tool_choice == "none" else call(name, a=next(count), b=1)

    return Script(itertools.repeat(turn), **script)


def render(messages):
    lines = []
    for message in messages:
        if isinstance(message, ToolResult):
            lines.append(f"{'error' if message.is_error else 'result'}: {message.text}")
        else:
            lines += [f"{message.role}: {message.text}"] * bool(message.text)
            lines += [f"call: {signature(each)}" for each in getattr(message, "tool_calls", ())]
    return lines


def results(run):
    return [message for message in run.messages if isinstance(message, ToolResult)]


def assert_valid(messages):
    """Each call has an id of its own, and its one result follows it, in call order."""
    seen, due = set(), []
    for message in messages:
        if isinstance(message, ToolResult):
            assert due and message.call_id == due.pop(0)
            continue
        assert not due
        if isinstance(message, Assistant):
            assert message.text.strip() or message.tool_calls
            due = [each.id for each in message.tool_calls]
            assert all(due) and len(set(due)) == len(due) and not seen & set(due)
            seen.update(due)
    assert not due


def of_type(run, type):
    return [event for event in run.events if event.type == type]


def stateless(*turns):
    """A model whose turn depends only on the request, so that any process can go on with its run."""

    def turn(request):
        chosen = turns[min(sum(message.role == "assistant" for message in request.messages), len(turns) - 1)]
        return chosen(request) if callable(chosen) else chosen

    return Script(itertools.repeat(turn))
