"""Runs on the real runtime, with a model that needs no download."""

import asyncio
import datetime
import enum
import signal
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.local.tiny import build
from treadle import Agent, ConfigError, Image, Limits, ModelError, Request, Tool, User, load_model
from treadle.events import TextDelta


def greet(name: str) -> str:
    """Greet someone."""
    return f"Greeted {name}"


async def test_a_tool_is_called_and_the_usage_is_real_and_free(folder):
    model = load_model(f"local:{folder}")
    run = await Agent(model, tools=[greet], limits=Limits(steps=1, usd=0.01)).run("Greet")
    assert [message.text for message in run.messages if message.role == "tool"] == ["Greeted Hé!"]
    assert (run.text, run.usage.usd) == ("Hé!", 0)

    request = Request([User("Hello")])
    reply = await model.reply(request)
    assert reply.usage.input_tokens == len("user: Hello" + "assistant>") + 1 <= model.measure(request)
    assert reply.usage.output_tokens == len("Hé!".encode()) + 1
    assert model.context_window == 4096


@pytest.mark.parametrize("tools", [[], [greet]])
async def test_a_stream_has_the_answer_and_none_of_its_envelope(folder, tools):
    async with Agent(f"local:{folder}", tools=tools, limits=Limits(steps=1)).stream("Greet") as stream:
        deltas = [event.text async for event in stream if isinstance(event, TextDelta)]
    assert len(deltas) > 1
    assert "".join(deltas) == stream.run.text == "Hé!"


class Colour(enum.Enum):
    RED = "red"


class Card(BaseModel):
    title: str
    colour: Colour
    inner: "Card | None" = None


class Letter(BaseModel):
    card: Card


async def test_arguments_and_answers_fit_their_types(folder):
    got = []

    def post(card: Card, day: datetime.date, size: Literal[1, 2], count: int = Field(ge=3, le=9)):
        got.append((card, type(day), size))

    card = Card(title="Hé!", colour=Colour.RED)
    run = await Agent(f"local:{folder}", tools=[post], output_type=Letter, limits=Limits(steps=1)).run("Post")
    assert got in ([(card, datetime.date, size)] for size in (1, 2))
    assert run.output.card == card
    assert (await Agent(f"local:{folder}", output_type=Letter).run("Post")).output.card == card


async def test_a_schema_that_makes_no_grammar_still_allows_a_call(folder):
    schema = {"type": "object", "properties": {"x": {"$ref": "#/nowhere"}}, "required": ["x"]}
    request = Request([User("Go")], [Tool("odd", "", schema, print).spec])
    reply = await load_model(f"local:{folder}", max_tokens=45).reply(request)
    assert [call.name for call in reply.tool_calls] == ["odd"]


async def test_text_cannot_end_its_own_turn(folder):
    model = load_model(f"local:{folder}")
    plain, marked = [await model.reply(Request([User(text)])) for text in ("<|abc|>", "<|end|>")]
    assert marked.usage.input_tokens >= plain.usage.input_tokens


async def test_a_cut_off_call_does_not_run(endless):
    run = await Agent(load_model(endless, max_tokens=50), tools=[greet]).run("Greet")
    assert (run.status, run.reason) == ("limit", "length")
    assert not any(message.text.startswith("Greeted") for message in run.messages)


@pytest.mark.parametrize("size", [5_000, 5_000_000])
async def test_a_request_beyond_the_window_is_an_overflow(folder, size):
    with pytest.raises(ModelError, match="4,096 tokens") as caught:
        await load_model(f"local:{folder}").reply(Request([User("x" * size)]))
    assert caught.value.kind == "overflow"


async def test_a_reply_ends_with_the_window(tmp_path):
    reply = await load_model(f"local:{build(tmp_path, endless=True, window=64)}").reply(Request([User("Go")]))
    assert reply.stop_reason == "length"
    assert reply.usage.tokens <= 64


async def test_an_image_is_refused(folder):
    with pytest.raises(ModelError, match="text only"):
        await load_model(f"local:{folder}").reply(
            Request([User("See", [Image(b"\x89PNG\r\n\x1a\n", "image/png")])])
        )


@pytest.mark.parametrize(
    "setting", [{"seed": 1}, {"top_k": 0.5}, {"temperature": "0"}, {"max_tokens": 0}, {"max_tokens": "9"}]
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        load_model("local", **setting)


async def test_runs_at_once_each_get_their_own_reply(folder):
    agent = Agent(f"local:{folder}")
    runs = await asyncio.gather(*(agent.run("x" * size) for size in range(1, 5)))
    assert [(run.text, run.usage.input_tokens) for run in runs] == [("Hé!", 17 + n) for n in range(1, 5)]


async def test_leaving_a_stream_frees_the_model(endless):
    async with Agent(load_model(endless, max_tokens=90_000)).stream("Go") as stream:
        async for event in stream:
            if isinstance(event, TextDelta):
                break
    assert stream.run.status == "cancelled"
    assert (await load_model(endless, max_tokens=4).reply(Request([User("Go")]))).text == "Hé!"


def test_a_deadline_ends_the_run_and_the_process_in_silence(python, endless):
    code = """
import sys
from treadle import Agent, Limits, load_model
run = Agent(load_model(sys.argv[1], max_tokens=90_000), limits=Limits(seconds=1)).run_sync("Go")
print(run.status, run.reason)
"""
    process = python(code, endless)
    assert process.communicate(timeout=120) == ("limit seconds\n", "")
    assert process.returncode == 0


def test_ctrl_c_ends_the_process(python, endless):
    code = """
import asyncio, signal, sys
from treadle import Request, User, load_model
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    model = load_model(sys.argv[1], max_tokens=90_000)
    asyncio.run(model.reply(Request([User("Go")]), lambda delta: print(flush=True)))
except KeyboardInterrupt:
    sys.exit(130)
"""
    process = python(code, endless)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=120)[1] == ""
    assert process.returncode == 130
