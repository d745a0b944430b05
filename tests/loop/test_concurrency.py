import asyncio
import contextvars
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.loop.kit import assert_valid, calc, results
from treadle import Agent, Limits, Provider, Reply, RunBusy, RunFailed, tool
from treadle.engine.act import PARALLEL_CALLS
from treadle.runtime.slots import Slots
from treadle.testing import Script, call


async def test_calls_overlap_and_their_results_keep_call_order():
    fast_ended = threading.Event()

    def slow():
        return fast_ended.wait(30)

    async def fast():
        asyncio.get_running_loop().call_later(0.02, fast_ended.set)
        raise ValueError("Failing stops no other call.")

    run = await Agent(Script([[call("slow"), call("fast")], "Done."]), tools=[slow, fast]).run("Go")
    assert [(result.name, result.is_error) for result in results(run)] == [("slow", False), ("fast", True)]
    assert results(run)[0].text == "true"


async def test_parallel_calls_are_bounded_and_exclusive_ones_run_alone_in_order():
    running, seen = set(), []

    async def work(n: int):
        running.add(n)
        await asyncio.sleep(0.01)
        seen.append((n, len(running)))
        running.remove(n)

    calls = [
        *(call("work", n=n) for n in range(40)),
        call("alone", n=40),
        call("alone", n=41),
        call("work", n=42),
    ]
    await Agent(Script([calls, "Done."]), tools=[work, tool(work, name="alone", exclusive=True)]).run("Go")
    assert 1 < max(count for _, count in seen) <= PARALLEL_CALLS
    assert seen[40:] == [(40, 1), (41, 1), (42, 1)]


async def test_a_sync_tool_sees_the_callers_context_variables():
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    run = Agent(Script([call("get"), "Done."]), tools={"get": lambda: variable.get()}).run_sync("Go")
    assert results(run)[0].text == "mine"  # And run_sync works inside a running loop.


async def test_a_timeout_does_not_wait_for_a_blocked_thread():
    release = threading.Event()
    blocked = tool(lambda: release.wait(600), name="blocked", timeout=0.05)
    run = await Agent(Script([call("blocked"), "Done."]), tools=[blocked]).run("Go")
    release.set()
    assert "timeout" in results(run)[0].text and "may have taken effect" in results(run)[0].text


@pytest.mark.parametrize(
    "hang",
    [
        "def hang(): time.sleep(3600)",
        "async def hang(): await asyncio.to_thread(time.sleep, 3600)",
        "async def hang():\n  while True:\n    try: await asyncio.sleep(3600)\n"
        "    except BaseException: pass",
    ],
    ids=["sync", "to_thread", "ignores cancellation"],
)
def test_a_tool_that_hangs_ends_the_run_and_the_process_exits(hang):
    program = f"""
import asyncio, time
from treadle import Agent, Limits
from treadle.testing import Script, call
{hang}
run = Agent(Script([call("hang"), "No luck."]), tools=[hang], limits=Limits(seconds=1)).run_sync("Go")
print(run.status, run.reason, "may have taken effect" in run.messages[2].text, bool(run.output))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "limit seconds True True\n")


async def test_a_model_that_hangs_even_in_the_closing_turn_is_cut_off():
    async def hang(request):
        await asyncio.sleep(3600)

    model = Script([call("calc", a=1, b=1), hang, hang])
    run = await Agent(model, tools=[calc], limits=Limits(seconds=0.5)).run("Go")
    assert run.reason == "seconds" and "calc(a=1, b=1): 2" in run.output
    assert not asyncio.current_task().cancelling()


async def test_waiting_for_a_slot_does_not_count_against_seconds():
    class Narrow(Provider):
        slots = Slots(1)

        async def reply(self, request, emit=None):
            return Reply("Done.")

    async with Narrow.slots:
        waiting = asyncio.ensure_future(Agent(Narrow(), limits=Limits(seconds=0.5)).run("Go"))
        await asyncio.sleep(0.7)
    assert (await waiting).status == "done"


async def nap():
    await asyncio.sleep(3600)


@pytest.mark.parametrize("how", ["leave", "cancel the stream", "cancel the reader"])
async def test_a_cancelled_run_ends_its_stream_and_can_go_on(how):
    model = Script([[call("nap"), call("nap")], "Awake."])
    agent = Agent(model, tools=[nap])
    stream, started = agent.stream("Go"), asyncio.Event()

    async def read():
        async with stream:
            async for event in stream:
                if event.type == "call_started":
                    started.set()
                    if how == "leave":
                        break

    reader = asyncio.ensure_future(read())
    await started.wait()
    {"cancel the stream": stream.cancel, "cancel the reader": reader.cancel}.get(how, int)()
    await asyncio.wait([reader])
    assert stream.run.status == "cancelled" and reader.cancelled() == (how == "cancel the reader")
    assert_valid(stream.run.messages)
    run = await agent.resume(stream.run, say="Never mind.")
    assert_valid(model.requests[-1].messages)
    assert [result.is_error for result in results(run)] == [True, True] and run.output == "Awake."
    assert asyncio.all_tasks() == {asyncio.current_task()}


def test_one_agent_serves_many_threads():
    def turn(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("calc", a=int(last.text), b=1)

    agent = Agent(Script([turn] * 64), tools=[calc])
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: agent.run_sync(str(n)).output, range(32))) == [
            str(n + 1) for n in range(32)
        ]


async def test_a_sync_run_does_not_wait_for_a_slot_held_in_the_loop_that_it_blocks():
    entered, release = asyncio.Event(), asyncio.Event()

    class Narrow(Provider):
        slots = Slots(1)

        async def reply(self, request, emit=None):
            if request.messages[0].text == "slow":
                entered.set()
                await release.wait()
            return Reply("Done.")

    agent = Agent(Narrow())
    slow = [asyncio.create_task(agent.run("slow")) for _ in range(2)]
    await entered.wait()
    assert agent.run_sync("quick").output == "Done."
    release.set()
    assert [run.output for run in await asyncio.gather(*slow)] == ["Done."] * 2
    assert Narrow.slots._free == 1


async def test_a_run_without_a_journal_cannot_be_resumed_while_it_goes_on():
    entered, release, paid = asyncio.Event(), asyncio.Event(), []

    @tool(approval=True)
    async def pay(amount: int):
        paid.append(amount)
        entered.set()
        await release.wait()

    agent = Agent(Script([call("pay", amount=5), "Paid."]), tools=[pay])
    paused = await agent.run("Pay.")
    paused.pending[0].arguments["amount"] = 999
    async with agent.stream_resume(paused, approve=paused.pending) as stream:
        await entered.wait()
        for run in (paused, stream.run):
            with pytest.raises(RunBusy):
                await agent.resume(run, approve=paused.pending)
        release.set()
        async for _ in stream:
            pass
    assert (stream.run.output, paid) == ("Paid.", [5])


async def test_a_cancellation_that_nobody_asked_for_fails_the_run_and_not_its_caller():
    with pytest.raises(RunFailed, match="CancelledError") as failed:
        await Agent(Script([asyncio.CancelledError()])).run("Go.")
    assert failed.value.run.status == "failed"

    async def grouped():
        raise BaseExceptionGroup("inner", [asyncio.CancelledError()])

    run = await Agent(Script([call("grouped"), "Done."]), tools=[grouped]).run("Go.")
    assert run.output == "Done." and results(run)[0].is_error


async def test_an_ended_run_is_freed_without_waiting_for_the_collector():
    class Deps:
        pass

    async def ping():
        return "pong"

    deps = Deps()
    held = weakref.ref(deps)
    gc.disable()
    try:
        run = await Agent(Script([call("ping"), "Done."]), tools=[ping]).run("Ping.", deps=deps)
        del deps
        await asyncio.sleep(0)  # The event loop drops its cancelled timers.
        assert run.output == "Done." and held() is None
    finally:
        gc.enable()
