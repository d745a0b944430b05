"""What the tests of teams and plans share."""

import itertools
import json
import re

from treadle import Agent, Run, tool
from treadle.testing import Script, call


def shop(paid, **options):
    """A tool that needs approval, and leaves its mark in `paid`."""

    @tool(**{"approval": True} | options)
    def refund(order: int) -> str:
        """Pay an order back."""
        paid.append(order)
        return f"Refunded {order}."

    return refund


def echo(request):
    return request.messages[-1].text


def relay(*calls, **script):
    """A model that makes these calls in one reply, and answers with their results."""

    def turn(request):
        results = [message.text for message in request.messages if message.role == "tool"]
        return " | ".join(results) if results else list(calls)

    return Script(itertools.repeat(turn), **script)


def boss(*team, name="boss", price=None, **options):
    """An agent that hands a task to each of its team at once."""
    calls = [call(each.name, task=f"Part {number}.") for number, each in enumerate(team, 1)]
    return Agent(relay(*calls, price=price), tools=list(dict.fromkeys(team)), name=name, **options)


def plan(*items):
    """A plan's JSON, from items such as "c: Add them. < a b", where c needs a and b."""
    parts = [re.fullmatch(r"(\w+): (.*?)(?: < (.*))?", item).groups("") for item in items]
    return json.dumps(
        {"items": [{"id": id, "task": task, "needs": needs.split()} for id, task, needs in parts]}
    )


def item_of(request):
    """The item of a plan that a request is about, or `None`."""
    found = re.search(r"Do only this part of it: (.*)", request.messages[0].text)
    return found and found[1]


def working(items=(), final=echo, **script):
    """A model with a list of turns for each item. It depends only on the request, so any process will do."""

    def turn(request):
        if (item := item_of(request)) is None:
            chosen = final
        elif request.tool_choice == "none":
            chosen = "Half done."
        else:
            turns = dict(items).get(item, [f"Did {item}"])
            chosen = turns[min(sum(each.role == "assistant" for each in request.messages), len(turns) - 1)]
        return chosen(request) if callable(chosen) else chosen

    return Script(itertools.repeat(turn), **script)


def states(run):
    return [(item.task, item.state) for item in run.plan]


def cuts(run):
    """The run as a crash after each of its events would leave it."""
    return [Run(run.id, run.events[:count]) for count in range(1, len(run.events))]
