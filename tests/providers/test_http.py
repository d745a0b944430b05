"""The layer under every protocol: errors, keys, proxies, limits and connections."""

import asyncio
import gc
import itertools
import time
import traceback
import warnings
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.providers.protocols import CHAT, KEY
from tests.providers.server import Answer, Server
from treadle.core.errors import ConfigError, ModelError
from treadle.core.messages import Request, User
from treadle.providers import load_model
from treadle.providers.sse import EventParser
from treadle.runtime import keys

ASK = Request([User("Hello")])


async def failed(model, emit=None):
    with pytest.raises(ModelError) as caught:
        await model.reply(ASK, emit)
    return caught.value


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def error(message, **fields):
    return {"error": {"message": message} | fields}


DAILY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}]


@pytest.mark.parametrize(
    ("status", "body", "kind", "retryable"),
    [
        (429, error("Slow down."), "rate_limit", True),
        (429, error("Please reduce the length of the messages or wait."), "rate_limit", True),
        (429, error("You exceeded your current quota.", code="insufficient_quota"), "rate_limit", False),
        (429, error("You exceeded your current quota.", details=DAILY), "rate_limit", False),
        (402, error("Pay up."), "rate_limit", False),
        (400, error("Your credit balance is too low to access the API."), "bad_request", False),
        (401, {"detail": "Unauthorized"}, "auth", False),
        (403, "Forbidden", "auth", False),
        (400, [error("API key not valid.")], "auth", False),
        (404, {"error": "model 'x' not found"}, "bad_request", False),
        (422, {"detail": [{"loc": ["body"], "msg": "Extra inputs"}]}, "bad_request", False),
        (408, "", "server", True),
        (502, "<html>\n<h1>Bad Gateway</h1></html>", "server", True),
        (529, error("Overloaded", type="overloaded_error"), "server", True),
        (413, error("Request exceeds the maximum size", type="request_too_large"), "overflow", False),
        (400, error("This model's maximum prompt length is 131072."), "overflow", False),
        (400, error("Please reduce the length of the messages or completion."), "overflow", False),
        (400, {"error": "The tokens to keep are greater than the context length"}, "overflow", False),
        (
            400,
            {"message": "Prompt contains 9 tokens, too large for model with 8 maximum context length"},
            "overflow",
            False,
        ),
        (400, error("input length and `max_tokens` exceed context limit: 9 + 9 > 16"), "overflow", False),
        (400, error("Provider returned error", metadata={"raw": "prompt is too long"}), "overflow", False),
        (500, error("Context size has been exceeded."), "overflow", False),
        (400, error("max_tokens: 99999 > 64000, which is the maximum allowed"), "bad_request", False),
    ],
)
async def test_an_error_status_is_classified(server, status, body, kind, retryable):
    server.script(Answer(body, status, {"x-request-id": "req_1"}))
    seen = await failed(CHAT.load(server))
    assert (seen.kind, seen.retryable, seen.status, seen.free) == (kind, retryable, status, True)
    assert seen.request_id == "req_1"
    assert str(seen).startswith("openai-chat:gpt-4o: ")
    assert str(seen).endswith(f"(HTTP {status}, request req_1)")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("headers", "details", "seconds"),
    [
        ({"Retry-After": "7"}, [], 7),
        ({"Retry-After": "7", "retry-after-ms": "250"}, [], 0.25),
        ({"Retry-After": "Thu, 01 Jan 2015 00:00:00 GMT"}, [], 0),
        ({"Retry-After": "soon"}, [], None),
        ({"Retry-After": "inf"}, [], None),
        ({}, [{"retryDelay": "48.5s"}], 48.5),
    ],
)
async def test_the_wait_that_a_provider_asks_for(server, headers, details, seconds):
    server.script(Answer(error("Wait.", details=details), 429, headers))
    assert (await failed(CHAT.load(server))).retry_after == seconds


async def test_retry_after_as_a_date_and_advice_not_to_retry(server):
    headers = {"Retry-After": formatdate(time.time() + 3600, usegmt=True), "x-should-retry": "false"}
    server.script(Answer("", 503, headers))
    seen = await failed(CHAT.load(server))
    assert 3400 < seen.retry_after <= 3600
    assert not seen.retryable


async def test_a_call_that_the_provider_rejects_is_told_to_the_model(server):
    body = error("missing properties: 'name'", code="tool_use_failed", failed_generation="prompt is too long")
    server.script(Answer(body, 400))
    seen = await failed(CHAT.load(server))
    assert (seen.kind, seen.retryable) == ("bad_request", True)
    assert "missing properties: 'name'" in seen.feedback


async def test_a_refused_connection_is_free_and_a_dropped_one_is_not(server, dead_url):
    seen = await failed(CHAT.load(server, base_url=dead_url))
    assert (seen.kind, seen.retryable, seen.free) == ("server", True, True)
    assert f"Cannot connect to {dead_url}: connection refused" in str(seen)
    server.script(Answer(status=None))
    seen = await failed(CHAT.load(server))
    assert (seen.kind, seen.retryable, seen.free, len(server.requests)) == ("server", True, False, 1)


@pytest.mark.parametrize("end", ["hang", "drop"])
async def test_a_complete_stream_is_an_answer_whatever_its_connection_does_next(server, end):
    server.script(CHAT.reply("Hi", stream=True, end=end))
    assert (await CHAT.load(server).reply(ASK, lambda delta: None)).text == "Hi"


async def test_an_error_never_holds_a_key(server, dead_url):
    secrets = [KEY, "pass-w0rd", "query-secret", "header-secret", b64encode(b"me:pass-w0rd").decode()]
    echo = lambda seen: Answer(error(f"Bad {seen.target} {seen.headers} {KEY} pass-w0rd"), 401)  # noqa: E731
    server.script(
        echo, Answer(f"not JSON {KEY}"), Answer(status=None), Answer(b"", 200, {"Content-Length": "x"})
    )
    for url in [server.url] * 4 + [dead_url]:
        url = url.replace("//", "//me:pass-w0rd@") + "/v1?api-version=1&key=query-secret"
        model = CHAT.load(server, base_url=url, headers={"X-Api-Key": "header-secret"})
        seen = await failed(model)
        shown = "".join(traceback.format_exception(seen)) + repr(model) + repr(vars(seen))
        assert not [secret for secret in secrets if secret in shown]
        assert seen.__context__ is seen.__cause__ is None
    assert server.requests[0].target == "/v1/chat/completions?api-version=1&key=query-secret"
    assert server.requests[0].headers["authorization"] == f"Basic {secrets[-1]}"
    assert keys.redact(KEY) == "[key]"


async def test_a_redirect_is_not_followed(server):
    with Server(CHAT.reply("Hi")) as elsewhere:
        server.script(Answer("", 307, {"Location": elsewhere.url}))
        seen = await failed(CHAT.load(server))
        assert (seen.kind, seen.retryable, elsewhere.requests) == ("bad_request", False, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": {"Content-Length": str(1 << 30)}, "end": "hang"},
        {"chunks": itertools.repeat(b" " * 2**20, 80), "end": "hang"},
        {"chunks": itertools.repeat(b"x" * 2**20, 80), "end": "hang", "content_type": "text/event-stream"},
    ],
    ids=["declared", "body", "line"],
)
async def test_a_huge_reply_is_refused_before_its_end(server, fields):
    server.script(Answer(**fields))
    seen = await failed(CHAT.load(server))
    assert "larger than 64 MiB" in str(seen)
    assert not seen.retryable


async def test_a_large_request_is_sent_whole(server):
    server.script(CHAT.reply("Hi"))
    with warnings.catch_warnings(action="error"):
        await CHAT.load(server).reply(Request([User("x" * 3_000_000)]))
    assert len(server.requests[0].body["messages"][0]["content"]) == 3_000_000


async def test_proxy_variables_are_honoured_and_read_once(server, dead_url, monkeypatch):
    server.script(CHAT.reply("Hi"))
    monkeypatch.setenv("http_proxy", server.url.replace("//", "//me:secret@"))
    monkeypatch.setenv("no_proxy", "example.com")
    proxied = CHAT.load(server, base_url=dead_url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert (await proxied.reply(ASK)).text == "Hi"
    [seen] = server.requests
    assert seen.target == f"{dead_url}/chat/completions"
    assert seen.headers["proxy-authorization"] == "Basic " + b64encode(b"me:secret").decode()
    assert "Cannot connect" in str(await failed(CHAT.load(server, base_url=dead_url)))


async def test_a_proxy_that_refuses_a_tunnel_never_sees_the_key(server, dead_url, monkeypatch):
    server.script(Answer("", 407))
    monkeypatch.setenv("https_proxy", server.url)
    monkeypatch.setenv("no_proxy", "example.com")
    seen = await failed(CHAT.load(server, base_url=dead_url.replace("http", "https")))
    assert (seen.kind, seen.free) == ("auth", True)
    assert KEY not in str(server.requests)
    monkeypatch.setenv("https_proxy", "socks5://127.0.0.1:1")
    with pytest.raises(ConfigError, match="https_proxy names a SOCKS"):
        load_model("openai:gpt-4o")


def test_a_model_works_in_one_loop_after_another_and_leaves_nothing_open(server):
    server.script(CHAT.reply("Hi"))
    model = CHAT.load(server)
    gc.collect()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [asyncio.run(model.reply(ASK)).text for _ in range(2)] == ["Hi", "Hi"]
        asyncio.run(until(lambda: server.open == 0))
        gc.collect()
    assert not caught


async def test_an_entered_model_keeps_its_connection_until_the_last_user_leaves(server, stream, emit):
    server.script(CHAT.reply("Hi", stream=stream))
    model = CHAT.load(server)
    async with model:
        async with model:
            await model.reply(ASK, emit)
        await model.reply(ASK, emit)
        assert (server.connections, server.open) == (1, 1)
    await until(lambda: server.open == 0)


async def test_nothing_but_concurrency_bounds_the_requests_in_flight(server):
    async def when_all_are_here(seen):
        await until(lambda: len(server.requests) == 150)
        return CHAT.reply("Hi")

    server.script(when_all_are_here)
    model = CHAT.load(server)
    await asyncio.gather(*(model.reply(ASK) for _ in range(150)))
    assert server.most_in_flight == 150


def test_concurrency_holds_across_threads(server):
    server.script(CHAT.reply("Hi", delay=0.02))
    model = CHAT.load(server, concurrency=2)

    async def several():
        async with model:
            return await asyncio.gather(*(model.reply(ASK) for _ in range(4)))

    with ThreadPoolExecutor(4) as pool:
        replies = sum(pool.map(lambda _: asyncio.run(several()), range(4)), [])  # noqa: RUF017
    assert len(replies) == 16
    assert server.most_in_flight <= 2


async def test_cancelling_closes_the_connection_and_frees_the_slot(server):
    server.script(Answer(events=[], end="hang"), CHAT.reply("Hi"))
    model = CHAT.load(server, concurrency=1)
    attempt = asyncio.create_task(model.reply(ASK))
    await until(lambda: server.requests)
    attempt.cancel()
    await until(lambda: server.open == 0)
    assert (await model.reply(ASK)).text == "Hi"


async def test_an_error_in_emit_stays_the_callers_own(server):
    server.script(CHAT.reply("Hi", stream=True))
    with pytest.raises(KeyError):
        await CHAT.load(server).reply(ASK, {}.__getitem__)


STREAM = (
    '\ufeffdata: {"a":\ndata:1}\n\n: comment\n\nevent: other\nid: 4\ndata: "é"\n\nevent: ping\ndata:\n\n'
    'event: error\ndata: {"message": "x"}\n\n{\n  "error": 1\n}\n\ndata: [DONE]'
)


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.sets(st.integers(1, len(STREAM))))
def test_events_are_the_same_however_their_bytes_are_cut(newline, cuts):
    data, parser = STREAM.replace("\n", newline).encode(), EventParser()
    chunks = [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(data)])]
    assert [event.decode() for chunk in [*chunks, b""] for event in parser.feed(chunk)] == [
        '{"a":\n1}',
        '"é"',
        '{"error":{"message": "x"}}',
        '{\n  "error": 1\n}',
        "[DONE]",
    ]
