"""Submitting and steering runs, with a real server and a real worker."""

import asyncio
import os
import ssl
import subprocess
from dataclasses import dataclass

import pytest

from tests.servers import free_port, require
from tests.temporal.kit import by_step, echo, kinds, until
from tests.temporal.servers import forwarded
from treadle import Agent, Budget, ConfigError, Context, Journal, Limits, RunBusy, RunNotFound, tool
from treadle.temporal import Client, TemporalError, Worker
from treadle.testing import call


@tool(approval=True)
def refund(order: int) -> str:
    return f"refunded {order}"


def count(to: int) -> int:
    return to


def refunder():
    return Agent(by_step(call("refund", order=7), echo), tools=[refund])


@dataclass
class Total:
    cents: int


async def test_a_run_is_the_same_on_a_worker_and_temporal_sees_none_of_it(fleet):
    agent = Agent(by_step(call("count", to=3), '{"cents": 4711}'), tools=[count], output_type=Total)
    async with fleet.worker(agent), fleet.client(agent) as client:
        queued = await client.submit("A confidential task", meta={"tenant": "acme"})
        followed = [event async for event in client.follow(queued.id)]
        run = await client.wait(queued.id)
        workflow = await fleet.workflow(run.id)
        assert await workflow.result() == "done"

    assert (queued.status, run.output) == ("running", Total(4711))
    assert run.messages == (await agent.run("A confidential task")).messages
    assert followed == list(run.events)
    place = {"address": fleet.address, "namespace": "default", "queue": fleet.queue}
    assert run.meta == {"tenant": "acme", "temporal": place}
    stored = b"".join(event.SerializeToString() for event in (await workflow.fetch_history()).events)
    assert run.id.encode() in stored
    assert not any(word in stored for word in (b"confidential", b"cents", b"acme", b"hunter2"))


async def test_on_one_machine_a_sqlite_file_will_do(fleet, tmp_path):
    fleet.journal = Journal(tmp_path / "runs.db")
    async with fleet.worker(agent := refunder()), fleet.client(agent) as client:
        paused = await client.wait((await client.submit("Refund", id="r")).id)
        await client.approve("r", paused.pending[0].id)
        assert (await client.wait("r")).output == "refunded 7"


async def test_submitting_again_makes_no_second_run(fleet):
    agent = Agent(model := by_step("Hello"))
    client = fleet.client(agent)
    await asyncio.gather(*(client.submit("Greet", id="one") for _ in range(5)))
    async with fleet.worker(agent):
        run = await client.wait("one")
        assert (await client.submit("Greet", id="one")).events == run.events
        with pytest.raises(ConfigError, match="another task"):
            await client.submit("Something else", id="one")
    assert len(model.requests) == 1


async def test_a_pause_holds_no_slot_and_needs_no_agent_to_decide(fleet):
    client, desk = fleet.client(agent := refunder()), fleet.client(queue="some other")
    async with fleet.worker(agent, concurrency=1):
        for id in "abc":
            await client.submit("Refund", id=id)
        [pending] = {(await client.wait(id)).pending[0].id for id in "abc"}
        with pytest.raises(ConfigError, match="is not pending"):
            await desk.approve("a", "nonsense")
        await desk.approve("a", pending, by="desk")
        await desk.approve("a", pending, by="desk")
        await desk.deny("b", {pending: "too old"})
        await desk.say("c", "Never mind")
        a, b, c = [await desk.wait(id) for id in "abc"]
    assert a.output == "refunded 7"
    assert [event.by for event in a.events if event.type == "decided"] == ["desk"]
    assert "too old" in b.output
    assert c.output == "Never mind"


async def test_a_decision_waits_for_a_busy_run_and_a_message_is_refused(fleet):
    release = asyncio.Event()

    @tool(approval=True)
    async def slow(n: int) -> int:
        await release.wait()
        return n

    agent = Agent(by_step([call("slow", n=1), call("slow", n=2)], "Both"), tools=[slow])
    async with fleet.worker(agent), fleet.client(agent) as client:
        first, second = (await client.wait((await client.submit("Go", id="r")).id)).pending
        await client.approve("r", first.id)
        await anext(event async for event in client.follow("r") if event.type == "call_started")
        deciding = asyncio.create_task(client.approve("r", second.id))
        with pytest.raises(RunBusy):
            await client.say("r", "Hurry")
        release.set()
        await deciding
        assert [each.text for each in (await client.wait("r")).messages[2:]] == ["1", "2", "Both"]


async def test_no_message_is_lost_to_a_workflow_that_is_just_ending(fleet):
    agent = Agent(by_step(echo), limits=Limits(steps=1))
    async with fleet.worker(agent), fleet.client(agent) as client:
        await client.submit("0", id="chat")
        for number in range(1, 16):
            assert (await client.wait("chat")).output == str(number - 1)
            await client.say("chat", str(number))
        assert (await client.wait("chat")).usage.steps == 16


async def test_limits_travel_with_the_run_and_can_be_raised(fleet):
    agent = Agent(by_step(*(call("count", to=n) for n in range(4)), "Counted"), tools=[count])
    async with fleet.worker(agent), fleet.client(agent) as client:
        await client.submit("Count", id="r", limits=Limits(steps=2))
        run = await client.wait("r")
        assert (run.status, run.reason) == ("limit", "steps")
        await fleet.client().resume("r", limits=Limits(steps=9))
        assert (await client.wait("r")).output == "Counted"


async def test_a_message_may_start_the_limits_afresh(fleet):
    turns = call("count", to=1), "Cut short", call("count", to=2), "Counted"
    async with fleet.worker(agent := Agent(by_step(*turns), tools=[count], limits=Limits(steps=1))):
        await (client := fleet.client(agent)).submit("Count", id="r")
        assert (await client.wait("r")).usage.steps == 1
        await client.resume("r", say="Count on", afresh=True)
        assert (await client.wait("r")).usage.steps == 2


async def test_cancelling_a_queued_a_working_and_a_paused_run(fleet):
    started = asyncio.Event()

    async def hang() -> None:
        started.set()
        await asyncio.Event().wait()

    def first(request):
        return call("hang") if echo(request) == "hang" else call("refund", order=1)

    client = fleet.client(agent := Agent(by_step(first, "Back"), tools=[hang, refund]))
    await client.submit("hang", id="queued")
    assert await client.cancel("queued")
    async with fleet.worker(agent):
        await client.submit("hang", id="working")
        await client.submit("refund", id="paused")
        await started.wait()
        await client.wait("paused")
        assert await client.cancel("working") and await client.cancel("paused")
        for id in ("queued", "working", "paused"):
            assert await (await fleet.workflow(id)).result() == "cancelled"
            assert (await client.wait(id)).status == "cancelled"
        assert not await client.cancel("working")
        assert (await client.submit("hang", id="queued")).usage.steps == 0
        assert (await client.wait("queued")).status == "cancelled"
        await client.resume("working")
        assert (await client.wait("working")).output == "Back"


async def test_a_cancel_that_temporal_never_heard_of_is_found_at_the_next_look(fleet):
    async with fleet.worker(agent := refunder()), fleet.client(agent) as client:
        await client.submit("Refund", id="r")
        workflow = await fleet.workflow("r")

        async def has_timer():
            return "timer_started" in kinds(await workflow.fetch_history())

        await until(has_timer)
        await fleet.journal.cancel("r")
        await workflow.signal("wake")  # In place of an hour's wait.
        assert await workflow.result() == "cancelled"
    assert (await client.wait("r")).status == "cancelled"


async def test_cancelling_the_workflow_cancels_the_run(fleet):
    async def hang() -> None:
        await asyncio.Event().wait()

    async with fleet.worker(agent := Agent(by_step(call("hang")), tools=[hang])):
        await (client := fleet.client(agent)).submit("Go", id="r")
        await anext(event async for event in client.follow("r") if event.type == "call_started")
        await (await fleet.workflow("r")).cancel()
        assert (await client.wait("r")).status == "cancelled"


async def test_a_terminated_workflow_is_reported_and_replaced(fleet, caplog):
    client = fleet.client(agent := Agent(by_step("Hello")))
    await client.submit("Greet", id="r")
    await (await fleet.workflow("r")).terminate()
    with pytest.raises(TemporalError, match="treadle resume r"):
        await client.wait("r")
    assert caplog.text.count(f"No worker serves the queue {fleet.queue}") == 1
    await client.resume("r")
    async with fleet.worker(agent):
        assert (await client.wait("r")).output == "Hello"


async def test_a_workflow_that_the_server_has_forgotten_is_reported(fleet, tmp_path):
    await (client := fleet.client(Agent(by_step("Hello")))).submit("Greet", id="r")
    await fleet.journal.export("r", path := tmp_path / "r.jsonl")
    await fleet.journal.import_(path, id="copy")
    with pytest.raises(TemporalError, match="no record of it"):
        await client.wait("copy")


async def test_a_worker_with_another_journal_is_reported(fleet, tmp_path):
    async with fleet.worker(agent := Agent(by_step("Hello")), journal=tmp_path / "other.db"):
        await (client := fleet.client(agent)).submit("Greet", id="r")
        with pytest.raises(TemporalError, match="Give workers and clients one journal"):
            await client.wait("r")


async def test_deps_come_from_the_worker(fleet):
    def tenant(context: Context) -> str:
        return context.deps

    async def deps(run):
        return f"{run.meta['tenant']} in {run.id}"

    async with fleet.worker(agent := Agent(by_step(call("tenant"), echo), tools=[tenant]), deps=deps):
        await (client := fleet.client(agent)).submit("Who?", id="r", meta={"tenant": "acme"})
        assert (await client.wait("r")).output == "acme in r"


async def test_without_a_server_nothing_is_stored_and_a_cancel_still_holds(fleet):
    await fleet.client(agent := refunder()).submit("Refund", id="old")
    client = fleet.client(agent, address=f"127.0.0.1:{free_port()}")
    with pytest.raises(TemporalError, match=r"127\.0\.0\.1.*connection refused"):
        await client.submit("Refund", id="new")
    assert await client.cancel("old")
    assert [(run.id, run.status) for run in await fleet.journal.runs()] == [("old", "cancelled")]


async def test_temporals_own_settings_are_used(fleet, monkeypatch):
    key = "a-key-that-must-stay-secret"
    monkeypatch.setenv("TEMPORAL_ADDRESS", fleet.address)
    monkeypatch.setenv("TEMPORAL_API_KEY", key)
    with pytest.raises(TemporalError) as refused:  # A key turns TLS on, which this server does not speak.
        await fleet.client(refunder(), address=None).submit("Refund")
    assert key not in str(refused.value)
    monkeypatch.setenv("TEMPORAL_TLS", "false")
    run = await fleet.client(refunder(), address=None).submit("Refund")
    assert run.meta["temporal"]["address"] == fleet.address
    assert not any(key in event.to_json() for event in run.events)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    with pytest.raises(TemporalError, match="namespace nowhere"):
        await fleet.client(refunder()).submit("Refund")
    with pytest.raises(TemporalError, match=r"nowhere: Namespace nowhere is not found\. Check"):
        await Worker(refunder(), journal=fleet.journal).run()
    assert len(await fleet.journal.runs()) == 1


def certificate(folder, name):
    """The paths of a new self-signed certificate and of its key."""
    options = (
        f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -days 1 "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE "
        f"-out {name}.pem -keyout {name}.key -config {os.devnull}"
    )
    subprocess.run([require("openssl"), *options.split()], cwd=folder, check=True, capture_output=True)
    return str(folder / f"{name}.pem"), str(folder / f"{name}.key")


def headers(sent):
    """Of each request on an HTTP/2 connection."""
    decoder, at = pytest.importorskip("hpack").Decoder(), len(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    while at < len(sent):
        end = at + 9 + int.from_bytes(sent[at : at + 3])
        if sent[at + 3] == 1:
            yield dict(decoder.decode(bytes(sent[at + 9 : end])))
        at = end


async def test_mutual_tls_and_an_api_key(fleet, monkeypatch, tmp_path):
    theirs, ours = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ours[0])
    tls.load_cert_chain(*theirs)
    tls.set_alpn_protocols(["h2"])
    tls.verify_mode = ssl.CERT_REQUIRED
    agent = Agent(by_step("Hello"))
    async with forwarded(fleet.address, tls) as proxy:
        fleet.address = proxy.address
        monkeypatch.setenv("TEMPORAL_API_KEY", "the-key")
        monkeypatch.setenv("TEMPORAL_TLS_CLIENT_CERT_PATH", ours[0])
        monkeypatch.setenv("TEMPORAL_TLS_CLIENT_KEY_PATH", ours[1])
        with pytest.raises(TemporalError, match="certificate"):
            await fleet.client(agent).submit("Greet")
        assert not proxy.heard
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", theirs[0])
        async with fleet.worker(agent), fleet.client(agent) as client:
            assert (await client.wait((await client.submit("Greet")).id)).output == "Hello"
    requests = [request for sent in proxy.heard for request in headers(sent)]
    assert {request.get("authorization") for request in requests} == {"Bearer the-key"}
    methods = {request[":path"].rpartition("/")[2] for request in requests}
    assert {"SignalWithStartWorkflowExecution", "PollActivityTaskQueue"} <= methods


async def test_bad_requests_are_refused(fleet):
    client = fleet.client(refunder())
    with pytest.raises(ConfigError, match="Budget stays in its process"):
        await client.submit("Refund", limits=Limits(budget=Budget(usd=1)))
    with pytest.raises(ConfigError, match="empty"):
        await client.submit(" ")
    with pytest.raises(ConfigError, match="needs the agent"):
        await fleet.client().submit("Refund")
    for request in (
        client.wait("x"),
        client.cancel("x"),
        client.say("x", "Hello"),
        anext(client.follow("x")),
    ):
        with pytest.raises(RunNotFound):
            await request


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"journal": None}, "TREADLE_JOURNAL"),
        ({"address": "localhost"}, "HOST:PORT"),
        ({"queue": ""}, "queue's name"),
        ({"concurrency": 0}, "concurrency"),
        ({"grace": -1}, "grace"),
        ({"deps": lambda: 1}, "function of the run"),
        ({"deps": {"a": 1}}, "function of the run"),
    ],
)
def test_a_worker_refuses_bad_settings(options, message):
    with pytest.raises(ConfigError, match=message):
        Worker(refunder(), **{"journal": "unused.db"} | options)


def test_the_journal_may_come_from_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_JOURNAL", str(tmp_path / "shared.db"))
    assert "shared.db" in repr(Client(refunder()).journal)
    assert "own.db" in repr(Client(Agent(by_step("Hi"), journal=tmp_path / "own.db")).journal)
