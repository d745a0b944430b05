"""A model or a toolset that is slow, hangs or fails as it is entered or left."""

import asyncio

import pytest

from tests.loop.kit import results
from treadle import Agent, Limits, ModelError, Provider, Reply, RunFailed
from treadle.testing import Script, call

HANG = 3600


class Sluggish(Provider):
    """`entering` and `leaving` are seconds to take, or an error to raise once."""

    def __init__(self, entering=0, leaving=0):
        self.entering, self.leaving, self.seen = entering, leaving, []
        self.reached = asyncio.Event()

    async def _do(self, what):
        self.reached.set()
        if isinstance(how := getattr(self, what), Exception):
            setattr(self, what, 0)
            raise how
        await asyncio.sleep(how)
        self.seen.append(what)

    async def __aenter__(self):
        await self._do("entering")
        return self

    async def __aexit__(self, *exc):
        await self._do("leaving")

    async def reply(self, request, emit=None):
        self.seen.append("reply")
        return Reply("Done.")


class SilentServer:
    name = "silent"

    async def __aenter__(self):
        await asyncio.sleep(HANG)

    async def __aexit__(self, *exc):
        pass


def soon(work):
    return asyncio.wait_for(work, 30)


async def test_a_model_that_hangs_as_it_is_entered_is_cut_off_and_the_run_can_go_on():
    agent = Agent(model := Sluggish(entering=HANG), limits=Limits(seconds=0.2))
    run = await soon(agent.run("Go"))
    assert (run.status, run.reason, model.seen) == ("limit", "seconds", [])
    model.entering = 0
    run = await agent.resume(run, limits=Limits(seconds=60))
    assert (run.status, model.seen) == ("done", ["entering", "reply", "leaving"])


@pytest.mark.parametrize("hangs", ["model", "toolset"])
async def test_a_sub_agents_own_seconds_bound_its_opening(hangs):
    model, tools = (Sluggish(entering=HANG), []) if hangs == "model" else (Sluggish(), [SilentServer()])
    helper = Agent(model, tools=tools, limits=Limits(seconds=0.2))
    run = await soon(Agent(Script([call("agent", task="Help"), "No help came."]), tools=[helper]).run("Go"))
    assert run.status == "done"
    assert "time" in results(run)[0].text


async def test_opening_counts_for_the_next_task_of_a_conversation():
    run = await Agent(Sluggish()).run("Go")
    agent = Agent(model := Sluggish(), tools=[SilentServer()], limits=Limits(seconds=0.2))
    run = await soon(agent.resume(run, say="More"))
    assert (run.status, run.reason, model.seen) == ("limit", "seconds", [])


async def test_a_fallback_is_not_entered_until_it_is_needed():
    spare = Sluggish(entering=HANG)
    assert (await soon(Agent([Sluggish(), spare]).run("Go"))).status == "done"
    assert not spare.reached.is_set()


@pytest.mark.parametrize(("kind", "by_first"), [("server", True), ("auth", False)])
async def test_a_model_error_on_entry_is_retried_or_leads_to_the_fallback(kind, by_first):
    first = Sluggish(entering=ModelError("Not now.", kind))
    run = await Agent(first if by_first else [first, Sluggish()]).run("Go")
    assert (run.status, "reply" in first.seen) == ("done", by_first)


async def test_any_other_error_on_entry_fails_the_run_which_can_go_on():
    agent = Agent(Sluggish(entering=OSError("No route.")))
    with pytest.raises(RunFailed, match="No route") as caught:
        await agent.run("Go")
    assert (await agent.resume(caught.value.run)).status == "done"


async def test_a_run_that_is_cancelled_while_it_enters_a_model_is_on_record(tmp_path):
    agent = Agent(model := Sluggish(entering=HANG), journal=tmp_path / "runs.db")
    task = asyncio.create_task(agent.run("Go", id="one"))
    await soon(model.reached.wait())
    task.cancel()
    await asyncio.wait([task])
    assert (await agent.journal.get("one")).status == "cancelled"


@pytest.mark.parametrize("leaving", [HANG, OSError("Broken pipe.")])
async def test_a_model_that_does_not_close_costs_no_answer(leaving, caplog):
    run = await soon(Agent(Sluggish(leaving=leaving), limits=Limits(seconds=None)).run("Go"))
    assert run.output == "Done."
    assert "did not close" in caplog.text


async def test_a_model_may_load_outside_the_time_of_the_run():
    model = Sluggish(entering=1.2)
    model.timed_entry = False
    run = await Agent(model, limits=Limits(seconds=1)).run("Go")
    assert (run.status, model.seen) == ("done", ["entering", "reply", "leaving"])
