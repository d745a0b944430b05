"""Servers that users run: the window that each reports, and Ollama's own API."""

import asyncio
import json
from base64 import b64encode

import pytest

from tests.providers.protocols import CHAT
from tests.providers.samples import picture
from tests.providers.server import Answer
from treadle import Agent, ConfigError, Image, Limits, ModelError, Request, RunFailed, User, load_model
from treadle.core.messages import ToolSpec
from treadle.events import ReasoningDelta, TextDelta
from treadle.providers import selfhosted

ASK = Request([User("Hello")])
LISTING = {"data": [{"id": "other"}, {"id": "mine", "meta": {"n_ctx_train": 131_072}}]}
PROPS = {"default_generation_settings": {"n_ctx": 9000}}
STUDIO = {"id": "mine", "max_context_length": 131_072}
SERVERS = {
    "vllm": {
        "/v1/models": {"data": [{"id": "other", "max_model_len": 5}, {"id": "mine", "max_model_len": 9000}]}
    },
    "vllm, an adapter": {
        "/v1/models": {
            "data": [
                {"id": "base", "max_model_len": 9000},
                {"id": "mine", "parent": "base", "max_model_len": None},
            ]
        }
    },
    "llamacpp": {"/v1/models": LISTING, "/props": PROPS},
    "llamacpp, a router": {
        "/v1/models": LISTING,
        "/props": {"role": "router", "default_generation_settings": {"n_ctx": 0}},
        "/props?model=mine&autoload=false": PROPS,
    },
    "lmstudio": {
        "/v1/models": LISTING,
        "/api/v0/models": {"data": [STUDIO | {"loaded_context_length": 9000}]},
    },
    "ollama": {
        "/api/show": {},
        "/v1/models": LISTING,
        "/api/ps": {"models": [{"name": "mine:latest", "context_length": 9000}]},
    },
}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not decide what is learned."""
    monkeypatch.setattr(selfhosted, "ASK_SECONDS", 60)
    monkeypatch.setattr(selfhosted, "ASK_AGAIN_SECONDS", 60)


def serve(server, pages):
    server.pages = {path: Answer(page) for path, page in pages.items()}


async def window(name, server, path="/v1", **settings):
    async with load_model(name, base_url=server.url + path, **settings) as model:
        return model.context_window


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize("make", SERVERS)
@pytest.mark.parametrize("prefix", ["own", "openai-chat", "openai", "anthropic"])
async def test_the_window_is_the_one_that_the_model_was_loaded_with(server, make, prefix):
    serve(server, SERVERS[make])
    name = f"{make.partition(',')[0] if prefix == 'own' else prefix}:mine"
    assert await window(name, server, "" if prefix == "anthropic" else "/v1") == 9000
    assert not server.requests


async def test_a_given_window_or_a_closed_model_needs_no_question(server):
    serve(server, SERVERS["vllm"])
    assert await window("openai-chat:mine", server, context_window=5000) == 5000
    await window("openai-chat:gpt-6.1-terra", server)
    assert not server.gets
    assert await window("vllm:mine", server, context_window=5000) == 5000


async def test_a_server_below_a_path_is_asked_there_with_its_key(server):
    serve(server, {f"/llm{path}": page for path, page in SERVERS["llamacpp"].items()})
    assert await window("llamacpp:mine", server, "/llm/v1/", api_key="the-key") == 9000
    assert {seen.headers["authorization"] for seen in server.gets} == {"Bearer the-key"}


@pytest.mark.parametrize(
    "page",
    ["<html>", [], {"data": 1}, {"data": [1, {"id": []}]}]
    + [{"data": [{"id": "mine", "max_model_len": odd}]} for odd in (0, -1, "x", True, 1e99)],
)
async def test_a_page_of_the_wrong_shape_tells_nothing(server, page):
    serve(server, dict.fromkeys(["/v1/models", "/props", "/api/v0/models", "/api/ps"], page))
    assert await window("vllm:mine", server) is None


async def test_many_runs_ask_once(server):
    serve(server, SERVERS["vllm"])
    server.script(CHAT.reply("Hi"))
    agent = Agent(load_model("vllm:mine", base_url=server.url))
    await asyncio.gather(*(agent.run("Hello") for _ in range(20)))
    assert len(server.gets) == 1


async def test_a_server_that_hangs_on_the_question_still_gets_the_request(server, monkeypatch):
    monkeypatch.setattr(selfhosted, "ASK_SECONDS", 0.01)
    server.pages = {"/v1/models": Answer(status=None, end="hang")}
    server.script(lambda seen: serve(server, SERVERS["vllm"]) or CHAT.reply("Hi"))
    model = load_model("vllm:mine", base_url=server.url)
    assert (await Agent(model).run("Hello")).output == "Hi"
    assert model.context_window == 9000


async def test_a_model_that_loads_on_first_use_is_asked_about_again(server):
    serve(server, {"/v1/models": LISTING, "/api/v0/models": {"data": [STUDIO]}})
    server.script(lambda seen: serve(server, SERVERS["lmstudio"]) or CHAT.reply("Hi"))
    async with load_model("lmstudio:mine", base_url=server.url) as model:
        assert model.context_window is None
        await model.reply(ASK)
        assert model.context_window == 9000


async def test_llama_server_with_a_template_that_would_drop_the_tools(server):
    caps = {"chat_template_caps": {"supports_tools": False, "supports_tool_calls": False}}
    serve(server, {"/v1/models": LISTING, "/props": PROPS | caps})
    server.script(CHAT.reply("Hi"))
    await Agent(load_model("llamacpp:mine", base_url=server.url), tools=[add]).run("Hello")
    body = server.requests[0].body
    assert "tools" not in body and "Add two numbers." in body["messages"][0]["content"]


async def offered(server, name, properties, **rest):
    """The parameters of a tool as the server gets them."""
    server.script(lambda seen: CHAT.reply("Hi"))
    spec = ToolSpec("f", "", {"type": "object", "properties": properties, **rest})
    async with load_model(name, base_url=f"{server.url}/v1") as model:
        await model.reply(Request([User("Go.")], [spec]))
    return server.requests[0].body["tools"][0]["function"]["parameters"]["properties"]


@pytest.mark.parametrize("prefix", ["llamacpp", "openai-chat"])
async def test_llama_server_gets_no_pattern_that_would_cost_the_tool(server, prefix):
    serve(server, SERVERS["llamacpp"])
    given = {"a": {"pattern": "^SELECT", "description": "SQL."}, "b": {"pattern": "^x$"}, "pattern": True}
    assert await offered(server, f"{prefix}:mine", given) == given | {
        "a": {"description": "SQL.\nIt must match: ^SELECT"},
        "pattern": {},
    }


@pytest.mark.parametrize("prefix", ["ollama", "openai-chat"])
async def test_ollama_gets_schemas_in_the_keywords_that_it_keeps(server, prefix):
    serve(server, SERVERS["ollama"])
    place, ref = {"type": "object", "properties": {"city": {"type": "string"}}}, {"$ref": "#/$defs/Place"}
    given = {"a": ref, "b": {"oneOf": [ref, {"const": 1}]}, "c": {"allOf": [ref]}}
    assert await offered(server, f"{prefix}:mine", given, **{"$defs": {"Place": place}}) == {
        "a": place,
        "b": {"anyOf": [place, {"enum": [1]}]},
        "c": place,
    }


class Ollama:
    """Loads a model on first use, and cuts a long prompt in silence unless it may refuse."""

    def __init__(self, server, reply, version="0.24.0", default=4096, **shown):
        self.server, self.reply, self.default, self.cut = server, reply, default, False
        self.may_refuse = version == "0.24.0"
        info = {"general.architecture": "qwen3", "qwen3.context_length": 40_960}
        pages = {"/api/ps": {"models": []}, "/api/show": {"model_info": info, **shown}}
        serve(server, pages | {"/api/version": {"version": version}})
        server.script(self.answer)

    def answer(self, seen):
        assert seen.target == "/api/chat"
        loaded = seen.body["options"].get("num_ctx", self.default)
        self.server.pages["/api/ps"] = Answer({"models": [{"name": "mine:latest", "context_length": loaded}]})
        if (size := len(seen.data) // 4) > loaded:
            if self.may_refuse and seen.body["truncate"] is False:
                return Answer({"error": "the input length exceeds the context length"}, status=400)
            self.cut = True
        *parts, last = [{"message": part, "done": False} for part in self.reply(seen)]
        last |= {"done": True, "done_reason": "stop", "prompt_eval_count": size, "eval_count": 7}
        if not seen.body["stream"]:
            return Answer(last | {"message": {k: v for p in (*parts, last) for k, v in p["message"].items()}})
        data = "".join(f"{json.dumps(part)}\n" for part in (*parts, last))
        return Answer(data, content_type="application/x-ndjson", cuts=range(1, len(data), 7))

    def load(self, **settings):
        return load_model("ollama:mine", base_url=self.server.url, **settings)


def hello(seen):
    return [{"content": "Hi"}]


def call(name, **arguments):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


async def test_ollama_calls_tools_and_gets_its_thinking_back(server, stream):
    def reply(seen):
        both = {"tool_calls": call("add", a=1, b=2)["tool_calls"] + call("add", a=3, b=4)["tool_calls"]}
        return [{"thinking": "Hm."}, both] if len(seen.body["messages"]) == 1 else [{"content": "3 and 7."}]

    run = await Agent(Ollama(server, reply).load(stream=stream), tools=[add]).run("Go.")
    assert (run.output, run.usage.output_tokens) == ("3 and 7.", 14)
    _, turn, *results = server.requests[1].body["messages"]
    assert turn["thinking"] == "Hm."
    assert [each["function"]["arguments"] for each in turn["tool_calls"]] == [
        {"a": 1, "b": 2},
        {"a": 3, "b": 4},
    ]
    assert [(each["tool_name"], each["content"]) for each in results] == [("add", "3"), ("add", "7")]


async def test_markup_in_ollamas_stream_is_read(server):
    parts = ["<thi", "nk>Hm.</think>", "Par", "is."]
    deltas = []
    reply = (
        await Ollama(server, lambda seen: [{"content": p} for p in parts]).load().reply(ASK, deltas.append)
    )
    assert (reply.text, reply.reasoning) == ("Paris.", "Hm.")
    assert deltas == [ReasoningDelta("Hm."), TextDelta("Par"), TextDelta("is.")]


@pytest.mark.parametrize("end", ["", '{"error": "the runner stopped"}\n', '{"mess'])
async def test_a_stream_of_ollamas_without_its_end_is_a_failed_attempt(server, end):
    model = Ollama(server, hello).load()
    data = f'{{"message": {{"content": "Hi"}}, "done": false}}\n{end}'
    server.script(Answer(data, content_type="application/x-ndjson"))
    with pytest.raises(ModelError) as caught:
        await model.reply(ASK, [].append)
    assert caught.value.retryable


@pytest.mark.filterwarnings("ignore:.*is taken to have a window")
@pytest.mark.parametrize("version", ["0.24.0", "0.11.4"])
async def test_a_run_that_outgrows_ollamas_window_is_never_cut(server, version):
    def page(number: int) -> str:
        """Read a page."""
        return f"Page {number}. " * 400

    numbers = iter(range(30))

    def reply(seen):
        number = next(numbers, None) if "tools" in seen.body else None
        return [{"content": "Done."} if number is None else call("page", number=number)]

    ollama = Ollama(server, reply, version)
    run = await Agent(ollama.load(), tools=[page], limits=Limits(steps=40)).run("Read all the pages.")
    assert (run.status, run.usage.steps, ollama.cut) == ("done", 31, False)
    assert server.requests[-1].body["options"]["num_ctx"] == 4096


async def test_a_long_task_is_tried_before_ollama_has_loaded_the_model(server):
    task = "word " * 8000
    assert (await Agent(Ollama(server, hello, default=32_768).load()).run(task)).output == "Hi"
    ollama = Ollama(server, hello)
    with pytest.raises(RunFailed, match=r"4,096 tokens.*OLLAMA_CONTEXT_LENGTH"):
        await Agent(ollama.load()).run(task)
    assert not ollama.cut


async def test_an_old_ollama_is_taken_to_have_the_smallest_window_until_it_tells(server):
    model = Ollama(server, hello, "0.11.4", default=32_768).load()
    with pytest.warns(UserWarning, match="4,096.*OLLAMA_CONTEXT_LENGTH"):
        async with model:
            assert model.context_window == 4096
            await model.reply(ASK)
    assert model.context_window == 32_768


@pytest.mark.parametrize(
    ("settings", "shown", "expected"),
    [
        ({"context_window": 16_000}, {}, 16_000),
        ({"num_ctx": 16_000}, {}, 16_000),
        ({"options": {"num_ctx": 16_000}}, {}, 16_000),
        ({"context_window": 100_000}, {}, 40_960),
        ({}, {"parameters": 'stop    "x"\nnum_ctx    8192'}, 8192),
    ],
)
async def test_ollama_is_told_the_window(server, settings, shown, expected):
    model = Ollama(server, hello, **shown).load(**settings)
    await model.reply(ASK)
    assert server.requests[0].body["options"] == {"num_ctx": expected}
    assert model.context_window == expected


def test_a_window_that_is_no_number():
    with pytest.raises(ConfigError, match="num_ctx"):
        load_model("ollama:mine", num_ctx="large")


async def test_settings_under_ollamas_names(server):
    settings = {"temperature": 0, "stop": "x", "reasoning_effort": "none", "keep_alive": "1h"}
    model = Ollama(server, hello).load(**settings, options={"top_k": 5, "num_predict": 900})
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    await model.reply(Request([User("See", images=[picture()])], max_tokens=50, output_schema=schema))
    body = server.requests[0].body
    assert body["options"] == {"temperature": 0, "stop": ["x"], "top_k": 5, "num_predict": 50}
    assert (body["think"], body["keep_alive"], body["format"]["required"]) == (False, "1h", ["a"])
    assert body["messages"] == [
        {"role": "user", "content": "See", "images": [b64encode(picture().data).decode()]}
    ]
    assert model.max_tokens == 900


async def test_ollama_has_no_tool_choice(server):
    model, tools = Ollama(server, hello).load(), [ToolSpec("a", "", {"type": "object"})]
    for choice in ("none", "required"):
        await model.reply(Request([User("Go.")], tools, tool_choice=choice))
    closing, forced = (seen.body for seen in server.requests)
    assert "tools" not in closing and "tools" in forced
    assert forced["format"]["anyOf"][0]["properties"]["name"] == {"enum": ["a"]}


async def test_a_model_that_ollama_says_has_no_tools_or_vision(server):
    model = Ollama(server, hello, capabilities=["completion"]).load()
    await Agent(model, tools=[add]).run(["See", picture()])
    [seen] = server.requests
    assert "tools" not in seen.body and b"Add two numbers." in seen.data and b'"images"' not in seen.data


@pytest.mark.filterwarnings("ignore:.*takes no reasoning_effort")
async def test_the_run_goes_on_without_what_ollama_refuses(server):
    ollama = Ollama(server, hello)
    refusal = Answer({"error": '"mine" does not support thinking'}, status=400)
    server.script(lambda seen: refusal if "think" in seen.body else ollama.answer(seen))
    agent = Agent(ollama.load(reasoning_effort="high"))
    assert (await agent.run(["See", Image(url=f"{server.url}/a.png")])).output == "Hi"


async def test_a_missing_model_says_how_to_get_it(server):
    model = Ollama(server, hello).load()
    server.script(Answer({"error": "model 'mine' not found"}, status=404))
    with pytest.raises(ModelError, match="ollama pull mine"):
        await model.reply(ASK)


@pytest.mark.parametrize("lists", [False, True])
async def test_behind_a_gateway_that_passes_only_chat_completions(server, lists):
    model = Ollama(server, hello).load()
    server.pages = server.pages if lists else {}
    server.script(lambda seen: CHAT.reply("Hi") if "/v1/" in seen.target else Answer("Not found", status=404))
    with pytest.warns(UserWarning, match="4,096"):
        assert (await model.reply(ASK)).text == "Hi"
    assert model.context_window == 4096


@pytest.mark.parametrize("barred", [Answer("Bad gateway", status=502), Answer(status=None)])
async def test_behind_a_gateway_that_breaks_off_all_but_chat_completions(server, barred):
    server.pages = {"/api/ps": barred}
    server.script(lambda seen: CHAT.reply("Hi") if "/v1/" in seen.target else barred)
    model = load_model("ollama:mine", base_url=server.url)
    with pytest.warns(UserWarning, match="4,096"):
        assert [(await model.reply(ASK)).text for _ in range(2)] == ["Hi", "Hi"]
    assert [seen.target for seen in server.requests] == ["/v1/chat/completions"] * 2


async def test_an_ollama_that_was_down_at_first_is_still_used_through_its_own_api(server):
    down = Answer("Bad gateway", status=502)
    server.pages = {"/api/ps": down}
    server.script(down)
    model = load_model("ollama:mine", base_url=server.url)
    with pytest.raises(ModelError, match="502"):
        await model.reply(ASK)
    Ollama(server, hello)
    await model.reply(ASK)
    assert [seen.target for seen in server.requests] == ["/api/chat"]


async def test_ollama_under_another_prefix_is_not_trusted_with_a_long_prompt(server):
    serve(server, {"/v1/models": LISTING, "/api/ps": {"models": []}})
    with pytest.warns(UserWarning, match="Write ollama:"):
        assert await window("openai-chat:mine", server) == 4096


async def test_a_cloud_model_has_its_full_window(server):
    model = Ollama(server, hello, remote_host="https://example.com").load()
    await model.reply(ASK)
    assert (model.context_window, server.requests[0].body["options"]) == (40_960, {})
