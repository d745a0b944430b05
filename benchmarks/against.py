"""A step's CPU time in this tree, as a ratio to that at another commit.

    python benchmarks/against.py COMMIT [--pairs 200]

The steps are those of overhead.py. The two commits take turns with short runs, so that a busy spell slows
both, and the figure is the median of the pairs' ratios. Each has several processes, as two processes with the
same code can differ by 3% for as long as they live.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROCESSES = 6
CASES = {
    "10 steps": (10, {}),
    "200 steps": (200, {}),
    "streamed": (10, {"stream": True}),
    "with a dollar limit": (10, {"usd": 100}),
    "with a journal": (10, {"journal": "runs.db"}),
}


def measure(source, url, case, pipe):
    sys.path.insert(0, str(source))
    from overhead import cpu_per_step, guarded

    async def on_demand(steps, options):
        async with guarded(url, **options) as run:
            await cpu_per_step(run, 10, 10)  # Python specializes a function only after several calls.
            pipe.send("ready")
            while pipe.recv():
                pipe.send(await cpu_per_step(run, steps, 30 // steps or 1))

    with tempfile.TemporaryDirectory() as folder:
        steps, options = CASES[case]
        asyncio.run(
            on_demand(
                steps, options | {"journal": Path(folder, "runs.db")} if "journal" in options else options
            )
        )


def compare(processes, sources, url, case, pairs):
    pipes = [[processes.Pipe() for _ in sources] for _ in range(PROCESSES)]
    for pair in pipes:
        for source, (_, theirs) in zip(sources, pair, strict=True):
            processes.Process(target=measure, args=[source, url, case, theirs]).start()
    for ours, _ in itertools.chain(*pipes):
        ours.recv()
    times = [[], []]
    for number in range(pairs):
        first = number // PROCESSES % 2
        for side in (first, 1 - first):
            ours, _ = pipes[number % PROCESSES][side]
            ours.send(True)
            times[side].append(ours.recv())
    for ours, _ in itertools.chain(*pipes):
        ours.send(False)
    then, now = map(statistics.median, times)
    ratio = statistics.median(new / old for old, new in zip(*times, strict=True))
    print(f"{case:<20} {then:.2f} ms then, {now:.2f} ms now, ratio {ratio:.3f}", flush=True)


def main():
    from overhead import serve

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--pairs", type=int, default=200)
    given, processes = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        archive = subprocess.check_output(["git", "archive", given.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        processes.Process(target=serve, args=[listener], daemon=True).start()
        for case, (steps, _) in CASES.items():
            pairs = given.pairs if steps < 100 else max(1, given.pairs // 2)
            compare(processes, [Path(folder, "src"), ROOT / "src"], url, case, pairs)


if __name__ == "__main__":
    main()
