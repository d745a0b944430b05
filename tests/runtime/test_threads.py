"""Threads and slots never make a run wait for itself, and survive a fork."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.journals.logs import process, until
from treadle import Agent
from treadle.runtime import threads
from treadle.runtime.slots import Slots
from treadle.testing import Script, call


def relay(function, runs):
    """An agent that calls one tool, and answers with its result."""

    def turn(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call(function.__name__)

    return Agent(Script([turn] * 2 * runs), tools=[function])


@pytest.mark.parametrize("how", ["run_sync", "on the caller's loop", "from the tool's own thread"])
async def test_sync_tools_that_hold_every_thread_can_run_agents_with_sync_tools(how):
    runs, loop = threads.MAX_CALLS + 8, asyncio.get_running_loop()
    entered, full = [], threading.Event()

    def look_up() -> str:
        return "found"

    def ask() -> str:
        entered.append(1)
        if len(entered) >= threads.MAX_CALLS:
            full.set()
        full.wait()
        if how == "run_sync":
            return inner.run_sync("Go").output
        if how == "on the caller's loop":
            return asyncio.run_coroutine_threadsafe(inner.run("Go"), loop).result().output
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(inner.run_sync, "Go").result().output

    inner, outer = relay(look_up, runs), relay(ask, runs)
    done = await asyncio.gather(*(outer.run("Go") for _ in range(runs)))
    assert [(run.status, run.output) for run in done] == [("done", "found")] * runs


async def test_calls_over_the_bound_wait_and_an_abandoned_call_frees_its_place(monkeypatch):
    monkeypatch.setattr(threads, "MAX_CALLS", 2)
    started, release = [], threading.Event()
    calls = [
        asyncio.create_task(threads.in_thread(lambda n=n: (started.append(n), release.wait())))
        for n in range(4)
    ]
    try:
        await until(lambda: len(started) >= 2)
        calls[2].cancel()
        calls[0].cancel()
        await until(lambda: len(started) >= 3)
        assert sorted(started) == [0, 1, 3]
    finally:
        release.set()
        await asyncio.wait(calls)


async def test_the_bound_holds_when_the_loop_would_block_on_a_call_again(monkeypatch):
    monkeypatch.setattr(threads, "MAX_CALLS", 2)
    monkeypatch.setattr(threads, "BACKOFF_CALLS", 0)
    release, start, started = threading.Event(), threads.start, []
    monkeypatch.setattr(threads, "start", lambda work: started.append(work) or start(work))
    calls = [asyncio.create_task(threads.in_thread(release.wait)) for _ in range(5)]
    await asyncio.sleep(0)
    under_way = len(started)
    release.set()
    assert (under_way, await asyncio.gather(*calls)) == (2, [True] * 5)


async def test_slots_are_given_in_order_and_a_cancelled_waiter_passes_its_slot_on():
    slots, served = Slots(1), []

    async def use(n):
        async with slots, slots:
            served.append(n)

    async with slots:
        waiters = [asyncio.create_task(use(n)) for n in range(4)]
        await asyncio.sleep(0)
        waiters[2].cancel()
    waiters[0].cancel()  # It has just been given the slot.
    await asyncio.wait(waiters)
    assert served == [1, 3]


FORKER = """
import os, signal, sys, threading
from treadle import Agent, Provider, Reply, ToolCall
from treadle.runtime.slots import Slots

held, release = threading.Event(), threading.Event()

class Narrow(Provider):
    slots = Slots(1)

    async def reply(self, request, emit=None):
        if request.messages[-1].role != "tool":
            return Reply(tool_calls=[ToolCall("call_1", "look_up", {})])
        if request.messages[0].text == "parent":
            held.set()
            release.wait()
        return Reply("Done.")

def look_up() -> str:
    return "found"

agent = Agent(Narrow(), tools=[look_up], journal=sys.argv[1] or None)
parent = threading.Thread(target=lambda: print("parent", agent.run_sync("parent").status))
parent.start()
held.wait()
if not os.fork():
    signal.alarm(60)
    print("child", agent.run_sync("child").status)
    os._exit(0)
os.wait()
release.set()
"""


@pytest.mark.parametrize("journal", ["none", "sqlite", "postgres"])
def test_a_child_that_is_forked_while_a_slot_is_held_can_run(journal, tmp_path, request):
    files = {"none": "", "sqlite": tmp_path / "runs.db"}
    with process(
        FORKER, files[journal] if journal in files else request.getfixturevalue("postgres")
    ) as child:
        assert child.stdout.read().splitlines() == ["child done", "parent done"]
