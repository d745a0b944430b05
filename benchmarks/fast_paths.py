"""What each fast path of the threads and the journal saves of a step. One that saves under 2% should go.

    python benchmarks/fast_paths.py [--pairs 150]

The step is that of overhead.py. Short runs with and without one fast path take turns in one process, and the
figure is the median of the pairs' ratios of CPU time.
"""

import argparse
import asyncio
import multiprocessing
import socket
import statistics
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from overhead import guarded, serve

from treadle.journals.leases import Lease
from treadle.journals.tables import Tables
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


# For each: whether the run has a journal, how many runs go at once, and what takes the fast path away.
WITHOUT = {
    "nothing, to show the noise": (False, 1, nullcontext()),
    "reusing threads": (False, 1, patch.object(threads, "start", on_a_new_thread)),
    "blocking briefly on a sync tool": (False, 1, patch.object(threads, "BRIEF_SECONDS", 0)),
    "blocking again after a slow call": (False, 200, patch.object(threads, "BACKOFF_CALLS", 10**9)),
    "Job in place of Future": (False, 1, patch.object(threads, "Job", FutureJob)),
    "writing on the event loop": (True, 1, patch.object(Lease, "append_now", lambda *_, **__: False)),
    "checking the lease within the write": (True, 1, patch.object(Tables, "extend", lambda *_: False)),
}


async def cpu(run, at_once, change):
    with change:
        start = time.process_time()
        await asyncio.gather(*(run(20 if at_once == 1 else 10) for _ in range(at_once)))
        return time.process_time() - start


async def compare(url, pairs):
    print(f"{'Saved of a step, by':<38}{'median':>7}  quartiles")
    for name, (journaled, at_once, without) in WITHOUT.items():
        with tempfile.TemporaryDirectory() as folder:
            async with guarded(url, journal=Path(folder, "runs.db") if journaled else None) as run:
                await run(20)
                saved = []
                for pair in range(pairs if at_once == 1 else max(2, pairs // 6)):
                    order = [without, nullcontext()][:: 1 if pair % 2 else -1]
                    times = {change is without: await cpu(run, at_once, change) for change in order}
                    saved.append(1 - times[False] / times[True])
        low, median, high = statistics.quantiles(saved)
        print(f"{name:<38}{median:>7.1%}  {low:.1%} to {high:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=150)
    pairs = parser.parse_args().pairs
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        multiprocessing.get_context("spawn").Process(target=serve, args=[listener], daemon=True).start()
        asyncio.run(compare(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", pairs))


if __name__ == "__main__":
    main()
