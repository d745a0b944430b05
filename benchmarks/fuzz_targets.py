"""What fuzz.py feeds. A target gives its kinds of input, each with a name, valid samples and a check."""

import json
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import httpx
import msgspec
import pydantic

from tests.providers import test_markup as markup
from tests.providers.protocols import PROTOCOLS
from tests.providers.server import Answer, Server
from tests.serve.desk import Desk
from treadle import ConfigError, Journal, ModelError, Reply, load_model
from treadle.core.errors import JournalError
from treadle.journals import export
from treadle.observe.plain import as_json
from treadle.observe.report import render
from treadle.serve import create_app
from treadle.validation import jsontext
from treadle.validation.output import Output

SAMPLES = Path(__file__).resolve().parents[1] / "tests/samples"


def require_storable(reply):
    data = msgspec.json.encode(reply)
    assert msgspec.json.decode(data, type=Reply) == reply, "the reply changes when it is stored"


@asynccontextmanager
async def streams(folder):
    """Each protocol's replies and errors, from a server on loopback."""

    async def check(model, answer, data):
        server.script(Answer(data, **answer))
        deltas = []
        try:
            require_storable(await model.reply(markup.ASK, deltas.append))
        except ModelError as error:
            msgspec.json.encode([str(error), error.feedback, error.usage, error.retry_after])
        "".join(delta.text for delta in deltas).encode()

    calls = [("c1", "add", markup.ARGUMENTS), ("c2", "save", '{"text": "é"}')]
    replies = [
        {"text": "Hi 😀."},
        {"text": "So.", "calls": calls, "thought": "Hm."},
        {"calls": calls, "cut": True},
    ]
    error = {
        "message": "Try again in 2.5s: 9000 tokens > 8192 maximum",
        "type": "x",
        "code": 429,
        "param": "x",
    }
    details = {
        "details": [{"retryDelay": "3s"}],
        "metadata": {"raw": "{}"},
        "failed_generation": markup.HERMES,
    }
    errors = [json.dumps({"error": each}).encode() for each in (error, error | details)]
    message = {
        "content": "Hi",
        "thinking": "Hm",
        "tool_calls": [{"function": {"name": "add", "arguments": {}}}],
    }
    lines = [{"message": message, "done": False}, {"done": True, "done_reason": "stop", "eval_count": 3}]
    kinds = []
    with Server() as server:
        server.pages = {"/api/show": Answer({})}
        async with AsyncExitStack() as stack:

            async def add(name, model, seeds, **answer):
                kinds.append((name, seeds, partial(check, await stack.enter_async_context(model), answer)))

            for each in PROTOCOLS:
                whole, events = ([each.reply(**r, stream=s).data for r in replies] for s in (False, True))
                events.append(b"event: error\ndata: %b\n\n" % errors[1])
                await add(f"{each}, whole", each.load(server), whole)
                await add(f"{each}, streamed", each.load(server), events, content_type="text/event-stream")
            for status in (400, 429):
                await add(f"status {status}", PROTOCOLS[0].load(server), errors, status=status)
            ollama = load_model("ollama:mine", base_url=server.url, context_window=100_000)
            seeds = ["\n".join(map(json.dumps, lines)).encode()]
            await add("ollama", ollama, seeds, content_type="application/x-ndjson")
            yield kinds


@asynccontextmanager
async def text(folder):
    """Calls and thinking that a model writes as text."""

    async def check(data):
        written = data.decode(errors="replace")
        whole = markup.read([written], live=False)[0]
        size = 1 + len(written) % 7
        streamed, shown, _ = markup.read([written[at : at + size] for at in range(0, len(written), size)])
        require_storable(whole)
        assert streamed == whole, "it reads differently in a stream"
        assert shown.endswith(whole.text), "a stream does not show its text"

    leads = ["", "Let me add them.\n", "<think>Hm.</think>\n", "<|channel|>analysis<|message|>Hm.<|end|>"]
    yield [("text", [(lead + form).encode() for lead in leads for form in markup.FORMS.values()], check)]


class Person(pydantic.BaseModel):
    name: str
    likes: list[int | str] = []
    friend: "Person | None" = None


@asynccontextmanager
async def answers(folder):
    """Typed answers, whole and in part."""
    outputs = [*map(Output, (Person, list[float], dict[str, Person | int], Literal["yes", "no"]))]

    async def check(data):
        written = data.decode(errors="replace")
        for end in (len(written) // 2, len(written)):
            json.dumps(jsontext.partial(written[:end]), ensure_ascii=False, allow_nan=False).encode()
        for output in outputs:
            try:
                accepted, _ = output.read(written)
            except ValueError:
                continue
            output.load(accepted)
            json.loads(accepted)

    values = ['{"name": "Bo \\"é\\"", "likes": [1, "x"], "friend": {"name": "Al"}}', "[1, 2.5e3, -3]", "yes"]
    frames = ["%s", "Here it is [1]:\n```json\n%s\n```\nDone.", '<think>{"name": </think>\n%s']
    yield [("answer", [(frame % value).encode() for frame in frames for value in values], check)]


@asynccontextmanager
async def exports(folder):
    """An export that opens can also be printed, reported and stored."""

    async def check(data):
        (path := folder / "run.jsonl").write_bytes(data)
        try:
            run = export.read(path)
        except JournalError:
            return
        msgspec.json.encode(as_json(run))
        render(run).encode()
        with suppress(JournalError, ConfigError):  # The second is for an id that no journal takes.
            await journal.import_(path)
            await journal.runs()
            await journal.delete(run.id)

    async with Journal(folder / "runs.db") as journal:
        yield [("export", [each.read_bytes() for each in sorted(SAMPLES.glob("exports-*/*.jsonl"))], check)]


PICTURE = "data:image/png;base64,iVBORw0KGgo="
LIMITS = {"steps": 5, "seconds": 30, "tokens": 9000, "usd": None}
HISTORY = [{"id": "1", "role": "user", "content": "Hi"}, {"id": "2", "role": "assistant", "content": "Yes?"}]
THREAD = {"threadId": "RUN", "runId": "1", "state": {}, "context": [], "forwardedProps": {}}
TOOL = {"name": "color", "description": "Pick.", "parameters": {"type": "object", "properties": {"a": {}}}}
VERDICT = {"approved": True, "reason": "No.", "editedArgs": {"order": 8}}
IMAGE = {"type": "image", "source": {"type": "data", "value": "iVBORw0KGgo=", "mimeType": "image/png"}}
PART = {"type": "tool-refund", "toolCallId": "CALL", "output": {"a": 1}, "errorText": "No."}
BODIES = {
    "/runs": [{"task": "add", "id": "new", "meta": {"a": "b", "c": [1]}, "limits": LIMITS}],
    "/runs/RUN/resume": [
        {"approve": ["CALL"], "say": "add", "limits": LIMITS},
        {"deny": {"CALL": "No."}},
        {"edit": {"CALL": {"order": 8}}},
        {"results": {"CALL": {"a": 1}}},
    ],
    "/runs/RUN/fork": [{"step": 0, "say": "add"}],
    "/console/runs/RUN/edit": [{"call": "CALL", "fields": {"0": "8"}}],
    "/console/markdown": [{"text": "# A\n\n- *b* [c](d)\n\n```py\ne = 1\n```\n\n|f|\n|-|\n|g|"}],
    "/ag-ui": [
        THREAD
        | {
            "threadId": "new",
            "tools": [TOOL],
            "messages": [*HISTORY, HISTORY[0] | {"content": "call color"}],
        },
        THREAD
        | {"threadId": "new", "messages": [HISTORY[0] | {"content": [{"type": "text", "text": "a"}, IMAGE]}]},
        THREAD
        | {
            "messages": HISTORY,
            "resume": [{"interruptId": "CALL", "status": "resolved", "payload": VERDICT}],
        },
        THREAD
        | {"messages": [*HISTORY, {"id": "3", "role": "tool", "toolCallId": "CALL", "content": "Porto"}]},
    ],
    "/ai-sdk": [
        {"id": id, "trigger": "submit-message", "messages": [{"id": "1", "role": role, "parts": parts}]}
        for id, role, parts in [
            (
                "new",
                "user",
                [{"type": "text", "text": "add"}, {"type": "file", "url": PICTURE, "filename": "a"}],
            ),
            ("RUN", "user", [{"type": "text", "text": "add"}]),
            ("RUN", "assistant", [PART | {"state": "output-available"}]),
            ("RUN", "assistant", [PART | {"state": "output-error"}]),
            (
                "RUN",
                "assistant",
                [PART | {"state": "approval-responded", "approval": VERDICT | {"id": "CALL"}}],
            ),
        ]
    ],
    "/v1/chat/completions": [
        {"messages": [*HISTORY, {"role": "user", "content": content}], "stream": stream}
        for content, stream in [
            ("add", True),
            ([{"type": "image_url", "image_url": {"url": PICTURE}}], False),
        ]
    ],
    "/mcp": [
        {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": "desk", "arguments": arguments},
        }
        for arguments in [{"task": "add"}, {"task": "add", "run": "RUN"}]
    ],
}


@asynccontextmanager
async def requests(folder):
    """Bodies for each route, with no socket. RUN stands for a paused run, and CALL for its call."""

    async def check(route, data):
        model.requests.clear()
        id, call = await paused(len(data)) if "RUN" in route or b"RUN" in data else ("", "")
        for word, value in (("RUN", id), ("CALL", call)):
            data = data.replace(word.encode(), value.encode())
        response = await client.post(route.replace("RUN", id), content=data)
        assert response.status_code < 500, f"status {response.status_code}"
        for words in ("The server failed", "The server cannot reach", "The run failed"):
            assert words not in response.text, words
        for run in (await client.get("/runs")).raise_for_status().json()["runs"]:
            await settle(run["id"])

    async def paused(number):
        id = (await client.post("/runs", json={"task": ["refund", "call locate"][number % 2]})).json()["id"]
        await client.get(f"/runs/{id}/events")
        return id, (await client.get(f"/runs/{id}")).json()["pending"][0]["id"]

    async def settle(id):
        """Each run that a request has made can be followed, read and deleted."""
        url = f"/runs/{quote(id, safe='')}"
        try:
            (await client.get(f"{url}/events")).raise_for_status()
            run = (await client.get(url)).raise_for_status().json()
            assert run["status"] != "failed", run["error"]
            (await client.get(f"/console{url}/chat")).raise_for_status()
        finally:
            await app.state.service.journal.delete(id)

    app = create_app((model := Desk()).agent(), folder / "runs.db", lambda request: "ann")
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://localhost", headers=headers
    )
    async with app.router.lifespan_context(app), client:
        yield [
            (route, [json.dumps(each).encode() for each in bodies], partial(check, route))
            for route, bodies in BODIES.items()
        ]


TARGETS = {each.__name__: each for each in (streams, text, answers, exports, requests)}
