import asyncio
import itertools

import pytest

from tests.loop.kit import calc, endless, of_type
from treadle import Agent, ConfigError, Limits
from treadle.guards import Verify
from treadle.testing import Script, call


def is_109(output, context):
    return None if output == 109 else f"{output} is wrong for {context.deps}."


async def is_109_async(output, context):
    return is_109(output, context)


@pytest.mark.parametrize("check", [is_109, is_109_async])
async def test_a_complaint_goes_back_to_the_model(check):
    model = Script(["108", "109"])
    run = await Agent(model, output_type=int, verify=check).run("Go.", deps="London")
    assert (run.status, run.output, run.verified) == ("done", 109, True)
    assert "108 is wrong for London." in model.requests[1].messages[-1].text
    assert [event.passed for event in of_type(run, "checked")] == [False, True]


async def test_an_answer_that_never_passes_is_returned_as_unverified():
    model = Script(itertools.repeat("108"))
    run = await Agent(model, output_type=int, verify=is_109).run("Go.")
    assert (run.status, run.reason, run.output, run.verified) == ("limit", "unverified", 108, False)
    assert len(model.requests) == 3
    run = await Agent(model, output_type=int, hooks=[Verify(is_109, attempts=5)]).run("Go.")
    assert run.usage.steps == 5


async def test_verify_true_asks_for_a_further_call():
    model = Script(["109", call("calc", a=9, b=100), "109, checked."])
    run = await Agent(model, tools=[calc], verify=True).run("Go.")
    assert (run.output, run.verified) == ("109, checked.", True)
    run = await Agent(Script(itertools.repeat("109")), tools=[calc], verify=True).run("Go.")
    assert (run.reason, run.output, run.verified) == ("unverified", "109", False)
    with pytest.raises(ConfigError, match="needs a tool"):
        Agent(model, verify=True)


async def test_a_check_that_breaks_has_not_passed():
    run = await Agent(Script(itertools.repeat("A.")), verify=lambda output, context: 1 / 0).run("Go.")
    assert (run.reason, run.verified) == ("unverified", False)


async def test_a_check_that_hangs_ends_with_the_deadline():
    async def hangs(output, context):
        await asyncio.sleep(3_600)

    run = await Agent(Script(["A."]), verify=hangs, limits=Limits(seconds=0.3)).run("Go.")
    assert (run.reason, run.output, run.verified) == ("seconds", "A.", None)


async def test_an_answer_that_nothing_checked_is_not_called_verified():
    assert (await Agent(Script(["A."])).run("Go.")).verified is None
    agent = Agent(endless(), tools=[calc], verify=lambda output, context: None, limits=Limits(steps=2))
    assert (await agent.run("Go.")).verified is None


async def test_a_verify_hook_without_a_function_sets_the_attempts():
    agent = Agent(Script(itertools.repeat("108")), output_type=int, verify=is_109, hooks=[Verify(attempts=5)])
    run = await agent.run("Go.")
    assert (run.reason, len(of_type(run, "checked"))) == ("unverified", 5)


async def test_verify_and_a_verify_hook_both_check():
    hook = Verify(lambda output, context: None if output > 100 else "Too small.")
    model = Script(["108", "109"])
    run = await Agent(model, output_type=int, verify=is_109, hooks=[hook]).run("Go.")
    assert (run.output, [event.passed for event in of_type(run, "checked")]) == (109, [False, True, True])
