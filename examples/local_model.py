"""Look up a number and add to it. A real model does it with: python examples/local_model.py local

With no argument a script stands in for the model, so that nothing is downloaded.
"""

import sys

from treadle import Agent
from treadle.testing import Script, call

TASK = "Look up the number for London, add 100 to it, and report the sum."


def lookup(name: str) -> int:
    """Look up the number for a name."""
    return {"London": 9, "Paris": 11}[name]


def calc(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


if __name__ == "__main__":
    script = Script(
        [
            call("lookup", name="London"),
            lambda request: call("calc", a=int(request.messages[-1].text), b=100),
            lambda request: f"The result is {request.messages[-1].text}.",
        ]
    )
    run = Agent(sys.argv[1] if sys.argv[1:] else script, tools=[lookup, calc]).run_sync(TASK)
    for message in run.messages:
        calls = [f"{each.name} {each.arguments}" for each in getattr(message, "tool_calls", ())]
        print(f"{message.role}:", *calls or [message.text])
    print(run.usage)
