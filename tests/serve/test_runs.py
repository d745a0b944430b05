"""The routes under /runs."""

import asyncio

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tests.serve.desk import by_header, deps
from tests.serve.kit import Client, serving, stored
from treadle import ConfigError, Limits
from treadle.observe.plain import as_json
from treadle.serve import create_app, runs, sse


async def test_a_run_is_started_followed_and_read(client, journal):
    id = await client.start("add", meta={"ticket": 7})
    events, run = await client.events(id), await journal.get(id)
    assert [(each["seq"], each["type"]) for each in stored(events)] == [(e.seq, e.type) for e in run.events]
    shown = (await client.get(f"/runs/{id}")).json()
    assert as_json(run).items() <= shown.items()
    assert shown["output"] == "Result: 5" and shown["meta"] == events[0]["meta"] == {"ticket": 7}


async def test_the_same_id_and_task_start_nothing_new(client, desk):
    assert await asyncio.gather(*(client.start("slow a", id="one") for _ in range(5))) == ["one"] * 5
    await client.until("one", "text_delta")
    await client.post("/runs/one/cancel")
    await client.start("slow a", id="one")
    assert (await client.wait("one"))["status"] == "cancelled" and len(desk.requests) == 1
    assert (await client.post("/runs", json={"task": "other", "id": "one"})).status_code == 409


async def test_a_client_that_comes_back_gets_each_event_once_and_the_text_so_far(client, desk):
    id = await client.start("slow a")
    before = stored(await client.until(id, "text_delta"))
    again = client.follow(id, before[-1]["seq"])
    assert (await anext(again))["text"] == "You said: "
    desk.gates["a"].set()
    after = stored([event async for event in again])
    assert before + after == await client.events(id)
    assert await client.events(id, after[-1]["seq"]) == await client.events(id, 10**9) == []


async def test_an_idle_stream_sends_heartbeats(client, monkeypatch):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.02)
    async with client.stream("GET", f"/runs/{await client.start('wait a')}/events") as response:
        async for line in response.aiter_lines():
            if line == ": heartbeat":
                return
    pytest.fail("no heartbeat")


@pytest.mark.parametrize(
    ("task", "verdict", "text", "refunds"),
    [
        ("refund", lambda id: {"approve": [id]}, "refunded 7", [7]),
        ("delegate refund", lambda id: {"approve": id}, "refunded 7", [7]),
        ("refund", lambda id: {"deny": {id: "Too late."}}, "Too late.", []),
        ("refund", lambda id: {"edit": {id: {"order": 8}}}, "refunded 8", [8]),
        ("call locate", lambda id: {"results": {id: "Porto"}}, "Porto", []),
    ],
)
async def test_a_decision_is_stored_before_the_answer_and_is_safe_to_repeat(
    client, desk, journal, task, verdict, text, refunds
):
    run = await client.run(task)
    body = verdict(run["pending"][0]["id"])
    await asyncio.gather(*(client.resume(run["id"], **body) for _ in range(3)))
    assert [e.by for e in (await journal.get(run["id"])).events if e.type == "decided"] == ["operator"]
    assert text in (await client.wait(run["id"]))["output"] and desk.refunds == refunds
    assert (await client.resume(run["id"], **body))["status"] == "done"


async def test_a_decision_waits_for_the_other_calls_of_its_step(client, desk):
    id = await client.start("both a")
    asked = (await client.until(id, "approval_requested"))[-1]
    deciding = asyncio.ensure_future(client.resume(id, approve=[asked["call"]["id"]]))
    assert (await client.post(f"/runs/{id}/resume", json={"approve": ["nothing"]})).status_code == 422
    desk.gates["a"].set()
    await deciding
    assert (await client.wait(id))["status"] == "done" and desk.refunds == [7]


async def test_say_steers_a_live_run_and_goes_on_with_one_that_ended(client, desk):
    id = await client.start("wait a")
    await client.until(id, "call_started")
    await client.resume(id, say="To Porto.")
    desk.gates["a"].set()
    assert (await client.wait(id))["output"] == "You said: To Porto."
    await client.resume(id, say="Thanks.")
    assert [each["text"] for each in (await client.wait(id))["transcript"]][-2:] == [
        "Thanks.",
        "You said: Thanks.",
    ]


async def test_cancel_resume_and_delete(client, desk):
    id = await client.start("slow a")
    assert (await client.delete(f"/runs/{id}")).status_code == 409
    assert (await client.post(f"/runs/{id}/cancel")).json()["status"] == "cancelled"
    desk.gates["a"].set()
    assert (await client.post(f"/runs/{id}/resume")).status_code == 202
    assert (await client.wait(id))["status"] == "done"
    assert (await client.delete(f"/runs/{id}")).status_code == 204
    assert (await client.get(f"/runs/{id}")).status_code == 404


async def test_a_fork_leaves_the_original(client):
    run = await client.run("add")
    copy = (await client.post(f"/runs/{run['id']}/fork", json={"step": 1, "say": "Stop."})).json()["id"]
    assert (await client.wait(copy))["output"] == "You said: Stop."
    assert await client.wait(run["id"]) == run
    assert (await client.post(f"/runs/{run['id']}/fork", json={"step": 9})).status_code == 422


async def test_runs_are_filtered_searched_and_paged(client, monkeypatch):
    for id, task in enumerate(["Green tea", "refund tea", "coffee", "TEA, green", "milk"]):
        await client.run(task, id=f"r{id}")

    async def pages(**query):
        page = (await client.get("/runs", params=query)).json()
        rest = await pages(**query | {"before": page["next"]}) if page["next"] else []
        return [[run["id"] for run in page["runs"]], *rest]

    assert await pages(limit=2) == [["r4", "r3"], ["r2", "r1"], ["r0"]]
    assert await pages(status="paused") == [["r1"]]
    assert await pages(q="green Tea", limit=1) == [["r3"], ["r0"]]
    monkeypatch.setattr(runs, "SEARCHED", 3)
    assert await pages(q="tea") == [["r3"], ["r1", "r0"]]


async def test_a_run_goes_on_with_higher_limits_up_to_the_agents(serve, desk):
    client = await serve(desk.agent(limits=Limits(steps=4)))
    run = await client.run("loop", limits={"steps": 2})
    assert (run["reason"], run["usage"]["steps"], run["max_limits"]["steps"]) == ("steps", 2, 4)
    assert (await client.resume(run["id"], limits={"steps": 100}))["limits"]["steps"] == 4
    assert (await client.wait(run["id"]))["status"] == "limit"
    refused = await client.post(f"/runs/{run['id']}/resume", json={"limits": {"steps": 200}})
    assert refused.status_code == 422 and "new message" in refused.text
    await client.resume(run["id"], say="Hello.")
    assert (await client.wait(run["id"]))["status"] == "done"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe\xfa",
        b'{"task": " "}',
        b'{"task": 1}',
        b'{"task": "x", "tools": []}',
        b'{"task": "x", "id": ""}',
        b'{"task": "x", "id": "a/b"}',
        b'{"task": "x", "id": "\\ud800"}',
        b'{"task": "x", "limits": {"steps": 0}}',
        b'{"task": "x", "limits": {"steps": "9"}}',
        b'{"task": "x", "limits": {"seconds": NaN}}',
        b'{"task": "x", "limits": {"budget": null}}',
        b'{"task": "x", "limits": {"tokens": 1%s}}' % (b"0" * 400),
        b'{"task": "x", "limits": {"usd": 1}}',
        b'{"task": "x", "meta": {"\\ud800": 1}}',
    ],
    ids=lambda body: repr(body[:50]),
)
async def test_a_bad_request_is_explained_and_starts_nothing(client, body):
    response = await client.post("/runs", content=body)
    assert response.status_code in (400, 422) and response.json()["detail"]
    assert (await client.get("/runs")).json()["runs"] == []


async def test_a_body_with_a_bom_and_no_content_type_is_read(client):
    assert (await client.post("/runs", content=b'\xef\xbb\xbf{"task":\r\n"x"}')).status_code == 202


async def test_a_body_that_is_sent_as_a_form_is_explained(client):
    as_curl_does = {"content-type": "application/x-www-form-urlencoded"}
    response = await client.post("/runs", content='{"task": "x"}', headers=as_curl_does)
    assert response.status_code == 422 and "Content-Type: application/json" in response.text


async def test_deps_are_those_of_the_user(serve):
    client = await serve(authenticate=by_header, deps=deps)
    client.headers["authorization"] = "Bearer ann"
    assert (await client.run("call whoami"))["output"] == "Result: deps of ann"


async def test_the_app_works_where_it_is_mounted(desk, journal):
    outer = FastAPI()
    outer.mount("/agent", create_app(desk.agent(), journal, by_header))
    async with (
        serving(outer) as url,
        Client(f"{url}/agent") as client,
        Client(f"{url}/agent", None) as stranger,
    ):
        assert (await client.run("add"))["output"] == "Result: 5"
        assert (await stranger.get("/healthz")).status_code == 200
        assert (await stranger.get("/runs")).status_code == 401
        assert "/runs/{id}/resume" in (await client.get("/openapi.json")).json()["paths"]


def test_the_app_can_be_started_twice(desk, journal):
    app = create_app(desk.agent(), journal, lambda request: 42)
    for _ in range(2):
        with TestClient(app) as client:
            id = client.post("/runs", json={"task": "add"}).json()["id"]
            assert "Result: 5" in client.get(f"/runs/{id}/events").text


@pytest.mark.parametrize("options", [{"authenticate": "token"}, {"deps": lambda: 1}, {"max_live": 0}])
def test_a_wrong_argument_is_refused_at_once(desk, journal, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        create_app(desk.agent(), journal, **options)
