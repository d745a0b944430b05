"""What each fast path saves of a step, or of a cold start. One that saves under 2% should go.

    python benchmarks/fast_paths.py [--pairs 600]

The step is that of overhead.py. Short runs with and without one fast path take turns in one process, and the
figure is the median of the pairs' ratios of CPU time.
"""

import argparse
import asyncio
import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import aiohttp
from overhead import guarded, serve

from treadle.journals.leases import Lease
from treadle.journals.tables import Tables
from treadle.providers.fitting import Fitter
from treadle.providers.watchdog import Watch, Watchdog
from treadle.runtime import threads


class FutureJob(Future):
    """`threads.Job`, made of the standard library's parts."""

    run = threads.Job.run

    def finish(self, value, error=None):
        self.set_exception(error) if error else self.set_result(value)

    def join(self, timeout):
        wait([self], timeout)

    async def wait(self):
        if not self.done():
            return await asyncio.wrap_future(self)
        await asyncio.sleep(0)
        return self.result()


def on_a_new_thread(work):
    job = threads.Job()
    threading.Thread(target=job.run, args=[work], daemon=True).start()
    return job


IDLE_WATCH = Watch(None, 0, 0, 0)

# For each: the options of the run, how many runs go at once, and the patches that take the fast path away.
WITHOUT = {
    "nothing, to show the noise": ({}, 1, []),
    "reusing threads": ({}, 1, [(threads, "start", on_a_new_thread)]),
    "blocking briefly on a sync tool": ({}, 1, [(threads, "BRIEF_SECONDS", 0)]),
    "blocking again after a slow call": ({}, 200, [(threads, "BACKOFF_CALLS", 10**9)]),
    "Job in place of Future": ({}, 1, [(threads, "Job", FutureJob)]),
    "not fitting a plain request": ({}, 1, [(Fitter, "unchanged", lambda *_: None)]),
    "one timer for all silences": (
        {"stream": True},
        1,
        [(Watchdog, "watch", lambda *_, **__: IDLE_WATCH), (aiohttp.ClientTimeout, "sock_read", 120.0)],
    ),
    "writing on the event loop": ({"journal": True}, 1, [(Lease, "append_now", lambda *_, **__: False)]),
    "checking the lease within the write": ({"journal": True}, 1, [(Tables, "extend", lambda *_: False)]),
}


async def cpu(run, at_once, patches):
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(patch.object(*each))
        start = time.process_time()
        await asyncio.gather(*(run(20 if at_once == 1 else 10) for _ in range(at_once)))
        return time.process_time() - start


async def compare(url, pairs):
    print(f"{'Saved by':<38}{'median':>7}  quartiles")
    for name, (options, at_once, without) in WITHOUT.items():
        with tempfile.TemporaryDirectory() as folder:
            journal = Path(folder, "runs.db") if "journal" in options else None
            async with guarded(url, **options | {"journal": journal}) as run:
                await run(20)
                saved = []
                for pair in range(pairs if at_once == 1 else max(2, pairs // 24)):
                    order = [without, []][:: 1 if pair % 2 else -1]
                    times = {change is without: await cpu(run, at_once, change) for change in order}
                    saved.append(1 - times[False] / times[True])
        report(name, saved)


COLD_START = """
import asyncio, contextlib, sys, time
from treadle import collector
if sys.argv[2] == "without":
    collector.paused = contextlib.nullcontext
from treadle import Agent, load_model
def read_page(page: int) -> str:
    return "A page."
model = load_model("openai-chat:gpt-4o", base_url=sys.argv[1], api_key="none")
asyncio.run(Agent(model, tools=[read_page]).run("1"))
print(time.process_time())
"""


def cold_starts(url, pairs):
    saved = []
    for pair in range(pairs):
        times = {
            side: float(subprocess.check_output([sys.executable, "-c", COLD_START, url, side]))
            for side in ["with", "without"][:: 1 if pair % 2 else -1]
        }
        saved.append(1 - times["with"] / times["without"])
    report("pausing the collector, in a cold start", saved)


def report(name, saved):
    low, median, high = statistics.quantiles(saved)
    print(f"{name:<38}{median:>7.1%}  {low:.1%} to {high:.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=600)
    pairs = parser.parse_args().pairs
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        multiprocessing.get_context("spawn").Process(target=serve, args=[listener], daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        asyncio.run(compare(url, pairs))
        cold_starts(url, max(2, pairs // 6))


if __name__ == "__main__":
    main()
