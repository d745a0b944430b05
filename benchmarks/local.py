"""How many simple tasks a local model gets right: python benchmarks/local.py [--model M] [TASK ...]

A task passes if the run is done, its answer holds the expected text, and any file is as expected.
"""

import argparse
import asyncio
import datetime
import resource
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from treadle import Agent, Limits, ToolError, load_model
from treadle.tools import files


def find(table, key):
    if key not in table:
        raise ToolError(f"Nothing is known of {key!r}.")
    return table[key]


def lookup(name: str) -> int:
    """Look up the number for a name."""
    return find({"London": 9, "Paris": 11}, name)


def calc(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def get_stock_price(ticker: str, date: datetime.date) -> float:
    """Closing price of a stock on one day."""
    return find({"AAPL 2026-06-11": 211.42, "AAPL 2026-05-11": 198.15}, f"{ticker} {date}")


def population(town: str) -> int:
    """How many people live in a town."""
    return find({"Eastwick": 4817, "Marlow": 12396}, town)


def find_customer(name: str) -> dict:
    """A customer's record, by name."""
    return find({"Acme Tools": {"customer_id": "C-731", "city": "Leeds"}}, name)


def latest_order(customer_id: str) -> dict:
    """A customer's latest order."""
    return find({"C-731": {"order": 5520, "status": "held at customs"}}, customer_id)


FILES = {
    "notes.txt": "The boiler was serviced in March.\nThe spare key is under the blue flowerpot.\n",
    "conf/service.ini": "[server]\nport = 8443\nworkers = 6\n",
    "maths.py": "def add(a, b):\n    return a - b\n",
}


@dataclass
class Task:
    text: str
    tools: list | None = None  # By default, the file tools on a copy of FILES.
    answer: tuple[str, ...] = ()
    after: dict[str, str] = field(default_factory=dict)


TASKS = {
    "city": Task(
        "Look up the number for London, add 100 to it, and report the sum.", [lookup, calc], ("109",)
    ),
    "prices": Task(
        "What did AAPL close at on 2026-06-11, and on 2026-05-11?", [get_stock_price], ("211.42", "198.15")
    ),
    "populations": Task(
        "How many people live in Eastwick and Marlow together?", [population, calc], ("17213",)
    ),
    "order": Task(
        "What is the status of Acme Tools' latest order?", [find_customer, latest_order], ("customs",)
    ),
    "read": Task("According to notes.txt, where is the spare key?", answer=("flowerpot",)),
    "find": Task("Which port does the server use? It is set in one of the files here.", answer=("8443",)),
    "write": Task("Create a file hello.txt that says: Hello, world", after={"hello.txt": "Hello, world"}),
    "edit": Task(
        "In conf/service.ini, change the number of workers to 12.",
        after={"conf/service.ini": "[server]\nport = 8443\nworkers = 12"},
    ),
    "fix": Task(
        "The function in maths.py gives wrong results. Fix it.",
        after={"maths.py": "def add(a, b):\n    return a + b"},
    ),
}


async def attempt(model, task, root):
    for name, text in FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    agent = Agent(model, tools=task.tools or files(root), limits=Limits(steps=6, seconds=None))
    run = await agent.run(task.text)
    passed = (
        run.status == "done"
        and all(part in run.text.replace(",", "") for part in task.answer)
        and all((root / n).is_file() and (root / n).read_text().strip() == t for n, t in task.after.items())
    )
    return run, passed


def stopwatch():
    """Other work on the machine stretches the first figure far more than the second."""
    wall, cpu = time.monotonic(), time.process_time()
    return lambda: f"{time.monotonic() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU"


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local")
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(sorted(unknown))}")
    model, names, score = load_model(options.model), options.tasks or [*TASKS], 0
    took = stopwatch()
    async with model:
        print(f"loaded: {took()}")
    for name in names:
        took = stopwatch()
        with tempfile.TemporaryDirectory() as root:
            run, passed = await attempt(model, TASKS[name], Path(root))
        score += passed
        print(f"{'pass' if passed else 'FAIL'} {name}: {run.usage}, {took()}")
        for message in run.messages:
            for call in getattr(message, "tool_calls", ()):
                print(f"    {call.name} {call.arguments}")
        print(f"    {run.text!r}", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{score} of {len(names)}; peak memory {peak:,} (KiB on Linux)")


if __name__ == "__main__":
    asyncio.run(main())
