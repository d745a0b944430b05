import itertools
import json
from collections import Counter

from tests.conftest import SHARED, needs_shared
from tests.loop.kit import lookup, of_type, results
from treadle import Agent, Limits, Tool, tool
from treadle.guards import Stuck
from treadle.testing import Script, call


def cycling(*calls):
    turns = itertools.cycle(calls)
    return Script(
        itertools.repeat(lambda request: "Stuck." if request.tool_choice == "none" else next(turns))
    )


async def test_a_repeated_call_is_warned_of_and_then_closed():
    run = await Agent(cycling(call("lookup", name="London")), tools=[lookup]).run("Go.")
    assert (run.reason, run.usage.steps, run.output) == ("stuck", 4, "Stuck.")
    assert [event.by for event in of_type(run, "said")] == ["Stuck"]


async def test_a_cycle_is_stuck():
    model = cycling(call("lookup", name="London"), call("lookup", name="Paris"))
    run = await Agent(model, tools=[lookup]).run("Go.")
    assert (run.reason, run.usage.steps) == ("stuck", 5)


async def test_a_call_that_keeps_failing_is_stuck_whatever_the_error_says():
    count = itertools.count()

    def fetch():
        raise OSError(f"request {next(count)} failed")

    run = await Agent(cycling(call("fetch")), tools=[fetch]).run("Go.")
    assert (run.reason, run.usage.steps) == ("stuck", 4)


async def test_the_same_error_for_new_arguments_is_stuck():
    def fetch(page: int):
        raise PermissionError("not allowed")

    run = await Agent(cycling(*(call("fetch", page=page) for page in range(30))), tools=[fetch]).run("Go.")
    assert (run.reason, run.usage.steps) == ("stuck", 8)


async def test_a_result_that_changes_is_news():
    counter = tool(itertools.count(1).__next__, name="counter")
    run = await Agent(Script([*[call("counter")] * 6, "Six."]), tools=[counter]).run("Go.")
    assert [result.text for result in results(run)] == list("123456")
    assert run.status == "done" and not of_type(run, "said")


async def test_polling_is_exempt_and_the_guard_can_be_tuned():
    async def steps(**options):
        agent = Agent(cycling(call("lookup", name="London")), limits=Limits(steps=12), **options)
        return (await agent.run("Go.")).usage.steps

    assert await steps(tools=[tool(lookup, polling=True)]) == 12
    assert await steps(tools=[lookup], hooks=[Stuck(enabled=False)]) == 12
    assert await steps(tools=[lookup], hooks=[Stuck(warn=4, stop=6)]) == 7


async def test_a_model_that_heeds_the_warning_goes_on():
    london = call("lookup", name="London")
    model = Script([london, london, london, call("lookup", name="Paris"), london, "Done."])
    assert (await Agent(model, tools=[lookup]).run("Go.")).status == "done"


@needs_shared
async def test_real_runs_that_never_answered_are_stopped_and_solved_ones_are_not():
    seen, stopped = Counter(), Counter()
    for path in sorted((SHARED / "episodes").glob("*.jsonl")):
        for episode in map(json.loads, path.read_text().splitlines()):
            steps = episode["steps"]
            observations = iter([step["observation"] for step in steps])

            async def act(observations=observations, **arguments):
                return next(observations)

            model = Script([*(call("act", tool=step["tool"], input=step["input"]) for step in steps), "End."])
            agent = Agent(model, tools=[Tool("act", "", {}, act, validate=dict)], limits=Limits(steps=99))
            kind = "solved" if episode["solved"] else "unanswered" if episode["answer"] is None else "wrong"
            seen[kind] += 1
            stopped[kind] += (await agent.run(episode["task"])).reason == "stuck"
    assert (seen["solved"], stopped["solved"], seen["unanswered"]) == (235, 0, 22)
    assert stopped["unanswered"] >= 15
