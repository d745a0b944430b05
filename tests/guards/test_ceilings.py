import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.guards.biller import Biller
from tests.loop.kit import calc, endless, of_type
from tests.providers.server import Server
from treadle import Agent, Budget, ConfigError, Limits, ModelError, Price, Reply, RunFailed, Usage, load_model
from treadle.testing import Script, call

GPT_4O = Price(2.5, 10)


def served(server, **settings):
    return load_model("openai-chat:gpt-4o", base_url=server.url, api_key="key", **settings)


@settings(max_examples=60)
@given(
    price=st.builds(Price, st.floats(0.05, 30), st.floats(0.1, 150)),
    unit=st.sampled_from(["usd", "tokens"]),
    share=st.floats(0, 1),
    runs=st.sampled_from([1, 1, 3, 8]),
    text=st.sampled_from(["plain text ", "日本語のテキスト", "🙂🎉", 'q"\\\n']),
    repeats=st.integers(0, 200),
    server=st.fixed_dictionaries(
        {
            "size": st.sampled_from([5, 100, 1_000, 20_000]),
            "density": st.sampled_from([1, 2, 4]),
            "width": st.integers(1, 4),
            "faults": st.sampled_from([0, 0.3]),
            "seed": st.integers(0, 99),
        }
    ),
)
def test_the_bill_never_exceeds_the_limit(price, unit, share, runs, text, repeats, server):
    async def calc(a: int, b: int) -> str:
        return f"{a + b} {text * repeats}"

    async def batch():
        async with Agent(served(http, price=price, retries=30), tools=[calc], limits=limits) as agent:
            return await asyncio.gather(*(agent.run(f"Count. {text * repeats}") for _ in range(runs)))

    limit = int(share * 150_000) if unit == "tokens" else share * price.input / 5
    limits = Limits(**{unit: limit}) if runs == 1 else Limits(budget=Budget(**{unit: limit}))
    with Server(biller := Biller(price, **server)) as http:
        ended = asyncio.run(batch())
    recorded = sum(getattr(run.usage, unit) or 0 for run in ended)
    assert getattr(biller, unit) - 1e-9 <= recorded <= limit + 1e-9
    assert all(run.status == "limit" and run.output for run in ended)


async def test_the_ceiling_is_not_timid():
    with Server(biller := Biller(GPT_4O)) as http:
        run = await Agent(served(http), tools=[calc], limits=Limits(steps=10_000, usd=0.5)).run("Count.")
    assert (run.reason, run.output) == ("usd", "As far as I got.")
    assert 0.4 <= biller.usd <= 0.5
    assert run.usage.usd == pytest.approx(biller.usd)


async def test_an_empty_budget_ends_runs_without_a_request():
    budget = Budget(usd=0.02)
    with Server(biller := Biller(GPT_4O, size=200)) as http:
        agent = Agent(served(http), tools=[calc], limits=Limits(budget=budget))
        while (run := await agent.run("Count.")).usage.steps:
            asked = len(http.requests)
        assert len(http.requests) == asked
    assert (run.status, run.reason) == ("limit", "usd")
    assert "spending limit" in run.output
    assert budget.spent.usd == pytest.approx(biller.usd)


def test_a_budget_holds_across_threads():
    with Server(biller := Biller(GPT_4O, size=300)) as http, ThreadPoolExecutor(6) as threads:
        agent = Agent(served(http), tools=[calc], limits=Limits(budget=Budget(usd=0.2)))
        assert all(run.output for run in threads.map(agent.run_sync, ["Count."] * 12))
    assert 0.15 <= biller.usd <= 0.2


async def test_runs_wait_for_a_budget_that_is_only_reserved():
    model = Script(["Done."] * 200, price=GPT_4O)
    agent = Agent(model, limits=Limits(budget=Budget(usd=0.1)))
    assert {run.status for run in await asyncio.gather(*(agent.run("Hi.") for _ in range(200)))} == {"done"}


async def test_a_dollar_limit_needs_a_price():
    model = Script(["Done."])
    with pytest.raises(ConfigError, match="price="):
        await Agent(model, limits=Limits(usd=1)).run("Hi.")
    assert not model.requests


async def test_only_an_unknown_outcome_is_charged():
    turns = [ModelError("busy", status=503), ModelError("the connection broke"), "Done."]
    run = await Agent(Script(turns, price=GPT_4O), limits=Limits(usd=1)).run("Hi.")
    refused, lost = of_type(run, "attempt_failed")
    assert refused.charged is None
    assert run.usage.usd > lost.charged.usd == of_type(run, "requested")[1].reserved.usd


async def test_a_model_that_reports_no_usage_is_charged_its_worst_case():
    class Quiet:
        price = GPT_4O
        asked = 0

        async def reply(self, request, emit=None):
            self.asked += 1
            return Reply(tool_calls=[call("calc", a=self.asked, b=1)])

    run = await Agent(Quiet(), tools=[calc], limits=Limits(steps=1_000, usd=0.2)).run("Count.")
    assert run.reason == "usd"
    assert 0.1 < run.usage.usd <= 0.2


async def test_the_dearer_tier_is_reserved():
    price = Price(1, 1, tiers=((100, Price(1_000, 1_000)),))
    model = Script([Reply("Done.", usage=Usage(input_tokens=500, output_tokens=1))], price=price)
    run = await Agent(model, limits=Limits(usd=0.1)).run("word " * 400)
    assert (run.reason, model.requests) == ("usd", [])


async def test_spend_carries_over_a_failure():
    turns = [ModelError("the connection broke")] * 5
    agent = Agent(Script([*turns, "Done."], price=GPT_4O), limits=Limits(usd=1))
    with pytest.raises(RunFailed) as failure:
        await agent.run("Hi.")
    assert (await agent.resume(failure.value.run)).usage.usd > failure.value.run.usage.usd > 0.3


async def test_each_step_and_the_run_are_logged(caplog):
    with caplog.at_level(logging.INFO, "treadle"):
        run = await Agent(endless(price=GPT_4O), tools=[calc], limits=Limits(steps=2)).run("Count.", id="r")
    assert [line.split(":")[0] for line in caplog.messages] == [
        "run r agent step 1",
        "run r agent step 2",
        "run r agent closing turn",
        "run r limit/steps",
    ]
    assert caplog.messages[-1].endswith(f"2 steps, {run.usage.tokens} tokens, ${run.usage.usd:.4f}")
