"""One task, step by step and with a plan: `python examples/plan_or_not.py [MODEL]`.

Without a model, scripts stand in. They count a token for every four bytes of messages and instructions.
"""

import itertools
import json
import re
import sys

from treadle import Agent, Request
from treadle.testing import Script, call

SALES = {"north": 120, "south": 340, "east": 95, "west": 210}
TASK = f"Read the report of each region ({', '.join(SALES)}). Which sold the most?"


def read_report(region: str) -> str:
    """A region's sales report."""
    return f"The {region} sold {SALES[region]} units. " + "Footfall and returns were as usual. " * 60


def one_by_one() -> Script:
    return Script([*(call("read_report", region=region) for region in SALES), "The south, with 340 units."])


def by_plan() -> Script:
    def turn(request: Request) -> object:
        item, last = re.search(r"Read the (\w+) report", request.messages[0].text), request.messages[-1]
        if item is None:
            return "The south, with 340 units."
        return last.text.partition(". ")[0] if last.role == "tool" else call("read_report", region=item[1])

    items = [{"id": region, "task": f"Read the {region} report."} for region in SALES]
    return Script(itertools.chain([json.dumps({"items": items})], itertools.repeat(turn)))


model = sys.argv[1] if sys.argv[1:] else None
agents = {
    "step by step": Agent(model or one_by_one(), tools=[read_report]),
    "planned": Agent(model or by_plan(), tools=[read_report], planner=True),
}
for way, agent in agents.items():
    run = agent.run_sync(TASK)
    print(f"{way}: {run.usage.steps} steps, {run.usage.tokens:,} tokens. {run.text}")
    for item in run.plan or ():
        print(f"  {item.id}. [{item.state}] {item.task} {item.result}")
