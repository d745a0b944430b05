import asyncio
import itertools
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.journals.logs import interrupted, sql
from tests.loop.kit import calc, endless, of_type
from treadle import Agent, Budget, ConfigError, Journal, JournalError, Limits, Price, Reply, Usage
from treadle.core.events import encode
from treadle.journals import budgets
from treadle.journals.processes import Process
from treadle.observe import headroom
from treadle.testing import Script, call, replay

PRICE = Price(2.5, 10)


def polite():
    return Script(itertools.repeat("Done."), price=PRICE)


def on(journal, usd=1, key="k", **more):
    return Limits(budget=Budget(usd=usd, journal=journal, key=key, **more))


async def spent(journal, key="k", per=None):
    return (await Budget(usd=0, journal=journal, key=key, per=per).usage()).usd or 0


class Held:
    """A model that answers when the test lets it."""

    price = PRICE

    def __init__(self):
        self.asked, self.answer = asyncio.Event(), asyncio.Event()

    async def reply(self, request, emit=None):
        self.asked.set()
        await self.answer.wait()
        return Reply("Done.", usage=Usage(input_tokens=100, output_tokens=10))


@pytest.fixture
def calendar(monkeypatch):
    """Sets the time that periods go by."""

    def turn_to(text):
        at = datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
        monkeypatch.setattr(budgets, "time", SimpleNamespace(time=lambda: at, monotonic=time.monotonic))

    return turn_to


async def test_usage_is_that_of_one_key_wherever_it_was_spent(location):
    assert await Budget(tokens=5, journal=location, key="k").usage() == Usage()
    first = await Agent(polite(), limits=on(location)).run("Hi.")
    second = await Agent(polite(), limits=on(Journal(location), usd=2)).run("Hello.")
    await Agent(polite(), limits=on(location, key="other")).run("Hi.")
    usage = await Budget(tokens=5, journal=location, key="k").usage()
    assert usage.tokens == first.usage.tokens + second.usage.tokens
    assert usage.usd == pytest.approx(first.usage.usd + second.usage.usd)


async def test_a_budget_in_memory_has_a_usage_too():
    run = await Agent(polite(), limits=Limits(budget=(budget := Budget(usd=1)))).run("Hi.")
    assert (await budget.usage()).usd == run.usage.usd


@pytest.mark.parametrize(("own", "shared", "named"), [(1, 0.03, ""), (0.03, 1, None)])
async def test_the_log_tells_a_budget_in_memory_from_the_runs_own_limit(own, shared, named):
    limits = Limits(steps=500, usd=own, budget=Budget(usd=shared))
    run = await Agent(endless(price=PRICE), tools=[calc], limits=limits).run("Count.")
    [stop] = of_type(run, "limited")
    assert (stop.reason, stop.budget) == ("usd", named)
    assert ("usd" in headroom.raised(run)) == (named is None)


async def test_tokens_are_a_ceiling(journal):
    budget = Budget(tokens=30_000, journal=journal, key="k")
    agent = Agent(endless(), tools=[calc], limits=Limits(steps=500, budget=budget))
    runs = await asyncio.gather(*(agent.run("Count.") for _ in range(3)))
    assert {run.reason for run in runs} == {"tokens"}
    assert 24_000 < sum(run.usage.tokens for run in runs) == (await budget.usage()).tokens <= 30_000


async def test_runs_wait_for_money_that_is_only_reserved(location):
    agents = [Agent(polite(), limits=on(Journal(location), usd=0.05)) for _ in range(2)]
    runs = await asyncio.gather(*(agent.run("Hi.") for agent in agents * 30))
    assert {run.status for run in runs} == {"done"}


@pytest.mark.parametrize(
    ("per", "last", "first"),
    [
        ("hour", "2027-01-31 22:59:59", "2027-01-31 23:00"),
        ("day", "2027-01-30 23:59:59", "2027-01-31 00:00"),
        ("month", "2027-02-28 23:59:59", "2027-03-01 00:00"),
    ],
)
async def test_a_run_that_a_budget_ends_says_so_and_goes_on_in_the_next_period(
    tmp_path, calendar, per, last, first
):
    calendar(last)
    agent = Agent(
        endless(price=PRICE), tools=[calc], journal=(path := tmp_path / "runs.db"), limits=Limits(steps=500)
    )
    run = await agent.run("Count.", limits=on(path, usd=0.03, per=per))
    [stop] = of_type(run, "limited")
    assert (run.status, run.reason, stop.budget) == ("limit", "usd", "k")
    assert f"starts afresh at {first} UTC" in stop.detail
    run = await agent.resume(run.id)
    assert run.reason == "usd" and run.usage.usd <= 0.03

    calendar(first)
    assert await spent(path, per=per) == 0
    later = await agent.resume(run.id)
    assert later.reason == "usd" and later.usage.steps > run.usage.steps
    assert later.usage.usd - run.usage.usd == pytest.approx(await spent(path, per=per))


async def test_an_attempt_is_settled_in_the_period_that_reserved_it(journal, calendar):
    calendar("2027-01-01 23:59:59")
    handle = await Agent(model := Held(), limits=on(journal, per="day")).start("Hi.")
    await model.asked.wait()
    calendar("2027-01-02 00:00:01")
    model.answer.set()
    run = await handle.wait()
    assert await spent(journal, per="day") == 0
    calendar("2027-01-01 12:00")
    assert await spent(journal, per="day") == run.usage.usd


async def test_it_stays_with_a_resume_a_fork_and_sub_agents_but_not_a_replay(location):
    def team(**options):
        lead = Script(itertools.cycle([call("helper", task="Help."), "Done."]), price=PRICE)
        return Agent(lead, tools=[Agent(polite(), name="helper")], journal=location, **options)

    first = await team().run("Go.", id="r", limits=on(location))
    assert first.events[0].budget.journal is None
    assert await spent(location) == pytest.approx(first.usage.usd)
    run = await team(limits=on(location, key="other")).resume("r", say="Again.")
    assert await spent(location) == pytest.approx(run.usage.usd)
    fork = await team().fork("r", step=0)
    await replay(team(), run)
    assert await spent(location) == pytest.approx(run.usage.usd + fork.usage.usd)
    assert await spent(location, "other") == 0


async def test_the_caller_can_change_or_lift_a_runs_budget(journal):
    agent = Agent(polite(), journal=journal)
    assert (await agent.run("Hi.", id="r", limits=on(journal, usd=0))).reason == "usd"
    assert (await Agent(polite(), journal=journal, limits=on(journal)).resume("r")).reason == "usd"
    assert (await agent.resume("r", limits=on(journal, key="new"))).status == "done"
    run = await agent.resume("r", say="More.")
    await agent.resume("r", say="More.", limits=Limits(budget=None))
    await agent.resume("r", say="More.")
    assert await spent(journal, "new") == pytest.approx(run.usage.usd)


async def test_an_agents_new_ceiling_holds_for_its_runs(journal):
    assert (
        await Agent(polite(), journal=journal, limits=on(journal, usd=0)).run("Hi.", id="r")
    ).reason == "usd"
    assert (await Agent(polite(), journal=journal).resume("r")).reason == "usd"
    assert (await Agent(polite(), journal=journal, limits=on(journal, usd=1)).resume("r")).status == "done"


async def test_a_run_object_takes_its_budget_to_another_journal(tmp_path):
    run = await Agent(polite(), journal=(home := tmp_path / "home.db")).run("Hi.", limits=on(home))
    elsewhere = Agent(polite(), journal=tmp_path / "elsewhere.db")
    fork = await elsewhere.resume((await elsewhere.fork(run, step=0)).id, say="More.")
    assert await spent(home) == pytest.approx(run.usage.usd + fork.usage.usd)


async def test_a_budget_in_another_file_is_found_again(tmp_path):
    agent, path = Agent(polite(), journal=tmp_path / "runs.db"), tmp_path / "money.db"
    await agent.run("Hi.", id="r", limits=on(path))
    usage = (await agent.resume("r", say="More.")).usage
    assert await spent(path) == pytest.approx(usage.usd)


async def test_a_budget_on_a_server_is_recorded_without_its_password(tmp_path, postgres):
    agent = Agent(polite(), journal=tmp_path / "runs.db")
    first = (await agent.run("Hi.", id="r", limits=on(Journal(postgres)))).events[0]
    assert urlsplit(postgres).password
    assert first.budget.journal == "postgresql://" + postgres.partition("@")[2]
    held = Journal(postgres)
    usage = (await agent.resume("r", say="More.")).usage
    assert await spent(held) == pytest.approx(usage.usd)


@pytest.mark.parametrize("place", ["postgresql://localhost/nowhere", "missing.db"])
async def test_a_journal_that_only_a_log_names_is_not_opened(tmp_path, place):
    agent, place = (
        Agent(polite(), journal=tmp_path / "runs.db"),
        place if "://" in place else str(tmp_path / place),
    )
    run = await agent.run("Hi.", limits=on(tmp_path / "money.db"))
    await agent.journal.export(run.id, file := tmp_path / "run.jsonl")
    file.write_text(file.read_text().replace(str(tmp_path / "money.db"), place))
    await agent.journal.import_(file, id="copy")
    with pytest.raises(ConfigError, match=r"budget 'k'.*has not opened"):
        await agent.resume("copy", say="More.")
    assert not (tmp_path / "missing.db").exists()
    assert (await agent.resume("copy", say="More.", limits=Limits(budget=None))).status == "done"


@pytest.mark.parametrize("inner", [1, 0.5])
async def test_one_key_at_two_levels_of_a_team_is_charged_once(journal, inner):
    helper = Agent(polite(), name="helper", limits=on(journal, usd=inner))
    lead = Script([call("helper", task="Help."), "Done."], price=PRICE)
    run = await Agent(lead, tools=[helper], limits=on(journal)).run("Go.")
    assert await spent(journal) == pytest.approx(run.usage.usd)


async def test_a_slow_attempt_keeps_its_reservation(location):
    journal = Journal(location, lease=0.2)
    handle = await Agent(model := Held(), limits=on(journal)).start("Hi.")
    await model.asked.wait()
    [(first,)] = sql(location, query := "SELECT min(expires) FROM treadle_reservations")
    async with asyncio.timeout(30):
        while sql(location, query)[0][0] < first + 0.4:
            await asyncio.sleep(0.02)
    model.answer.set()
    assert (await handle.wait()).usage.usd == await spent(journal)


async def test_a_silent_machine_is_charged_when_its_lease_is_over(location):
    run = await Agent(polite(), limits=on(location)).run("Hi.")
    blob = "'\\x{}'" if "://" in location else "x'{}'"
    usage, process = (
        blob.format(encode(each).hex()) for each in (Usage(usd=0.25), Process("far", 1, "x", "1"))
    )
    sql(location, f"INSERT INTO treadle_reservations VALUES ('k', '', 1, '', {usage}, {process}, 1e12)")
    assert await spent(location) == run.usage.usd
    sql(location, "UPDATE treadle_reservations SET expires = 1")
    assert await spent(location) == pytest.approx(run.usage.usd + 0.25)
    await Agent(polite(), limits=on(location)).run("Hi.")
    assert await spent(location) == pytest.approx(2 * run.usage.usd + 0.25)


async def test_a_locked_file_holds_up_neither_the_event_loop_nor_the_runs_deadline(tmp_path):
    first = await Agent(polite(), limits=on(path := tmp_path / "money.db")).run("Hi.")
    with closing(sqlite3.connect(path)) as outsider:
        outsider.execute("BEGIN IMMEDIATE")
        agent = Agent(model := polite(), limits=on(path))
        patient = await agent.start("Hi.")
        async with agent.stream("Hi.", limits=Limits(seconds=0.2)) as stream:
            async for event in stream:
                if event.type == "ended":
                    assert (event.reason, model.requests) == ("seconds", [])
                    outsider.rollback()
    assert (await patient.wait()).status == "done"
    assert await spent(path) == pytest.approx(2 * first.usage.usd)
    assert sql(path, "SELECT * FROM treadle_reservations") == []


async def test_nothing_is_sent_without_the_database(tmp_path):
    (path := tmp_path / "notes.txt").write_text("Not a journal.")
    with pytest.raises(JournalError, match="not a treadle journal"):
        await Agent(model := polite(), limits=on(path)).run("Hi.")
    assert not model.requests


async def test_a_journal_of_format_1_takes_a_budget(location):
    budget = Budget(usd=1, journal=Journal(interrupted(location, 1)), key="k")
    assert await budget.usage() == Usage()
    run = await Agent(polite(), limits=on(Journal(location))).run("Hi.")
    assert (await budget.usage()).usd == run.usage.usd


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": "k"}, "needs journal="),
        ({"per": "day"}, "needs journal="),
        ({"journal": "a.db"}, "needs a key"),
        ({"journal": "a.db", "key": 42}, "needs a key"),
        ({"journal": "a.db", "key": "a\0"}, "needs a key"),
        ({"journal": "a.db", "key": "k", "per": "week"}, "per is"),
        ({"journal": True, "key": "k"}, "journal takes"),
    ],
)
def test_a_bad_budget_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Budget(usd=1, **arguments)
