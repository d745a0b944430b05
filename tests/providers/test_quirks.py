"""What is particular to one protocol or service."""

import enum
import json

import jsonschema
import pytest
from pydantic import BaseModel, TypeAdapter

from tests.providers.protocols import ANTHROPIC, CHAT, GEMINI, RESPONSES
from tests.providers.server import Answer
from treadle.core.errors import ModelError
from treadle.core.messages import Assistant, Image, Request, ToolCall, ToolResult, ToolSpec, User
from treadle.providers import load_model, schemas

TASK = User("Hello")
ASK = Request([TASK], [ToolSpec("add", "Add.", {"type": "object"})])
FOREIGN = ASK.replace(messages=[TASK, Assistant("", [ToolCall("call_1", "add")]), ToolResult("call_1", "3")])
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


@pytest.fixture
def ask(server):
    """Returns the reply to one request, and the body that was sent."""

    async def ask(name, answer, request=ASK, **settings):
        server.script(answer)
        reply = await load_model(name, base_url=server.url, **settings).reply(request)
        return reply, server.requests[0].body

    return ask


def deltas(*calls):
    events = [{"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls]
    return Answer(events=[*events, "[DONE]"])


def piece(arguments, name=None, **fields):
    return fields | {"function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "pieces",
    [
        [
            piece('{"a"', "add", index=1, id="x"),
            piece("{", "add", index=2, id="x"),
            piece(":1}", index=1),
            piece('"a":2}', index=2),
        ],
        [piece('{"a":1}', "add", index=0, id="x"), piece('{"a":2}', "add", index=0, id="y")],
        [piece('{"a":1}', "add", id=""), piece('{"a":', "add", id=""), piece("2}")],
        [piece('{"a":1}', "add", id="x"), piece('{"a":2}', "add", id="x")],
        [
            piece('{"a":', "add", index=0, id="x"),
            piece("1}", "add", index=0, id="x"),
            piece({"a": 2}, "add", index=1),
        ],
    ],
    ids=["interleaved", "always index 0", "no index or id", "no index, one id", "repeated name"],
)
async def test_chat_joins_the_pieces_of_calls(ask, pieces):
    reply, _ = await ask(CHAT.name, deltas(*pieces))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        ("add", {"a": 1}),
        ("add", {"a": 2}),
    ]


async def test_chat_keeps_bad_arguments_for_the_engine_to_report(ask):
    reply, _ = await ask(CHAT.name, CHAT.reply(calls=[("c", "add", "{oops")]))
    assert reply.tool_calls == [ToolCall("c", "add", malformed="{oops")]


async def test_chat_echoes_a_servers_own_long_id_and_signature(ask):
    id, extra = "chatcmpl-tool-" + "0" * 32, {"google": {"thought_signature": "SIGNED"}}
    reply, _ = await ask(CHAT.name, deltas(piece("{}", "add", id=id, extra_content=extra)))
    result = ToolResult(id, "3")
    _, body = await ask(CHAT.name, CHAT.reply("ok"), Request([TASK, reply.message, result]))
    assert [row[1] for row in CHAT.history(body)] == [id, id]
    assert body["messages"][1]["tool_calls"][0]["extra_content"] == extra
    _, body = await ask(CHAT.name, CHAT.reply("ok"), Request([TASK, Assistant("", reply.tool_calls), result]))
    CHAT.check(body)


async def test_chat_takes_a_failed_generation_for_no_answer(ask):
    with pytest.raises(ModelError, match="insufficient_system_resource"):
        await ask(
            "deepseek:m",
            Answer(
                {
                    "choices": [
                        {"message": {"content": "Hal"}, "finish_reason": "insufficient_system_resource"}
                    ]
                }
            ),
        )


async def test_mistral_gets_nine_character_ids_and_no_user_after_a_result(ask):
    request = FOREIGN.replace(messages=[*FOREIGN.messages, User("Go on")])
    _, body = await ask("mistral:m", CHAT.reply("ok"), request, stream=True, seed=1)
    assert [message["role"] for message in body["messages"]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    [id] = {row[1] for row in CHAT.history(body)}
    assert (len(id), id.isalnum(), body["random_seed"], "stream_options" in body) == (9, True, 1, False)


async def test_deepseek_gets_reasoning_on_every_turn_and_is_never_forced(ask):
    _, body = await ask("deepseek:m", CHAT.reply("ok"), FOREIGN.replace(tool_choice="required"))
    assert (body["messages"][1]["reasoning_content"], "tool_choice" in body) == (" ", False)


async def test_a_tools_images_follow_all_the_results_in_chat(ask):
    turn = Assistant("", [ToolCall("a", "add"), ToolCall("b", "add")])
    request = Request([TASK, turn, ToolResult("a", "", images=[Image(b"1")]), ToolResult("b", "2")])
    _, body = await ask(CHAT.name, CHAT.reply("ok"), request)
    assert [message["role"] for message in body["messages"][2:]] == ["tool", "tool", "user"]
    assert body["messages"][-1]["content"][1]["image_url"]["url"] == "data:image/png;base64,MQ=="


@pytest.mark.parametrize(
    ("protocol", "name", "alone"),
    [
        (CHAT, "ollama:m", True),
        (CHAT, "openai-chat:qwen", True),
        (CHAT, "deepseek:m", False),
        (CHAT, "openai-chat:gpt-4-turbo", False),
        (GEMINI, "gemini:gemini-2.5-flash", True),
        (ANTHROPIC, "anthropic:claude-sonnet-4-20250514", False),
    ],
)
async def test_no_schema_is_sent_where_it_would_be_refused_or_rule_out_calls(ask, protocol, name, alone):
    _, body = await ask(name, protocol.reply("ok"), ASK.replace(output_schema=SCHEMA))
    assert protocol.schema(body) is None
    _, body = await ask(name, protocol.reply("ok"), Request([TASK], output_schema=SCHEMA))
    assert (protocol.schema(body) is not None) == alone


async def test_a_field_merges_with_treadles_own_and_none_removes_one(ask):
    settings = {"text": {"verbosity": "low"}, "tools": [{"type": "web_search"}], "include": None}
    _, body = await ask(RESPONSES.name, RESPONSES.reply("ok"), ASK.replace(output_schema=SCHEMA), **settings)
    RESPONSES.check(body)
    assert (set(body["text"]), len(body["tools"]), "include" in body) == ({"format", "verbosity"}, 2, False)


async def test_responses_drops_reasoning_that_would_be_refused(ask):
    cut, _ = await ask(RESPONSES.name, RESPONSES.reply(thought="Hm", cut=True))
    answer = RESPONSES.reply("Hi", thought="Hm")
    del answer.body["output"][0]["encrypted_content"]
    answer.body["output"][1]["phase"] = "commentary"
    unsealed, _ = await ask(RESPONSES.name, answer)
    _, body = await ask(RESPONSES.name, answer, Request([TASK, cut.message, TASK, unsealed.message]))
    assert body["input"][2:] == [
        {"type": "message", "role": "assistant", "content": "Hi", "phase": "commentary"}
    ]
    assert body["include"] == ["reasoning.encrypted_content"]


async def test_anthropic_charges_cache_writes_once_at_their_own_rate(ask):
    answer = ANTHROPIC.reply("ok")
    answer.body["usage"] = {"input_tokens": 10, "cache_creation_input_tokens": 10_000, "output_tokens": 500}
    reply, _ = await ask(ANTHROPIC.name, answer)
    assert (reply.usage.input_tokens, reply.usage.usd) == (10_010, pytest.approx(0.04503))


async def test_anthropic_marks_the_cache_unless_told_not_to(ask):
    mark = {"type": "ephemeral"}
    _, body = await ask(ANTHROPIC.name, ANTHROPIC.reply("ok"))
    assert body["cache_control"] == body["tools"][-1]["cache_control"] == mark
    _, body = await ask(ANTHROPIC.name, ANTHROPIC.reply("ok"), ASK.replace(instructions="Be brief."))
    assert body["cache_control"] == body["system"][-1]["cache_control"] == mark
    _, body = await ask(ANTHROPIC.name, ANTHROPIC.reply("ok"), cache_control=None)
    assert "cache_control" not in json.dumps(body)


async def test_anthropic_replays_a_turn_block_for_block(ask):
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "S"}
    call = {"type": "tool_use", "id": "c", "name": "add", "input": {}}
    blocks = [
        thinking,
        {"type": "text", "text": "A"},
        {"type": "redacted_thinking", "data": "D"},
        {"type": "text", "text": "B"},
        call,
    ]
    reply, _ = await ask(ANTHROPIC.name, Answer({"content": blocks, "stop_reason": "tool_use"}))
    request = ASK.replace(messages=[TASK, reply.message, ToolResult("c", "3")])
    _, body = await ask(ANTHROPIC.name, ANTHROPIC.reply("ok"), request, reasoning_effort="low")
    assert (body["messages"][1]["content"], body["thinking"]["type"]) == (blocks, "enabled")


@pytest.mark.parametrize(
    ("request_", "budget"),
    [
        (ASK.replace(tool_choice="required"), 8000),
        (ASK.replace(max_tokens=5000), 2500),
        (ASK.replace(max_tokens=1024), None),
        (FOREIGN, None),
    ],
)
async def test_anthropics_thinking_gives_way_where_it_would_be_refused(ask, request_, budget):
    _, body = await ask(
        ANTHROPIC.name, ANTHROPIC.reply("ok"), request_, thinking={"type": "enabled", "budget_tokens": 8000}
    )
    assert (body.get("thinking", {}).get("budget_tokens"), ANTHROPIC.choice(body)) == (budget, "auto")
    assert body["max_tokens"] > (budget or 0)


async def test_gemini_keeps_the_last_running_total(ask):
    usages = [{"promptTokenCount": 50, "candidatesTokenCount": total} for total in (5, 10, 15, 20)]
    events = [{"candidates": [{"content": {"parts": [{"text": "a"}]}}], "usageMetadata": u} for u in usages]
    events[-1]["candidates"][0]["finishReason"] = "STOP"
    reply, _ = await ask(GEMINI.name, Answer(events=events))
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == ("aaaa", 50, 20)


async def test_gemini_signs_the_same_part_again_and_excuses_a_foreign_call(ask):
    reply, _ = await ask(
        GEMINI.name, GEMINI.reply("Hi", [("", "add", ""), ("", "add", "")], stream=True, thought="Hm")
    )
    results = [ToolResult("", "1", name="add")] * 2
    _, body = await ask(
        GEMINI.name, GEMINI.reply("ok"), ASK.replace(messages=[*FOREIGN.messages, reply.message, *results])
    )
    GEMINI.check(body)
    signatures = [[part.get("thoughtSignature") for part in turn["parts"]] for turn in body["contents"][1::2]]
    assert signatures == [["skip_thought_signature_validator"], [None, "U0lHTkVE", None]]


async def test_gemini_blocks_and_failed_turns(ask):
    reply, _ = await ask(GEMINI.name, Answer({"promptFeedback": {"blockReason": "SAFETY"}}))
    assert reply.stop_reason == "refusal"
    with pytest.raises(ModelError) as caught:
        await ask(GEMINI.name, Answer({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}))
    assert caught.value.retryable
    assert "not valid" in caught.value.feedback
    bare = json.dumps(
        {"error": {"code": 429, "message": "Wait.", "details": [{"retryDelay": "3s"}]}}, indent=2
    )
    with pytest.raises(ModelError) as caught:
        await ask(GEMINI.name, Answer(bare, content_type="text/event-stream"))
    assert (caught.value.kind, caught.value.retry_after) == ("rate_limit", 3)


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Place(BaseModel):
    title: str
    level: Level = Level.LOW
    near: list[int] | None = None


class Tree(BaseModel):
    children: list["Tree"]


async def test_geminis_schemas_keep_their_meaning_with_nothing_beside_a_ref(ask):
    schema = Place.model_json_schema() | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema["properties"]["level"]["title"] = "Level"
    schema["properties"] |= {"top": {"$ref": "#/$defs/Level", "minimum": 2}, "const": {"const": "x"}}
    _, body = await ask(GEMINI.name, GEMINI.reply("ok"), Request([TASK], [ToolSpec("go", "", schema)]))
    sent = body["tools"][0]["functionDeclarations"][0]["parametersJsonSchema"]
    assert sent["properties"]["level"] == {"$ref": "#/$defs/Level", "default": 1}
    assert sent["properties"]["top"] == {"anyOf": [{"$ref": "#/$defs/Level"}], "minimum": 2}
    assert sent["properties"]["const"] == {"enum": ["x"]}
    assert sent["$defs"]["Level"].items() >= {"type": "integer", "enum": [1, 2]}.items()
    assert "$schema" not in sent
    assert schema["properties"]["level"]["title"] == "Level"


def test_a_tools_schema_gets_a_plain_object_at_its_root():
    assert schemas.for_tool({}) == {"type": "object", "properties": {}}
    assert schemas.for_tool(Tree.model_json_schema())["required"] == ["children"]
    either = schemas.for_tool(
        {"oneOf": [SCHEMA, {"properties": {"n": {"type": "array"}}, "required": ["n"]}]}
    )
    options = [{"type": "integer"}, {"type": "array", "items": {}}]
    assert either == {"type": "object", "properties": {"n": {"anyOf": options}}}


def test_a_closed_schema_takes_valid_answers_and_open_ended_ones_are_not_closed():
    strict = schemas.closed(Place.model_json_schema())
    jsonschema.validate(Place(title="x", near=[1]).model_dump(mode="json"), strict)
    assert strict["required"] == ["title", "level", "near"]
    for kind in (Tree, dict[str, int], list[int], int, Place | None):
        assert schemas.closed(TypeAdapter(kind).json_schema()) is None
    for field in ({}, {"type": "array", "prefixItems": [{"type": "null"}]}, {"$ref": "#/nowhere"}):
        assert schemas.closed({"type": "object", "properties": {"x": field}}) is None


@pytest.mark.parametrize(("written", "stop"), [(19, "end"), (20, "length")])
async def test_llama_server_calls_a_cut_off_response_completed(ask, written, stop):
    answer = RESPONSES.reply("Once upon")
    answer.headers["Server"], answer.body["usage"]["output_tokens"] = "llama.cpp", written
    reply, _ = await ask(RESPONSES.name, answer, max_tokens=20)
    assert (reply.text, reply.stop_reason) == ("Once upon", stop)


async def test_a_connection_to_llama_server_is_not_used_again_after_a_stream(server):
    answer = CHAT.reply("Hi", stream=True)
    answer.headers["Server"], answer.cuts = "llama.cpp", range(1, len(answer.data))
    server.script(answer)
    async with CHAT.load(server) as model:
        for _ in range(2):
            await model.reply(ASK, [].append)
    assert server.connections == 2


@pytest.mark.parametrize(
    ("protocol", "name", "asked", "sent"),
    [
        (RESPONSES, "openai:gpt-5", 5, 16),
        (CHAT, "openai-chat:gpt-4-turbo", 8192, 4096),
        (ANTHROPIC, "anthropic:claude-3-haiku-20240307", 8192, 4096),
        (ANTHROPIC, "anthropic:claude-3-5-haiku-latest", 8192, 8192),
    ],
)
async def test_the_output_limit_is_one_that_the_model_takes(ask, protocol, name, asked, sent):
    _, body = await ask(name, protocol.reply("ok"), ASK.replace(max_tokens=asked))
    assert protocol.limit(body) == load_model(name, max_tokens=asked).max_tokens == sent


@pytest.mark.parametrize(
    ("name", "limit", "budget"),
    [("flash", 9000, 8000), ("flash", 3000, 1500), ("pro", 100, 128), ("flash-lite", 600, 512)],
)
async def test_geminis_thinking_leaves_room_for_the_answer(ask, name, limit, budget):
    request, config = ASK.replace(max_tokens=limit), {"thinking_budget": 8000}
    _, body = await ask(f"gemini:gemini-2.5-{name}", GEMINI.reply("ok"), request, thinking_config=config)
    assert body["generationConfig"] == {
        "thinkingConfig": {"thinkingBudget": budget},
        "maxOutputTokens": limit,
    }


async def test_claudes_thinking_gives_way_behind_a_router_too(ask):
    name, answer = "openrouter:anthropic/claude-sonnet-4.5", CHAT.reply("ok")
    for request, reasoning in [
        (ASK, {"max_tokens": 8000}),
        (ASK.replace(max_tokens=4000), {"max_tokens": 2000}),
        (ASK.replace(max_tokens=1000), None),
        (FOREIGN, None),
    ]:
        _, body = await ask(name, answer, request, reasoning={"max_tokens": 8000})
        assert body.get("reasoning") == reasoning


async def test_chat_stands_in_for_missing_reasoning_only_where_a_server_demands_it(ask):
    async def turn(name):
        return (await ask(name, CHAT.reply("ok"), FOREIGN))[1]["messages"][1]

    assert (await turn("openai-chat:kimi-k2.5"))["reasoning_content"] == " "
    [call] = (await turn("openai-chat:gemini-3-flash-preview"))["tool_calls"]
    assert call["extra_content"] == {"google": {"thought_signature": "skip_thought_signature_validator"}}
    assert (await turn("groq:moonshotai/kimi-k2")).keys() == {"role", "content", "tool_calls"}


def test_a_picture_counts_for_more_where_it_is_billed_so():
    request = Request([User("Look", [Image(url="https://example.com/a.png")])])
    assert load_model("openai:gpt-4o-mini").measure(request) > 48_169
    assert load_model("openai:gpt-4o").measure(request) < 6_000


@pytest.mark.parametrize(
    ("given", "meant"), [("MAX_TOKENS", "length"), ("SAFETY", "refusal"), ("eos", "end")]
)
async def test_a_gateway_may_pass_on_another_protocols_stop_reason(ask, given, meant):
    events = [{"choices": [{"delta": {"content": "Hal"}, "finish_reason": given}]}, "[DONE]"]
    reply, _ = await ask("openai-chat:any", Answer(events=events))
    assert reply.stop_reason == meant
