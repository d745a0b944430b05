"""Real traffic, recorded by other projects' test suites, replayed over a socket."""

import json
import random
import re
from functools import partial
from itertools import pairwise

import msgspec
import pytest

from tests.conftest import SHARED, needs_shared
from tests.providers.protocols import ANTHROPIC, CHAT, GEMINI, RESPONSES
from tests.providers.server import Answer, Server
from treadle import Agent, Tool
from treadle.core.errors import ModelError
from treadle.core.events import ReasoningDelta, TextDelta
from treadle.core.messages import Request, User
from treadle.providers import load_model
from treadle.providers.services import SERVICES

pytestmark = needs_shared

PREFIXES = {"openai-responses": "openai"}
BY_FOLDER = {"openai-chat": CHAT, "openai-responses": RESPONSES, "anthropic": ANTHROPIC, "gemini": GEMINI}
FILES = sorted((SHARED / "wire").glob("*/*.json"))
QUESTION = Request([User("Hello")])


def each(keep=lambda exchanges: True):
    paths = [path for path in FILES if keep(json.loads(path.read_bytes())["exchanges"])]
    return pytest.mark.parametrize("path", paths, ids=[f"{p.parent.name}/{p.stem}" for p in paths])


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


def recording(path, server):
    data = json.loads(path.read_bytes())
    prefix = PREFIXES.get(data["protocol"], data["protocol"])
    if (
        prefix == "openai-chat"
        and data["provider"] in SERVICES
        and SERVICES[data["provider"]].protocol == "chat"
    ):
        prefix = data["provider"]
    return load_model(f"{prefix}:recorded", base_url=server.url, price=0, context_window=10**6), data[
        "exchanges"
    ]


def answer(exchange, **changes):
    response = exchange["response"]
    fields = {
        "body": response["body"],
        "status": response["status"],
        "content_type": response["content_type"],
    }
    return Answer(**fields | changes)


def streamed(exchange):
    return "event-stream" in exchange["response"]["content_type"] and "error" not in exchange["expect"]


async def outcome(model, emit=None):
    try:
        reply = await model.reply(QUESTION, emit)
    except ModelError as error:
        return {"error": error.kind}, None
    return {
        "text": reply.text,
        "tool_calls": [
            {"id": c.id or None, "name": c.name, "arguments": c.arguments} for c in reply.tool_calls
        ],
        "input_tokens": reply.usage.input_tokens,
        "cached_tokens": reply.usage.cached_tokens,
        "output_tokens": reply.usage.output_tokens,
        "stop_reason": reply.stop_reason,
    }, reply


@each()
async def test_every_reply_reads_as_expected_however_its_bytes_are_cut(path, server):
    model, exchanges = recording(path, server)
    chance = random.Random(path.name)
    async with model:
        for exchange in exchanges:
            expected = {name: 0 if value is None else value for name, value in exchange["expect"].items()}
            size = len(answer(exchange).data)
            server.script(answer(exchange), answer(exchange, cuts=chance.sample(range(size), 6)))
            deltas = []
            assert (await outcome(model))[0] == expected
            seen, reply = await outcome(model, deltas.append)
            assert seen == expected
            if reply:
                assert "".join(d.text for d in deltas if isinstance(d, TextDelta)) == reply.text
                thoughts = "".join(d.text for d in deltas if isinstance(d, ReasoningDelta))
                assert thoughts.split() == reply.reasoning.split()


END = re.compile(
    rb'"finish_reason": ?"\w|\[DONE\]|"(finishReason|blockReason)"|"type": ?"message_stop"'
    rb'|"type": ?"response\.(completed|incomplete)"'
)


@each(lambda exchanges: any(map(streamed, exchanges)))
async def test_a_stream_cut_short_of_its_end_is_a_failed_attempt(path, server):
    model, exchanges = recording(path, server)
    chance = random.Random(path.name)
    async with model:
        for exchange in filter(streamed, exchanges):
            data = answer(exchange).data
            end = END.search(data).start()
            boundaries = [0, *(gap.end() for gap in re.finditer(rb"\r?\n\r?\n", data[:end]))]
            for cut in {end, boundaries[-1], chance.choice(boundaries), *chance.sample(range(end), 2)}:
                server.script(answer(exchange, body=data[:cut], end=chance.choice(["close", "drop"])))
                with pytest.raises(ModelError) as caught:
                    await model.reply(QUESTION, lambda delta: None)
                assert (caught.value.kind, caught.value.retryable, caught.value.free) == (
                    "server",
                    True,
                    False,
                )


def follow_ups(exchanges):
    """Each reply with calls, and the next request if it was accepted."""
    for before, after in pairwise(exchanges):
        if before["expect"].get("tool_calls") and after["request"] and after["response"]["status"] == 200:
            yield before, after["request"]["body"]


def tools_that_give(calls, texts):
    due = [(call["name"], call["arguments"], text) for call, text in zip(calls, texts, strict=True)]

    async def give(name, /, **arguments):
        due.remove(row := next(row for row in due if row[:2] == (name, arguments)))
        return row[2]

    return [Tool(name, "", {"type": "object"}, partial(give, name)) for name in {row[0] for row in due}]


@each(lambda exchanges: any(follow_ups(exchanges)))
async def test_an_agents_follow_up_carries_what_the_accepted_one_did(path, server):
    model, exchanges = recording(path, server)
    protocol = BY_FOLDER[path.parent.name]
    for exchange, accepted in follow_ups(exchanges):
        calls, theirs = exchange["expect"]["tool_calls"], list(protocol.history(accepted))
        their_calls, their_results = (rows(theirs, kind)[-len(calls) :] for kind in ("call", "result"))
        by_id = dict(their_results)
        texts = [by_id[c[0]] if c[0] else r[1] for c, r in zip(their_calls, their_results, strict=True)]
        server.script(answer(exchange), protocol.reply("Done."))
        run = await Agent(model, tools=tools_that_give(calls, texts)).run("Hello")
        assert run.output == "Done."
        ours = list(protocol.history(server.requests[1].body))
        ids = [row[0] for row in rows(ours, "call")]
        assert [row[1:] for row in rows(ours, "call")] == [row[1:] for row in their_calls]
        assert rows(ours, "result") == list(zip(ids, texts, strict=True))
        for call, our_id, their_call in zip(calls, ids, their_calls, strict=True):
            # Where the provider gave no id, each client makes up its own.
            assert our_id == call["id"] == (their_call[0] or our_id) if call["id"] else our_id
        earlier = list(protocol.history(exchange["request"]["body"]))
        their_reasoning = [row for row in theirs if row[0] == "reasoning" and row not in earlier]
        assert [row for row in ours if row in their_reasoning] == their_reasoning


def rows(history, kind):
    return [row[1:] for row in history if row[0] == kind]


HOSTS = {"venice": "https://api.venice.ai/api/v1"}  # Only named: nothing is sent.


def test_no_recorded_request_was_billed_more_input_than_its_bound():
    checked = 0
    for path in FILES:
        data = json.loads(path.read_bytes())
        for exchange in data["exchanges"]:
            if exchange["request"] and (billed := exchange["expect"].get("input_tokens")):
                body = exchange["request"]["body"]
                name = f"{PREFIXES.get(data['protocol'], data['protocol'])}:{body.get('model', 'gemini')}"
                model = load_model(
                    name, base_url=HOSTS.get(data["provider"]), reasoning=body.get("reasoning")
                )
                bounds = model.dialect.bounds
                hidden = bounds.hidden_for_tools if body.get("tools") else bounds.hidden
                assert billed <= len(msgspec.json.encode(body)) + hidden, path.name
                checked += 1
    assert checked > 300
