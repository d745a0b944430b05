"""`timeout` is about silence: what counts as that, and what an attempt that it ends leaves behind."""

import asyncio
import socket
import time
from contextlib import ExitStack

import pytest

from tests.providers.protocols import CHAT
from tests.providers.server import Answer
from tests.providers.test_http import ASK, failed, until
from treadle import Request, User
from treadle.providers.watchdog import Watchdog

HANG = Answer(status=None, end="hang")


async def test_a_server_that_never_answers_times_out(server):
    server.script(HANG)
    began, seen = time.monotonic(), await failed(CHAT.load(server, timeout=0.1))
    assert "sent nothing for 0.1 s" in str(seen)
    assert time.monotonic() - began >= 0.1
    assert (seen.retryable, seen.free, asyncio.current_task().cancelling()) == (True, False, 0)
    await until(lambda: not server.open)


async def test_a_reply_may_take_longer_than_the_timeout_while_bytes_come(server):
    def slowly():
        for _ in range(15):
            time.sleep(0.1)
            yield b": still here\n\n"
        yield CHAT.reply("Hi", stream=True).data

    server.script(Answer(chunks=slowly(), content_type="text/event-stream"))
    assert (await CHAT.load(server, timeout=1).reply(ASK, lambda delta: None)).text == "Hi"


async def test_one_silent_request_ends_alone(server):
    server.script(lambda seen: HANG if b"Hello" in seen.data else CHAT.reply("Hi"))
    async with CHAT.load(server, timeout=0.5) as model:
        silent = asyncio.ensure_future(failed(model))
        while not silent.done():
            assert (await model.reply(Request([User("Other")]))).text == "Hi"
        assert "sent nothing" in str(await silent)


async def test_a_model_times_out_again_after_it_was_idle(server):
    server.script(HANG)
    async with CHAT.load(server, timeout=0.05) as model, asyncio.timeout(30):
        for _ in range(2):
            assert "sent nothing" in str(await failed(model))
            await asyncio.sleep(0.02)


async def test_a_blocked_event_loop_is_not_the_servers_silence(server):
    server.script(CHAT.reply("Hi", delay=0.1))
    reply = asyncio.ensure_future(CHAT.load(server, timeout=0.5).reply(ASK))
    await until(lambda: server.requests)
    time.sleep(0.8)
    assert (await reply).text == "Hi"


async def test_a_large_request_has_time_to_be_uploaded(server):
    server.script(CHAT.reply("Hi", delay=0.3))
    model = CHAT.load(server, timeout=0.1)
    assert (await model.reply(Request([User("x" * 2**20)]))).text == "Hi"


async def test_an_error_whose_body_stalls_keeps_its_status(server):
    server.script(Answer("Slow down", status=429, end="hang"))
    seen = await failed(CHAT.load(server, timeout=0.5))
    assert (seen.status, seen.free, asyncio.current_task().cancelling()) == (429, True, 0)
    assert "Slow down" in str(seen)


async def test_a_connection_that_is_never_accepted_is_free(server):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as stack:
        for _ in range(4):  # These fill the listener's queue.
            waiting = stack.enter_context(socket.socket())
            waiting.setblocking(False)
            waiting.connect_ex(listener.getsockname())
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        seen = await failed(CHAT.load(server, base_url=url, timeout=1))
    assert seen.free
    assert "Cannot connect" in str(seen)


async def test_a_cancellation_that_comes_with_the_timeout_is_not_swallowed():
    watch = Watchdog(tick=0.001).watch(0.001, extra=0)
    with pytest.raises(asyncio.CancelledError):
        await asyncio.Event().wait()
    watch.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.Event().wait()
    assert not watch.caused_cancellation()
    assert watch.task.uncancel() == 0
