"""Many tools, of which the model is offered those that it has found."""

import sys

import pytest

from tests.products.kit import PRICE, answering, assert_survives
from treadle import Agent, ConfigError, Journal, Limits, Tool, tool
from treadle.guards import Compaction
from treadle.testing import ReplayMismatch, Script, call, replay
from treadle.tools import searchable
from treadle.tools.mcp import MCP
from treadle.tools.search.ranking import Ranking


def made(name, description="", **options):
    parameters = {"type": "object", "properties": {"id": {"type": "integer"}}}
    return Tool(name, description, parameters, lambda id=0: f"{name} ran", on_unknown="retry", **options)


MANY = [made(f"filler_{number}", "Does nothing of use. " * 10) for number in range(300)]
PARCEL, REFUND = made("track_parcel", "Where a parcel is."), made("refund_order", "Pays an order back.")


def find(query):
    return call("find_tools", query=query)


def offered(model):
    return [[each.name for each in request.tools] for request in model.requests if request.purpose == "step"]


def tracker(**script):
    turns = {"Go": find("parcel"), "You can now": call("track_parcel"), "track_parcel ran": "In Leeds."}
    return answering(turns, **script)


async def test_the_tools_only_grow_and_new_ones_go_last():
    model = Script([find("parcel"), find("refunds"), find("parcels"), call("refund_order"), "Done."])
    run = await Agent(model, tools=[searchable([REFUND, *MANY, PARCEL]), made("always")]).run("Go")
    assert run.messages[-2].text == "refund_order ran"
    names = ["find_tools", "always", "track_parcel", "refund_order"]
    assert offered(model) == [names[:2], names[:3], names, names, names]
    assert sum(event.type == "requested" and event.tools is not None for event in run.events) == 3


async def test_a_tool_that_was_not_found_does_not_run():
    model = Script([call("track_parcel"), find("zebra"), "No."])
    run = await Agent(model, tools=[searchable([PARCEL])]).run("Go")
    assert run.messages[2].cause == "unknown_tool" and "find_tools" in run.messages[2].text
    assert run.messages[4].text.startswith("No tool matches.")


async def test_it_survives_a_kill_after_any_event_a_fork_and_a_replay():
    agent = Agent(tracker(), tools=[searchable([PARCEL, REFUND])])
    run = await agent.run("Go")
    assert run.output == "In Leeds."
    await assert_survives(agent, run)


async def test_a_found_tool_waits_for_approval_and_another_process_runs_it(tmp_path):
    def agent():
        tools = searchable([tool(PARCEL, approval=True), *MANY])
        return Agent(tracker(), tools=tools, journal=Journal(tmp_path / "runs.db"))

    run = await agent().run("Go")
    assert [each.name for each in run.pending] == ["track_parcel"]
    assert (await agent().resume(run.id, approve=run.pending)).output == "In Leeds."


async def test_what_was_found_outlasts_compaction():
    def read(page: int) -> str:
        return f"Page {page}. " + "word " * 150

    steps = iter([find("parcel"), *(call("read", page=page) for page in range(25)), "Done."])
    model = Script([lambda request: next(steps) if request.purpose == "step" else "A summary."] * 60)
    agent = Agent(model, tools=[read, searchable([PARCEL, REFUND])], hooks=[Compaction(window=2_000)])
    run = await agent.run("Go", limits=Limits(steps=40))
    assert run.output == "Done."
    assert not any("You can now call" in each.text for each in model.requests[-1].messages[1:])
    assert "track_parcel" in offered(model)[-1] and "refund_order" not in offered(model)[-1]


async def test_a_run_from_history_has_the_tools_that_were_called():
    model = tracker()
    agent = Agent(model, tools=[searchable([PARCEL, REFUND])])
    await agent.run("And now?", history=(await agent.run("Go")).messages)
    assert offered(model)[-1] == ["find_tools", "track_parcel"]


async def test_a_tool_that_its_own_rule_hides_is_neither_found_nor_offered():
    staff = tool(REFUND, enabled=lambda context: context.deps == "staff")
    model = answering({"Go": find("refund")})
    agent = Agent(model, tools=[searchable([staff])])
    assert "No tool matches" in (await agent.run("Go", deps="guest")).output
    run = await agent.run("Go", deps="staff")
    assert offered(model)[-1] == ["find_tools", "refund_order"]
    await agent.resume(run, say="Again", deps="guest")
    assert offered(model)[-1] == ["find_tools"]


async def test_a_sub_agent_searches_for_itself_under_a_ceiling_that_all_the_schemas_would_break():
    inner = Agent(tracker(price=PRICE), name="courier", tools=[searchable([PARCEL, *MANY])])
    model = answering({"Go": find("courier"), "You can": call("courier", task="Go")}, price=PRICE)
    agent = Agent(model, tools=[searchable([inner, *MANY])], limits=Limits(usd=0.02))
    run = await agent.run("Go")
    assert (run.status, run.output) == ("done", "Re: In Leeds.")
    await assert_survives(agent, run)


@pytest.mark.parametrize(
    ("count", "window", "searches"), [(300, 100_000, True), (300, 900_000, False), (5, 2_000, False)]
)
async def test_above_a_share_of_the_window(count, window, searches):
    model = Script(["Hello."], context_window=window)
    await Agent(model, tools=[searchable(MANY[:count], trigger=0.1)]).run("Go")
    assert offered(model) == [["find_tools"] if searches else [each.name for each in MANY[:count]]]


@pytest.mark.parametrize("trigger", [-1, 1, 10, "0.1", float("nan")])
def test_a_share_that_is_none_is_refused(trigger):
    with pytest.raises(ConfigError, match="share of the context window"):
        searchable([], trigger=trigger)


SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("depot", instructions="Ids are numbers.")
for name in ["track_parcel", *(f"shelf_{n}" for n in range(20))]:
    server.tool(name=name, description="Looks in the depot. " * 10)(lambda: "In the depot.")
server.run()
"""


async def test_an_mcp_tool_is_found_by_its_new_name_and_replays_with_no_server():
    server = MCP([sys.executable, "-c", SERVER], name="depot")
    model = Script([find("depot parcel"), call("depot_track_parcel"), "Done."], context_window=8_000)
    agent = Agent(model, tools=[searchable([PARCEL, REFUND, server], trigger=0.1)])
    run = await agent.run("Go")
    assert "depot_track_parcel" in run.messages[2].text
    assert run.messages[4].text == "In the depot." and "Ids are numbers." in model.requests[0].instructions
    assert offered(model)[0] == ["find_tools"] and "depot" in model.requests[0].tools[0].description
    assert (await replay(agent, run)).output == "Done."
    with pytest.raises(ReplayMismatch, match="track_parcel"):
        await replay(Agent(model, tools=[searchable([tool(PARCEL, description="New."), server])]), run)


CATALOG = [
    (made("createIssue", "Opens a ticket."), "GitHub"),
    (made("create_issue", "Opens a ticket."), "gitlab"),
    (made("list_issues", "Gives what create_issue made, issue by issue."), "gitlab"),
    (made("weather", "查询城市的天气"), ""),
    (made("menu", "Die Karte des Cafés"), ""),
]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("creating issues on github", "createIssue"),
        ("gitlab: new ticket", "create_issue"),
        ("create_issue", "create_issue"),
        ("raise bugs in GitLab", "create_issue"),
        ("天气", "weather"),
        ("CAFE", "menu"),
        ('name:"menu" NOT (x*', "menu"),
        ("menu " + "x" * 1_000_000, "menu"),
        ("", None),
        ('" * \0', None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_the_best_match(query, best):
    assert next(iter(Ranking().best(query, CATALOG, 5)), None) == best


async def test_an_embedder_finds_by_meaning_and_reads_each_tool_once():
    read = []

    def embedder(texts):
        read.extend(texts)
        return [[1.0, 0.0] if "money" in text or "Pays" in text else [0.0, 1.0] for text in texts]

    model = Script([find("return money"), find("shipment"), "Done."])
    run = await Agent(model, tools=searchable([PARCEL, REFUND], embedder=embedder)).run("Go")
    assert run.messages[2].text.startswith("You can now call: refund_order, ")
    assert run.messages[4].text.startswith("You can now call: track_parcel, ")
    assert len(read) == 4


async def test_if_the_embedder_fails_words_still_match(tmp_path, caplog):
    run = await Agent(tracker(), tools=searchable([PARCEL], embedder=tmp_path)).run("Go")
    assert run.output == "In Leeds." and "has no tokenizer.json" in caplog.text
