"""What treadle costs beside a bare loop, and whether it stays flat under load.

    python benchmarks/overhead.py [steps] [crowd] [marathon]

Both loops call a scripted Chat Completions server on loopback, in another process, and a sync tool.
Figures are the CPU time of this process on all its threads. treadle has all its default guards on.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import socket
import statistics
import tempfile
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from treadle import Agent, Limits, load_model

ANSWER = "All pages are read."
ROUNDS = 7


def read_page(page: int) -> str:
    """Read one page of the ledger."""
    return f"Page {page}: " + "a line of some thirty letters " * 6


async def complete(request):
    """Asks for as many pages as the task says, one at a time, and then answers."""
    body = await request.json()
    page = sum(message["role"] == "tool" for message in body["messages"])
    message = {"role": "assistant", "content": ANSWER}
    if page < int(body["messages"][0]["content"]):
        function = {"name": "read_page", "arguments": json.dumps({"page": page})}
        call = {"index": 0, "id": f"call_{page}", "type": "function", "function": function}
        message = {"role": "assistant", "tool_calls": [call]}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": request.content_length // 4, "completion_tokens": 20}
    if not body.get("stream"):
        return web.json_response({"choices": [choice | {"message": message}], "usage": usage})
    chunks = [{"choices": [choice | {"delta": message}]}, {"choices": [], "usage": usage}]
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    return web.Response(text=events, content_type="text/event-stream")


def serve(listener):
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)


@asynccontextmanager
async def bare(url):
    """The least that a loop can do: no validation, no limits, no log, and the tool on the event loop."""
    parameters = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
    tools = [{"type": "function", "function": {"name": "read_page", "parameters": parameters}}]

    async def run(steps):
        messages = [{"role": "user", "content": str(steps)}]
        while True:
            body = {"model": "gpt-4o", "messages": messages, "tools": tools}
            async with http.post(f"{url}/chat/completions", json=body) as response:
                messages.append(message := (await response.json())["choices"][0]["message"])
            if "tool_calls" not in message:
                return message["content"]
            for call in message["tool_calls"]:
                result = read_page(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async with aiohttp.ClientSession() as http:
        yield run


@asynccontextmanager
async def guarded(url, tool=read_page, stream=False, journal=None, usd=None):
    model = load_model("openai-chat:gpt-4o", base_url=url, api_key="none")
    agent = Agent(model, tools={"read_page": tool}, journal=journal, limits=Limits(steps=250, usd=usd))

    async def run(steps):
        if not stream:
            return (await agent.run(str(steps))).output
        async with agent.stream(str(steps)) as events:
            async for _ in events:
                pass
        return events.run.output

    async with agent:
        yield run


async def cpu_per_step(run, steps, repeats):
    gc.collect()
    start = time.process_time()
    for _ in range(repeats):
        assert await run(steps) == ANSWER
    return 1000 * (time.process_time() - start) / (repeats * (steps + 1))


async def steps(url):
    """Milliseconds of CPU for each step: the median of rounds in which the loops take turns."""
    with tempfile.TemporaryDirectory() as folder:
        loops = {
            "bare loop": lambda: bare(url),
            "treadle": lambda: guarded(url),
            "streamed": lambda: guarded(url, stream=True),
            "with a dollar limit": lambda: guarded(url, usd=100),
            "with a journal": lambda: guarded(url, journal=Path(folder, "runs.db")),
        }
        rounds = {name: [] for name in loops}
        for _ in range(ROUNDS):
            for name, opened in loops.items():
                async with opened() as run:
                    await run(10)
                    rounds[name].append([await cpu_per_step(run, 10, 20), await cpu_per_step(run, 200, 1)])
    print(f"{'ms of CPU a step':<20} {'10 steps':>9} {'200 steps':>10}")
    for name, figures in rounds.items():
        short, long = map(statistics.median, zip(*figures, strict=True))
        print(f"{name:<20} {short:>9.2f} {long:>10.2f}")


async def crowd(url, runs=2_000):
    """Many runs at once, each with a sync tool that blocks."""
    threads = 0

    def slow_page(page: int) -> str:
        nonlocal threads
        threads = max(threads, threading.active_count())
        time.sleep(0.2)
        return read_page(page)

    async with guarded(url, slow_page) as run:
        start = time.perf_counter()
        assert await asyncio.gather(*(run(5) for _ in range(runs))) == [ANSWER] * runs
    print(
        f"{runs:,} runs at once, of 5 calls that block for 0.2 s: {time.perf_counter() - start:.1f} s,",
        end=" ",
    )
    print(f"at most {threads} threads, {psutil.Process().memory_info().rss / 1e6:.0f} MB")


async def marathon(url, runs=10_000):
    """Runs in a row, each with its own connections, on one journal."""
    process = psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        model = load_model("openai-chat:gpt-4o", base_url=url, api_key="none")
        agent = Agent(model, tools=[read_page], journal=Path(folder, "runs.db"))
        for count in range(1, runs + 1):
            assert (await agent.run("2")).output == ANSWER
            if count in (runs // 10, runs // 2, runs):
                print(f"after {count:>6,} runs: {process.memory_info().rss / 1e6:.0f} MB,", end=" ")
                print(f"{process.num_threads()} threads, {process.num_fds()} file descriptors")


def alone(part, url):
    asyncio.run(part(url))


def main():
    parts = {part.__name__: part for part in (steps, crowd, marathon)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    processes = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        processes.Process(target=serve, args=[listener], daemon=True).start()
        for name in chosen:  # Each in a new process, so that none inherits another's memory or threads.
            (process := processes.Process(target=alone, args=[parts[name], url])).start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{name} failed.")


if __name__ == "__main__":
    main()
