"""Kill real processes in the middle of a run with parallel side effects, resume, and check the promises.

    python benchmarks/crashes.py [--kills 200] [--seed 0] [--journal postgresql://...]

A kill comes a seeded random time after a seeded random sign of life: the start of the process, a request
to the model, or the start or end of a tool. Each run is killed up to twice, so that recovery is hit too.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from treadle import Agent, Context, Journal, Limits, RunNotFound, load_model, tool

STEPS, TOOLS = 3, ("pay", "ship", "pay", "ship")
SIGNS = 2 + STEPS * (1 + 2 * len(TOOLS))  # In a run that is left alone.
USD_IN, USD_OUT, LIMIT = 2.5, 10.0, 1.0

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "aiohttp",
        "psycopg",
        "treadle.agent",
        "treadle.journals",
        "treadle.providers.hosted",
        "treadle.tools.schema",
    ]
)


def work(location, id, url, signs):
    """The process that gets killed."""

    def effect(name, ticket, context):
        signs.send(("start", name, ticket, context.idempotency_key))
        time.sleep(random.Random(ticket).uniform(0, 0.01))
        signs.send(("end", name, ticket, context.idempotency_key))
        return f"{name} {ticket}: done"

    @tool(on_unknown="report")
    def pay(ticket: str, context: Context) -> str:
        """Pay."""
        return effect("pay", ticket, context)

    @tool(on_unknown="retry")
    def ship(ticket: str, context: Context) -> str:
        """Ship."""
        return effect("ship", ticket, context)

    model = load_model(
        "openai-chat:m", base_url=url, api_key="none", price=(USD_IN, USD_OUT), context_window=10**5
    )
    agent = Agent(model, tools=[pay, ship], journal=location, limits=Limits(usd=LIMIT))
    signs.send(("ready",))
    agent.run_sync("Pay and ship.", id=id)


class Billing(BaseHTTPRequestHandler):
    """Chat Completions. It bills a request as soon as it has read it, whether or not the reply is heard."""

    def do_POST(self):
        trial, size = self.server.trial, int(self.headers["Content-Length"])
        if len(body := self.rfile.read(size)) < size:
            return
        usage = {"prompt_tokens": size // 4, "completion_tokens": 100}
        trial.bills.append((usage["prompt_tokens"] * USD_IN + usage["completion_tokens"] * USD_OUT) / 1e6)
        trial.sender.send(("request",))
        time.sleep(0.005)
        message = {"role": "assistant", "content": "All done."}
        if sum(each["role"] == "assistant" for each in json.loads(body)["messages"]) < STEPS:
            calls = [self.call(name, f"t{len(trial.bills)}-{n}") for n, name in enumerate(TOOLS)]
            message |= {"content": None, "tool_calls": calls}
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "stop" if message["content"] else "tool_calls",
        }
        data = json.dumps({"choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def call(self, name, ticket):
        function = {"name": name, "arguments": json.dumps({"ticket": ticket})}
        return {"id": ticket, "type": "function", "function": function}

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass


class Trial:
    """One run, with all that the world outside the journal has seen of it."""

    def __init__(self, location, url):
        self.location, self.url, self.id = location, url, uuid.uuid4().hex
        self.signs, self.sender = processes.Pipe(duplex=False)
        self.bills, self.faults = [], []
        self.starts, self.ends, self.finished = defaultdict(list), set(), set()

    def drive(self, kill_after=None, delay=0.0):
        """Run a process to its end or its death. Returns the run, and whether the kill came in time."""
        process = processes.Process(target=work, args=(self.location, self.id, self.url, self.sender))
        process.start()
        seen, deadline = 0, time.monotonic() + 120
        while seen != kill_after and process.is_alive() and time.monotonic() < deadline:
            if self.signs.poll(0.01):
                self.hear(*self.signs.recv())
                seen += 1
        time.sleep(delay)
        process.kill()
        process.join()
        while self.signs.poll():
            self.hear(*self.signs.recv())
        self.expect(seen == kill_after or process.exitcode == 0, f"a process ended with {process.exitcode}")
        run = self.audit()
        return run, seen == kill_after and not (run and run.status == "done")

    def hear(self, what, name=None, ticket=None, key=None):
        if what == "start":
            self.expect(ticket not in self.finished, f"the finished call {ticket} ran again")
            self.expect(name == "ship" or not self.starts[ticket], f"the report call {ticket} started twice")
            self.starts[ticket].append(key)
            self.expect(key == self.starts[ticket][0], f"the retry call {ticket} changed its key")
        if what == "end":
            self.ends.add(ticket)

    def audit(self):
        try:
            run = asyncio.run(Journal(self.location).get(self.id))
        except RunNotFound:
            return self.expect(
                not self.bills and not self.starts, "work was done for a run that is not stored"
            )
        stored = Counter(event.call_id for event in run.events if event.type == "call_started")
        for ticket, keys in self.starts.items():
            self.expect(len(keys) <= stored[ticket], f"{ticket} started without a stored start")
        spent, billed = run.usage.usd or 0, sum(self.bills)
        self.expect(billed - 1e-9 <= spent <= LIMIT, f"${spent} is recorded, and ${billed} was billed")
        self.finished = {event.result.call_id for event in run.events if event.type == "call_ended"}
        return run

    def finish(self):
        run, _ = self.drive()
        if not run or run.status != "done":
            return self.faults.append(f"it did not finish: {run!r}")
        calls = [
            call.id for message in run.messages if message.role == "assistant" for call in message.tool_calls
        ]
        results = [message for message in run.messages if message.role == "tool"]
        self.expect(len(calls) == STEPS * len(TOOLS), f"there were {len(calls)} calls")
        self.expect([result.call_id for result in results] == calls, "calls and results do not pair up")
        self.expect(len({keys[0] for keys in self.starts.values()}) == len(self.starts), "calls share a key")
        for result in results:
            unknown = result.name == "pay" and result.is_error
            self.expect(unknown or (result.call_id in self.ends and not result.is_error), f"wrong: {result}")
        return run

    def expect(self, holds, fault):
        if not holds:
            self.faults.append(fault)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--journal", help="by default, a new SQLite file for each run")
    options = parser.parse_args()
    chance, totals = random.Random(options.seed), Counter(kills=0, runs=0, faults=0)
    with tempfile.TemporaryDirectory() as folder, ThreadingHTTPServer(("127.0.0.1", 0), Billing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        while (
            totals["kills"] < options.kills and totals["faults"] < 10 and totals["runs"] < 10 * options.kills
        ):
            totals["runs"] += 1
            location = options.journal or str(Path(folder, f"{totals['runs']}.db"))
            trial = server.trial = Trial(location, f"http://127.0.0.1:{server.server_port}/v1")
            first = chance.randint(1, SIGNS)
            for point in (first, chance.randint(1, SIGNS - first + 1)):
                if totals["kills"] < options.kills:
                    totals["kills"] += trial.drive(point, delay=chance.uniform(0, 0.006))[1]
            if run := trial.finish():
                totals["requests cut off"] += sum(event.type == "attempt_failed" for event in run.events)
                totals["calls reported"] += sum(
                    each.role == "tool" and each.is_error for each in run.messages
                )
                totals["calls retried"] += sum(len(keys) > 1 for keys in trial.starts.values())
            totals["faults"] += len(trial.faults)
            for fault in trial.faults:
                print(f"run {totals['runs']}: {fault}", file=sys.stderr)
        server.shutdown()
    print(json.dumps(totals))
    return bool(totals["faults"] or totals["kills"] < options.kills)


if __name__ == "__main__":
    sys.exit(main())
