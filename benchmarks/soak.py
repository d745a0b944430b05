"""Runs on three workers, which are killed, frozen and replaced while Postgres and Temporal each crash once.

    python benchmarks/soak.py [--runs 500] [--calm] [--latency 0.2] [--lease 15]

It starts its own servers on loopback, and exits with 1 if a promise was broken. What was billed is taken
from the model server, and what ran from a file that the tools write: neither relies on the journal.
With --calm nothing fails, and the figures are what a run costs.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
import urllib.request
import uuid
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import psutil
import psycopg

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.providers.server import Answer, Server
from tests.servers import PostgresServer
from tests.temporal.servers import TemporalServer, WorkerProcess
from treadle import Agent, Context, Journal, Limits, Price, RunFailed, load_model, tool
from treadle.temporal import Client

STEPS = 10
PRICE = Price(input=3, output=15)
BUDGET = 0.06
FAULTS = "kill freeze kill postgres stop kill freeze temporal kill stop freeze kill".split()  # noqa: SIM905
FEW_FAULTS = ["kill", "postgres", "freeze", "stop", "temporal"]


# What the workers import.


async def _execute(step: int, context: Context) -> str:
    receipt = uuid.uuid4().hex
    with Path(os.environ["SOAK_LEDGER"]).open("a") as ledger:
        ledger.write(f"{context.run_id} {step} {time.time()} {receipt}\n")
    await asyncio.sleep(float(os.environ["SOAK_LATENCY"]))
    return f"receipt {receipt} " + "and a line of text " * 10


once = tool(_execute, name="once")
again = tool(_execute, name="again", on_unknown="retry")
model = load_model("openai-chat:soak", base_url=os.environ.get("SOAK_MODEL"), price=PRICE, max_tokens=200)
journal = Journal(os.environ.get("SOAK_JOURNAL", "unused"), lease=float(os.environ.get("SOAK_LEASE", 15)))
agent = Agent(
    model, tools=[once, again], limits=Limits(steps=1_000, usd=BUDGET), journal=journal, name="soak"
)


class Provider:
    """Answers at the tenth step, except to a runaway. It bills each request on arrival, received or not."""

    def __init__(self, latency):
        self.latency, self.requests = latency, 0
        self.billed = Counter()
        self.results = defaultdict(dict)  # By run and step: each text that was seen, and when first.

    def __call__(self, seen):
        body, self.requests = seen.body, self.requests + 1
        id = body["messages"][0]["content"]
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        for step, text in enumerate(results):
            self.results[id, step].setdefault(text, time.time())
        step = len(results)
        if body.get("tool_choice") == "none" or (step == STEPS - 1 and not id.startswith("runaway")):
            message, reason = {"content": f"{id} is done"}, "stop"
        else:
            function = {"name": ("once", "again")[step % 2], "arguments": json.dumps({"step": step})}
            message, reason = {"tool_calls": [{"id": f"c{step}", "function": function}]}, "tool_calls"
        read, written = len(seen.data) // 4, min(40, body.get("max_tokens") or body["max_completion_tokens"])
        self.billed[id] += (read * PRICE.input + written * PRICE.output) / 1e6
        usage = {"prompt_tokens": read, "completion_tokens": written}
        reply = {"choices": [{"message": message, "finish_reason": reason}], "usage": usage}
        return Answer(reply, delay=self.latency)


class Fleet:
    def __init__(self, stack, options):
        self.stack, self.options = stack, options
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.postgres = stack.enter_context(PostgresServer())
        self.temporal = stack.enter_context(TemporalServer())
        self.provider = Provider(options.latency)
        self.variables = {
            "SOAK_MODEL": stack.enter_context(Server(self.provider)).url,
            "SOAK_LEDGER": str(self.folder / "ledger"),
            "SOAK_LATENCY": str(options.latency / 2),
            "SOAK_JOURNAL": self.postgres.url(),
            "SOAK_LEASE": str(options.lease),
            "OPENAI_API_KEY": "none",
        }
        self.names = itertools.count()
        self.workers = [worker.ready() for worker in [self.hire() for _ in range(3)]]
        self.faults = Counter()

    def hire(self):
        where = "benchmarks.soak:agent", "--temporal", self.temporal.address
        log = self.folder / f"worker{next(self.names)}.log"
        worker = WorkerProcess(*where, "--concurrency", self.options.concurrency, log=log, **self.variables)
        return self.stack.enter_context(worker)

    async def wreck(self, faults, requests):
        """Spread the faults over the first nine tenths of the work. They may overlap."""
        async with asyncio.TaskGroup() as group:
            for number, fault in enumerate(faults, 1):
                while (
                    self.provider.requests < 0.9 * requests * number / (len(faults) + 1) or not self.workers
                ):
                    await asyncio.sleep(0.01)
                self.faults[fault] += 1
                if fault == "postgres":
                    group.create_task(asyncio.to_thread(self.postgres.restart, crash=True, down=2))
                elif fault == "temporal":
                    group.create_task(asyncio.to_thread(self.temporal.restart, down=2))
                else:
                    group.create_task(asyncio.to_thread(self.strike, self.workers.pop(0), fault))

    def strike(self, worker, fault):
        if fault == "freeze":
            worker.send_signal(signal.SIGSTOP)
            time.sleep(self.options.lease * random.uniform(1.5, 2))
            worker.send_signal(signal.SIGCONT)
            return self.workers.append(worker)
        worker.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        worker.wait(120)
        assert fault == "kill" or worker.returncode == 0, worker.log.read_text()
        while True:  # As a supervisor would: a worker does not start while a server is down.
            try:
                return self.workers.append(self.hire().ready())
            except AssertionError as error:
                if "Cannot use" not in str(error):
                    raise

    def meters(self):
        """Counters of the two servers, and the CPU that each part has used."""
        with psycopg.connect(self.postgres.url()) as connection:
            transactions, wal, size = connection.execute(
                "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint, pg_current_wal_lsn() - '0/0',"
                " pg_database_size(current_database())"
            ).fetchone()
        found = Counter({"write transactions": transactions, "WAL bytes": int(wal), "database bytes": size})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = direct.open(f"http://127.0.0.1:{self.temporal.metrics_port}/metrics").read().decode()
        for labels, count in re.findall(r"^action\{(.*)\} (\S+)$", metrics, re.M):
            if 'namespace="default"' in labels:
                found["Temporal actions"] += float(count)
                found["Temporal actions: " + re.search('action_type="(.*?)"', labels)[1]] += float(count)
        parts = {
            "workers": self.workers,
            "Postgres": [self.postgres.process],
            "Temporal": [self.temporal.process],
        }
        found["CPU ms, client and model server"] = 1_000 * time.process_time()
        for name, processes in parts.items():
            for process in (psutil.Process(each.pid) for each in processes):
                found[f"CPU ms, {name}"] += 1_000 * sum(
                    sum(each.cpu_times()[:4]) for each in (process, *process.children())
                )
        return found


async def finish(client, ids):
    """Submit the runs, and wait for them as a backlog's owner would: not with a reader for each."""
    await asyncio.gather(*(submit_all(client, ids[lane::8]) for lane in range(8)))
    while await client.journal.runs("running", limit=1):
        await asyncio.sleep(0.2)


async def submit_all(client, ids):
    for id in ids:
        await client.submit(id, id=id)


async def outcome(client, id):
    try:
        return await client.wait(id)
    except RunFailed as failure:
        return failure.run


def audit(fleet, runs):
    """The figures, and the broken promises."""
    billed, results, starts = fleet.provider.billed, fleet.provider.results, defaultdict(list)
    for line in (fleet.folder / "ledger").read_text().splitlines():
        id, step, at, _ = line.split()
        if not id.startswith("warm"):
            starts[id, int(step)].append(float(at))
    broken = [f"{call} got two results" for call, seen in results.items() if len(seen) > 1]
    for call, times in starts.items():
        finished = [at for text, at in results[call].items() if text.startswith("receipt")]
        if len(times) > 1 and (call[1] % 2 == 0 or any(max(times) > at for at in finished)):
            broken.append(f"{call} was repeated")
    for run in runs:
        wanted = ("limit", "usd") if run.id.startswith("runaway") else ("done", None)
        if (run.status, run.reason) != wanted or (run.status == "done" and run.usage.steps != STEPS):
            broken.append(f"{run!r} did not end as {wanted}")
        if billed[run.id] > min(BUDGET, (run.usage.usd or 0) + 1e-9):
            broken.append(f"{run!r} was billed ${billed[run.id]:.4f}")
        ended = set()
        for event in run.events:
            if event.type == "call_ended":
                ended.add(event.result.call_id)
            elif event.type == "call_started" and event.call_id in ended:
                broken.append(f"{run.id} started {event.call_id} after its end")
    kinds = [Counter(event.type for event in run.events) for run in runs]
    figures = {
        "runs": dict(Counter(run.status for run in runs)),
        "faults": dict(fleet.faults),
        "takeovers": sum(each["resumed"] - 1 for each in kinds),
        "requests lost": sum(each["attempt_failed"] for each in kinds),
        "calls": len(starts),
        "unfinished calls run again, as their tool allows": sum(len(each) > 1 for each in starts.values()),
        "unfinished calls reported": sum(
            not text.startswith("receipt") for each in results.values() for text in each
        ),
        "usd billed": round(sum(billed[run.id] for run in runs), 4),
        "usd in the journal": round(sum(run.usage.usd or 0 for run in runs), 4),
        "usd billed to one run at most": round(max(billed.values()), 4),
        "usd limit of a run": BUDGET,
    }
    return figures, broken


async def soak(fleet, options):
    ids = [f"run-{number}" for number in range(options.runs)]
    if not options.calm:  # These never answer, so that only their limit ends them.
        for number in range(options.runs // 10):
            ids.insert(11 * number, f"runaway-{number}")
    journal = Journal(fleet.postgres.url(), lease=options.lease)
    async with Client(agent, journal=journal, address=fleet.temporal.address) as client:
        if options.calm:
            await finish(client, [f"warm-{number}" for number in range(9)])
            await asyncio.sleep(2)  # Temporal publishes its counters once a second.
        before, began = fleet.meters(), time.monotonic()
        async with asyncio.timeout(options.timeout), asyncio.TaskGroup() as group:
            group.create_task(finish(client, ids))
            if not options.calm:
                group.create_task(
                    fleet.wreck(FAULTS if options.runs >= 100 else FEW_FAULTS, len(ids) * STEPS)
                )
        seconds = time.monotonic() - began
        costs = {}
        if options.calm:
            await asyncio.sleep(2)
            costs = {name: round(used / len(ids), 1) for name, used in (fleet.meters() - before).items()}
        runs = [await outcome(client, id) for id in ids]
    figures, broken = audit(fleet, runs)
    figures |= {
        "seconds": round(seconds, 1),
        "steps per second": round(sum(r.usage.steps for r in runs) / seconds),
    }
    if costs:  # On a busy machine the fleet gets fewer cores, and the rate says little without them.
        busy = sum(used for name, used in costs.items() if name.startswith("CPU")) * len(ids) / 1_000
        figures |= {"cores used": round(busy / seconds, 2), "for each run": costs}
    return figures | {"broken": broken}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--calm", action="store_true", help="no faults: measure what a run costs")
    parser.add_argument("--latency", type=float, default=0.2, help="seconds for a reply; a tool takes half")
    parser.add_argument(
        "--lease", type=float, default=15, help="seconds until a silent worker counts as gone"
    )
    parser.add_argument("--concurrency", type=int, default=20, help="runs at a time on each worker")
    parser.add_argument(
        "--timeout", type=float, default=1_200, help="seconds after which the soak has failed"
    )
    options = parser.parse_args()
    with ExitStack() as stack:
        report = asyncio.run(soak(Fleet(stack, options), options))
    print(json.dumps(report, indent=2))
    return bool(report["broken"])


if __name__ == "__main__":
    sys.exit(main())
