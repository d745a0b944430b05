import asyncio
import itertools
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.guards.biller import Biller
from tests.loop.kit import calc, endless, lookup, of_type, render, stateless
from tests.providers.server import Server
from tests.teams.kit import boss, cuts, echo, plan, relay, shop, working
from treadle import (
    MCP,
    Agent,
    ConfigError,
    Context,
    Hook,
    Image,
    JournalError,
    Limits,
    Memory,
    ModelError,
    Price,
    Reply,
    Request,
    RunFailed,
    Tool,
    User,
    load_model,
    tool,
)
from treadle.guards import Compaction
from treadle.journals import export
from treadle.testing import ReplayMismatch, Script, call, replay
from treadle.tools import searchable

GPT_4O = Price(2.5, 10)
ADDING = [call("lookup", name="Paris"), call("lookup", name="London")], call("calc", a=11, b=9), echo


class Total(BaseModel):
    total: int


def page(number: int) -> str:
    return f"Page {number}. {'word ' * 150}"


def reading(pages, summary="Notes.", **script):
    numbers = itertools.count()

    def turn(request):
        if request.purpose == "summary":
            return summary
        number = next(numbers)
        return Reply("Reading on. " * 20, [call("page", number=number)]) if number < pages else "Read."

    return Script(itertools.repeat(turn), **script)


async def hang(*_) -> str:
    await asyncio.Event().wait()


def snapshot() -> Image:
    return Image(b"a picture")


async def judge(text: str, context: Context) -> str:
    return (await context.ask(Request([User(text)]))).text


async def second_opinion(output, context):
    verdict = (await context.ask(Request([User(f"Is {output} right?")]))).text
    return None if verdict == "Yes." else verdict


class Tally(Hook):
    """Rewrites results and requests, and keeps its state in notes."""

    async def act(self, call, context, proceed):
        result = await proceed(call)
        context.note("tally")
        return result.replace(text=f"<{result.text}>")

    async def think(self, request, context, proceed):
        notes = sum(event.type == "noted" for event in context.events)
        reply = await proceed(request.replace(messages=[*request.messages, User(f"{notes} calls so far.")]))
        return reply.replace(text=reply.text.upper())


def adder(model=None, **options):
    return Agent(model or stateless(*ADDING), **{"tools": [lookup, calc]} | options)


def planner(*items, **script):
    return Script(itertools.repeat(plan(*items)), **script)


def planned_team():
    def write(request):
        return plan("x: C < 1") if "So far" in echo(request) else plan("a: A", "b: B")

    model = working({"A": [call("scout", task="Add."), echo], "B": ["FAILED: closed."]})
    return Agent(model, tools=[adder(name="scout")], planner=Script(itertools.repeat(write)), name="member")


def counting_plan(**limits):
    model = working({"B": [lambda request: call("calc", a=len(request.messages), b=1)]}, final="Over.")
    return adder(model, planner=planner("a: A", "b: B", "c: C < b"), limits=Limits(steps=500, **limits))


CUT = Reply("One, two", stop_reason="length")
KINDS = {
    "plain": (adder, "done"),
    "bad calls": (lambda: adder(relay(call("lookup", name="Rome"), call("lookup"), call("nope"))), "done"),
    "typed": (lambda: Agent(Script(["Twenty.", '{"total": 20}']), output_type=Total), "done"),
    "verified": (lambda: Agent(Script(["19", "No.", "20", "Yes."]), verify=second_opinion), "done"),
    "self-checked": (lambda: adder(Script(["20", call("calc", a=11, b=9), "20"]), verify=True), "done"),
    "unverified": (lambda: Agent(stateless("19"), verify=lambda output, context: "No."), "unverified"),
    "continued": (lambda: Agent(Script([CUT, "", "", ", three."])), "done"),
    "refused": (lambda: Agent(Script([Reply("No.", stop_reason="refusal")])), "refusal"),
    "retried": (lambda: Agent(Script([ModelError("Busy."), "Done."])), "done"),
    "fallen back": (lambda: Agent([Script([ModelError("No.", "auth")]), Script(["Done."])]), "done"),
    "compacted": (lambda: Agent(reading(20, context_window=2_000), tools=[page]), "done"),
    "no summary": (
        lambda: Agent(reading(20, ModelError("No.", "bad_request"), context_window=2_000), tools=[page]),
        "done",
    ),
    "rolling": (lambda: Agent(reading(5), tools=[page], hooks=[Compaction(last=2)]), "done"),
    "overflowed": (
        lambda: Agent(
            Script(
                [*(call("page", number=n) for n in range(12)), ModelError("Long.", "overflow")] + ["Ok."] * 3
            ),
            tools=[page],
        ),
        "done",
    ),
    "stuck": (lambda: adder(stateless(call("calc", a=1, b=1))), "stuck"),
    "steps": (lambda: adder(endless(), limits=Limits(steps=3)), "steps"),
    "tokens": (lambda: adder(endless(), limits=Limits(steps=500, tokens=5_000)), "tokens"),
    "nothing affordable": (lambda: adder(limits=Limits(tokens=10)), "tokens"),
    "no closing turn": (lambda: adder(endless(ModelError("No.", "auth")), limits=Limits(steps=2)), "steps"),
    "slow tool": (
        lambda: Agent(
            relay(call("hang")), tools=[tool(lambda: hang(), name="hang")], limits=Limits(seconds=1)
        ),
        "seconds",
    ),
    "slow model": (lambda: Agent(Script([hang, "Late."]), limits=Limits(seconds=1)), "seconds"),
    "slow check": (lambda: Agent(Script(["20"]), verify=hang, limits=Limits(seconds=1)), "seconds"),
    "images": (lambda: Agent(Script([call("snapshot"), "A cat."]), tools=[snapshot]), "done"),
    "hooked": (lambda: adder(hooks=[Tally()]), "done"),
    "tool asks": (lambda: Agent(Script([call("judge", text="Good?"), "Good.", echo]), tools=[judge]), "done"),
    "team": (lambda: boss(boss(*[adder(name="scout")] * 2, name="middle"), adder(name="scout")), "done"),
    "broken member": (lambda: boss(Agent(Script([]), name="broken"), adder(name="scout")), "done"),
    "slow member": (lambda: boss(Agent(Script([hang, "Late."])).as_tool(timeout=0.5)), "done"),
    "planned": (planned_team, "done"),
    "planned members": (lambda: boss(*[planned_team()] * 3), "done"),
    "plan at a ceiling": (lambda: counting_plan(tokens=12_000), "tokens"),
    "plan out of time": (
        lambda: Agent(working({"A": [hang]}), planner=planner("a: A", "b: B < a"), limits=Limits(seconds=1)),
        "seconds",
    ),
}


@pytest.fixture
def same(tmp_path):
    """Replays a run from its export, with both kinds of tools, and expects all of it again."""

    def check(agent, run, kinds=("recorded", "real"), **options):
        export.write(run, path := tmp_path / "run.jsonl")
        for kind in kinds:
            again = replay(agent, path, tools=kind, **options)
            assert render(again.messages) == render(run.messages)
            assert (again.status, again.reason, again.text) == (run.status, run.reason, run.text)
            assert (again.plan, again.verified, again.pending) == (run.plan, run.verified, run.pending)
            assert again.usage.steps == run.usage.steps and not again.usage.usd
        return again

    return check


@pytest.mark.parametrize("kind", KINDS)
async def test_every_kind_of_run_replays(kind, same):
    build, ending = KINDS[kind]
    run = await build().run(User("Go.", [Image(b"the task's picture")] * (kind == "images")))
    assert (run.reason or run.status) == ending
    assert of_type(run, "compacted") or kind not in ("compacted", "no summary", "rolling", "overflowed")
    same(build(), run)


@pytest.mark.parametrize("kind", ["plain", "stuck", "unverified", "steps", "team", "planned"])
async def test_a_run_replays_wherever_it_crashed(kind, same):
    agent = KINDS[kind][0]()
    for cut in cuts(await agent.run("Go.")):
        assert replay(agent, cut).usage.steps == cut.usage.steps
        same(agent, await agent.resume(cut))
        same(agent, await agent.resume(cut, say="Hurry."), ["recorded"])


@pytest.mark.parametrize("size", [20, 400, 20_000])
@pytest.mark.parametrize("usd", [0.01, 0.03, 0.1])
async def test_a_team_that_ran_out_of_money_replays(size, usd, same):
    with Server(Biller(GPT_4O, size=200, width=3)) as above, Server(Biller(GPT_4O, size=size)) as below:
        lead, member = (
            load_model("openai-chat:gpt-4o", base_url=s.url, api_key="key") for s in (above, below)
        )
        agent = Agent(lead, tools=[Agent(member, tools=[calc], name="counter")], limits=Limits(usd=usd))
        run = await agent.run("Count.")
    same(agent, run)


async def test_a_replay_asks_no_model_runs_no_tool_and_writes_no_journal(tmp_path):
    class Answer(BaseModel):
        paid: bool

    paid = []
    options = {"output_type": Answer, "tools": [shop(paid, approval=False)]}
    recorder = Agent(
        Script([call("refund", order=7), '{"paid": true}']), journal=tmp_path / "a.db", **options
    )
    run = await recorder.run("Refund.")
    await recorder.journal.export(run.id, tmp_path / "run.jsonl")

    today = Agent(model := Script([]), journal=tmp_path / "b.db", **options)
    assert (await replay(today, tmp_path / "run.jsonl")).output == Answer(paid=True)
    assert (paid, model.requests, (tmp_path / "b.db").exists()) == ([7], [], False)
    replay(today, run, tools="real")
    assert paid == [7, 7]


@pytest.mark.parametrize("nested", [False, True])
async def test_approvals_and_denials_replay_and_a_denied_call_never_runs(nested, same):
    paid = []
    agent = Agent(relay(*(call("refund", order=n) for n in (1, 2, 3))), tools=[shop(paid, exclusive=True)])
    agent = boss(agent) if nested else agent
    run = await agent.run("Refund.")
    same(agent, run)
    first, second, _ = run.pending
    run = await agent.resume(run, approve=second.id)
    run = await agent.resume(run, deny={first.id: "Too much."})
    run = await agent.resume(run, say="Leave the rest.")
    assert (run.status, paid) == ("done", [2])
    same(agent, run)
    assert paid == [2, 2]


async def test_conversations_history_forks_and_raised_limits_replay(same):
    agent = adder(stateless("Hello.", *ADDING, "Bye."))
    run = await agent.run("Add.", history=[User("Hi."), Reply("Hello.").message], limits=Limits(steps=1))
    run = await agent.resume(run, limits=Limits(steps=9))
    same(agent, run := await agent.resume(run, say="Thanks."))
    same(agent, await agent.fork(run, step=1, say="Stop there."))


@pytest.mark.parametrize("tokens", range(500, 12_000, 1_900))
@pytest.mark.parametrize("build", [counting_plan, KINDS["planned members"][0]], ids=["plan", "team of plans"])
async def test_a_plan_replays_wherever_its_ceiling_fell(build, tokens, same):
    agent = build()
    same(agent, run := await agent.run("Go.", limits=Limits(tokens=tokens)))
    same(agent, await agent.resume(run, limits=Limits(tokens=tokens + 9_000)))


@pytest.mark.parametrize("nested", [False, True])
async def test_an_outage_and_its_resumption_replay(nested, same):
    agent = adder(Script([ADDING[0], ModelError("Bad key.", "auth"), "Done."]))
    agent = boss(agent) if nested else agent
    with pytest.raises(RunFailed) as failure:
        await agent.run("Add.")
    same(agent, failure.value.run)
    same(agent, await agent.resume(failure.value.run))


async def test_memory_is_replayed_as_it_was_and_its_store_is_left_alone(tmp_path, same):
    def build(memory):
        model = working({"A": [call("memory_set", key="size", value="M"), call("memory_get"), echo]})
        return Agent(model, planner=planner("a: A"), memory=memory)

    with Memory(tmp_path / "then.db", embedder=None, scratchpad=100) as memory:
        memory.set("colour", "red")
        memory.set_scratchpad("Old notes. " * 20)
        run = await build(memory).run("Go.")
    assert "memory" in {event.purpose for event in of_type(run, "requested")}
    same(build(Memory(tmp_path / "now.db", embedder=None)), run)
    assert not (tmp_path / "now.db").exists()
    with pytest.raises(ReplayMismatch, match=r"-instructions: .*red"):
        replay(build(None), run)


@pytest.mark.parametrize("planned", [False, True])
async def test_recorded_tools_need_no_mcp_server(planned, same):
    def build(*command):
        asking = call("reply", result={"content": [{"type": "text", "text": "pong"}]})
        model = working({"A": [asking, echo]}) if planned else relay(asking)
        return Agent(model, tools=[MCP(list(command))], planner=planned and planner("a: A"))

    agent = build(sys.executable, str(Path(__file__).parents[1] / "tools/mcp_server.py"))
    run = await agent.run("Ping.")
    assert "pong" in run.output
    same(build("no-such-server"), run, ["recorded"])
    same(agent, run, ["real"])


class Shelf:
    """A toolset of these tools."""

    name = "shelf"

    def __init__(self, *tools):
        self.tools = tools

    async def __aenter__(self):
        return self.tools

    async def __aexit__(self, *exc):
        pass


def named(name, **options):
    return tool(lambda: name, name=name, description=f"Gives {name}.", **options)


def after_a_step(context):
    return len(context.messages) > 1


@pytest.mark.parametrize("enabled", [True, after_a_step])
@pytest.mark.parametrize("searched", [False, True])
async def test_a_toolsets_tools_keep_their_place_and_the_agents_own_are_compared_in_order(
    same, enabled, searched
):
    def build(*own):
        shelf = Shelf(named("pears", enabled=enabled), named("apples"))
        search = [call("find_tools", query="pears apples")] * searched
        return Agent(
            Script([*search, call("apples"), call("pears"), "Done."]),
            tools=[searchable(shelf) if searched else shelf, named("late", enabled=enabled), *own],
            handoffs=[Agent(relay(), name="clerk")],
        )

    run = await build(lookup, calc).run("Go.")
    assert run.messages[-2].text == "pears"
    same(build(lookup, calc), run)
    for kind in ("recorded", "real"):
        assert complaint(build(calc, lookup), run, tools=kind).startswith("Step 1 differs")


async def test_a_tool_that_both_agents_of_a_hand_off_have_keeps_its_place_beside_a_toolset(same):
    clerk = Agent(Script(["Done."]), name="clerk", tools=[calc, lookup, Shelf(named("apples"))])
    agent = Agent(Script([call("transfer_to_clerk")]), tools=[lookup], handoffs=[clerk])
    run = await agent.run("Go.")
    assert run.output == "Done."
    same(agent, run)


async def test_deps_reach_instructions_and_real_tools(same):
    def who(context: Context) -> str:
        return context.deps

    agent = Agent(relay(call("who")), tools=[who], instructions=lambda context: f"Serve {context.deps}.")
    same(agent, await agent.run("Who?", deps="Ann"), deps="Ann")


def complaint(agent, run, **options):
    with pytest.raises(ReplayMismatch) as mismatch:
        replay(agent, run, **options)
    return str(mismatch.value).removesuffix("\nIf the change is meant, record the run again.")


async def test_the_first_request_that_differs_is_shown_as_a_diff():
    @tool(name="calc")
    def subtracting(a: int, b: int) -> int:
        """The sum of two numbers."""
        return a - b

    run = await adder().run("Add.")
    assert complaint(adder(tools=[lookup, subtracting]), run, tools="real").splitlines() == [
        "Step 3 differs:",
        "--- recorded",
        "+++ today",
        "@@ -35,3 +35,3 @@",
        " result of lookup: 9",
        " call: calc(a=11, b=9)",
        "-result of calc: 20",
        "+result of calc: 2",
    ]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"instructions": "Be brief."}, ["Step 1 differs", "+instructions: Be brief."]),
        ({"tools": [lookup]}, ["Step 1 differs", "-tool calc: The sum of two numbers."]),
        ({"tools": [calc, lookup]}, ["Step 1 differs", "-tool lookup", "+tool lookup"]),
        ({"output_type": Total}, ["Step 1 differs", "+instructions: Give your final answer as JSON"]),
        ({"limits": Limits(steps=2)}, ["The closing turn differs", "+user: You must stop now"]),
        ({"hooks": [Tally()]}, ["Step 1 differs", "+user: 0 calls so far."]),
        ({"verify": lambda output, context: "Too low."}, ["Step 4 is not in the recording", "Too low."]),
        ({"planner": True}, ["write_plan", "not called then"]),
        ({"tools": [lookup, tool(calc, approval=True)]}, ["calc(a=11, b=9) needs approval today"]),
    ],
)
async def test_a_change_to_the_agent_is_named(change, shown):
    said = complaint(adder(**change), await adder().run("Add."))
    assert all(each in said for each in shown), said


async def test_a_result_from_before_a_pause_is_compared_after_it():
    def build(number):
        model = relay(call("refund", order=7), call("stock"))
        return Agent(model, tools=[shop([]), tool(lambda: number, name="stock")])

    run = await build(1).run("Refund.")
    run = await build(1).resume(run, approve=run.pending)
    assert "+result of stock: 2" in complaint(build(2), run, tools="real")


async def test_an_approval_that_was_dropped_is_a_difference():
    paid, model = [], relay(call("refund", order=7))
    run = await Agent(model, tools=[shop(paid)]).run("Refund.")
    said = complaint(Agent(model, tools=[shop(paid, approval=False)]), run, tools="real")
    assert (said, paid) == ("refund(order=7) needed approval then, but not today.", [])


async def test_a_check_that_was_dropped_is_a_difference():
    run = await KINDS["unverified"][0]().run("Go.")
    assert "stopped as done, with 2 recorded request(s) to go" in complaint(Agent(Script([])), run)


async def test_a_hook_that_writes_other_messages_is_a_difference():
    run = await adder(hooks=[Tally()]).run("Add.")
    assert "The hooks write other messages" in complaint(adder(), run)


async def test_another_image_is_a_difference():
    def snapshot() -> Image:
        return Image(b"a pictura")

    run = await KINDS["images"][0]().run("Look.")
    assert "+image: Image(9 bytes" in complaint(Agent(Script([]), tools=[snapshot]), run, tools="real")


async def test_a_difference_in_a_sub_agent_says_where():
    run = await boss(boss(adder(name="scout"), name="middle")).run("Add.")
    today = boss(boss(adder(name="scout", instructions="New."), name="middle"))
    assert complaint(today, run).startswith("Step 1 in scout:call_2 in middle:call_1 differs")


async def test_a_sub_agent_that_asks_for_more_is_a_difference():
    run = await boss(adder(name="scout")).run("Add.")
    today = boss(adder(name="scout", verify=lambda output, context: "Too low."))
    assert complaint(today, run).startswith("Step 4 in scout:call_1 is not in the recording")


async def test_a_sub_agent_that_became_a_function_does_not_run():
    run = await boss(scout := adder(name="scout")).run("Add.")
    ran, old = [], scout.as_tool()
    today = Tool(old.name, old.description, old.parameters, lambda task: ran.append(task))
    assert "3 recorded request(s) to go" in complaint(boss(today), run)
    assert not ran


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(JournalError, match=r"missing\.jsonl"):
        replay(adder(), tmp_path / "missing.jsonl")
    with pytest.raises(ConfigError, match="'recorded' or 'real'"):
        replay(adder(), tmp_path, tools="fake")
    with pytest.raises(ConfigError, match="Agent"):
        replay(tmp_path, adder())
