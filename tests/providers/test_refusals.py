"""No image, document, signature or tool that a provider refuses ends a run, in any protocol."""

import json
import re
import sys
from base64 import b64encode
from hashlib import sha256
from io import BytesIO

import PIL.Image
import pytest

from tests.providers.protocols import ANTHROPIC, CHAT, GEMINI, attached, nodes, refusal, tools_of
from tests.providers.samples import pdf, picture
from tests.providers.server import Answer
from treadle import Agent, File, Image, Limits, Request, RunFailed, Tool, ToolCall, User
from treadle.tools import files as file_tools

ANY = {"type": "object", "properties": {}}
GOOD, BAD, OTHER = picture(1, (9, 9)), picture(2), picture(3, (7, 7))


def giving(*parts, **options):
    return Tool("look", "Look.", ANY, lambda **_: ["The page loaded.", *parts], **options)


def scripted(protocol, objection, steps=2):
    """Calls `look` at each of `steps` steps and then answers, unless `objection` refuses the request."""

    def answer(seen):
        protocol.check(seen.body)
        if refused := objection(seen):
            return refused
        made = sum(row[0] == "result" for row in protocol.history(seen.body))
        calls = [(f"c{made}", "look", json.dumps({"n": made}))]
        return protocol.reply(calls=calls, thought="Hm") if made < steps else protocol.reply("Done.")

    return answer


def objecting(part, message, status=400):
    """`{}` in the message becomes the path of the part."""
    data = b64encode(part.data).decode()

    def objection(seen):
        paths = [path for path, node in nodes(seen.body) if any(str(v).endswith(data) for v in node.values())]
        return paths and refusal(message.format(".".join(map(str, paths[0]))), status)

    return objection


def failures(run):
    return [event for event in run.events if event.type == "attempt_failed"]


@pytest.mark.parametrize(
    ("message", "status", "attempts"),
    [
        ("{}: image exceeds 5 MB maximum", 400, 1),
        ("Could not process image", 400, 2),
        ("You uploaded an unsupported image. Please make sure your image is valid.", 400, 2),
        ("Request contains an invalid argument.", 400, 2),
        ("Failed to load image or audio file", 500, 2),
        ("Invalid base64 data.", 400, 2),
        ("{}: could not be decoded", 400, 1),
        ("Unable to download the file. Please verify the URL and try again.", 400, 2),
        ("Bad Request", 400, 2),
        ("图片输入格式/解析错误", 400, 2),
        ("This model does not support images larger than that.", 400, 2),
    ],
)
async def test_a_note_takes_the_place_of_the_refused_image_alone(
    protocol, server, caplog, message, status, attempts
):
    server.script(scripted(protocol, objecting(BAD, message, status)))
    run = await Agent(protocol.load(server, retries=0), tools=[giving(GOOD, BAD, OTHER)]).run("Look")
    assert (run.output, [event.adjusted for event in failures(run)]) == ("Done.", [True] * attempts)
    assert "A note takes the place of the image" in failures(run)[-1].error
    assert "A note takes the place of the image" in caplog.text
    last = server.requests[-1].body
    assert [data for _, data in attached(last)] == [GOOD.data, OTHER.data] * 2
    told = "The page loaded.\n\n(An image was left out here: the provider refused it.)"
    assert [row[2] for row in protocol.history(last) if row[0] == "result"] == [told] * 2


async def test_a_refusal_inside_a_stream_is_adjusted_to_as_well(protocol, server):
    error = {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": "Could not process image"},
    }
    server.script(scripted(protocol, lambda seen: attached(seen.body) and Answer(events=[error])))
    run = await Agent(protocol.load(server, stream=True, retries=0), tools=[giving(BAD)]).run("Look")
    assert (run.output, [event.adjusted for event in failures(run)]) == ("Done.", [True])


async def test_read_file_shows_a_page_and_an_image_in_each_protocol(protocol, server, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf("Sales rose.").data)
    (tmp_path / "a.png").write_bytes(GOOD.data)
    asked = [{"path": "a.pdf", "visual": True}, {"path": "a.png"}]
    calls = [(f"c{n}", "read_file", json.dumps(each)) for n, each in enumerate(asked)]
    server.script(protocol.reply(calls=calls), protocol.reply("Done."))
    await Agent(protocol.load(server), tools=file_tools(tmp_path)).run("Look")
    protocol.check(body := server.requests[-1].body)
    assert [kind for kind, _ in attached(body)] == ["application/pdf", "image/png"]
    assert b"Sales rose." in server.requests[-1].data


async def test_a_damaged_image_is_suspected_first_and_many_bad_ones_all_go(protocol, server):
    damaged = Image(GOOD.data[:60])
    server.script(scripted(protocol, objecting(damaged, "Could not process image"), steps=0))
    run = await Agent(protocol.load(server)).run(["Look", GOOD, damaged, OTHER])
    assert (len(failures(run)), len(attached(server.requests[-1].body))) == (1, 2)
    many = [picture(seed) for seed in range(30)]
    for message in ("Could not process image", "{}: Could not process image"):
        objections = [objecting(each, message) for each in many]
        server.script(
            scripted(protocol, lambda seen, o=objections: next(filter(None, (f(seen) for f in o)), None), 0)
        )
        assert (await Agent(protocol.load(server)).run(["Look", *many])).output == "Done."


async def test_an_address_that_the_provider_cannot_fetch_is_left_out(protocol, server):
    gone, there = (Image(url=f"{server.url}/{name}.png") for name in ("gone", "there"))
    error = refusal(f"Error while downloading {gone.url}.")
    server.script(scripted(protocol, lambda seen: b"gone.png" in seen.data and error, steps=0))
    run = await Agent(protocol.load(server)).run(["Look", there, gone])
    assert (len(failures(run)), b"there.png" in server.requests[-1].data) == (1, True)


@pytest.mark.parametrize(
    "message",
    [
        "Too many images provided.  This model supports up to 2 images",
        "Too much media: 0 document pages + 3 images > 2",
        "Exceeded maximum number of images (2) allowed in the request.",
    ],
)
async def test_of_too_many_images_the_newest_stay(protocol, server, message):
    error = refusal(message)
    server.script(scripted(protocol, lambda seen: len(attached(seen.body)) > 2 and error, steps=0))
    await Agent(protocol.load(server)).run(["Look", BAD, GOOD, OTHER])
    assert [data for _, data in attached(server.requests[-1].body)] == [GOOD.data, OTHER.data]


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("No endpoints found that support image input", 404),
        ("image input is not supported - hint: you may need to provide the mmproj", 500),
        ("messages[3].content must be a string", 400),
        ("Image input is not enabled for this model", 400),
        ("Failed to deserialize: messages[3]: unknown variant `image_url`, expected `text`", 400),
    ],
)
async def test_a_model_that_takes_no_images_is_asked_once(server, message, status):
    server.script(scripted(CHAT, lambda seen: attached(seen.body) and refusal(message, status)))
    model = CHAT.load(server)
    runs = [await Agent(model, tools=[giving(image)]).run("Look") for image in (GOOD, OTHER)]
    assert [len(failures(run)) for run in runs] == [1, 0]
    assert b"this model takes no images" in server.requests[-1].data


async def test_an_error_that_leaving_parts_out_does_not_cure_is_reported_and_loses_nothing(protocol, server):
    server.script(refusal("Your plan does not cover image or schema features."))
    agent = Agent(protocol.load(server), tools=[giving()])
    with pytest.raises(RunFailed, match="Your plan") as caught:
        await agent.run(["Look", GOOD, OTHER])
    server.script(protocol.reply("Done."))
    await agent.resume(caught.value.run)
    assert len(attached(server.requests[0].body)) == 2


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("{}: The PDF specified was not valid.", 400),
        ("The document has no pages.", 400),
        ("The file you uploaded is badly formatted or corrupted.", 400),
        ("Request exceeds the maximum size", 413),
    ],
)
async def test_a_refused_document_goes_as_its_text(protocol, server, message, status):
    report = pdf("Sales rose.", *["."] * 20)
    server.script(scripted(protocol, objecting(report, message, status)))
    run = await Agent(protocol.load(server), tools=[giving(report, GOOD)]).run("Look")
    assert (run.output, len(failures(run))) == ("Done.", 1)
    assert [kind for kind, _ in attached(server.requests[-1].body)] == ["image/png"] * 2
    assert b"report.pdf, which the provider refused:)\\n[Page 1]\\nSales rose." in server.requests[-1].data


async def test_a_small_pdf_whose_pages_overfill_the_window_goes_as_its_text(protocol, server):
    server.script(scripted(protocol, lambda seen: attached(seen.body) and Answer(protocol.overflow, 400), 1))
    run = await Agent(protocol.load(server), tools=[giving(), *many_tools()]).run(["Read", pdf(*"abcde")])
    assert (run.output, len(failures(run))) == ("Done.", 1)
    assert b"[Page 5]\\ne" in server.requests[-1].data


@pytest.mark.parametrize("in_task", [True, False])
async def test_text_that_overfills_the_window_is_halved_until_it_fits(protocol, server, in_task):
    table = File(b"1,2;" * 100_000, "text/csv", "t.csv")
    server.script(scripted(protocol, lambda seen: len(seen.data) > 60_000 and Answer(protocol.overflow, 400)))
    look = Tool("look", "Look.", ANY, lambda n: "Seen." if in_task or n else table)
    run = await Agent(protocol.load(server), tools=[look]).run(["Read", table] if in_task else "Read")
    assert (run.output, [event.adjusted for event in failures(run)]) == ("Done.", [True, True])
    assert 12_000 < server.requests[-1].data.count(b"1,2;") < 13_000
    assert b"of 400,000 characters" in server.requests[-1].data


async def test_an_overflow_that_no_document_causes_leaves_the_document_whole(protocol, server):
    server.script(Answer(protocol.overflow, 400))
    agent = Agent(protocol.load(server), instructions="Long. " * 5000)
    with pytest.raises(RunFailed, match="do not fit"):
        await agent.run(["Read", pdf("One"), File(b"word " * 1000, "text/plain")])
    assert len(server.requests) == 1


ODD = Tool("odd", "Odd.", {"properties": {"a": {"type": "string", "pattern": "(?<=x)y"}}}, lambda: 0)
PLAIN = Tool("plain", "Plain, at great length. " * 9, ANY, lambda: 0)


def odd_tool(message):
    def objection(seen):
        paths = [path for path, node in nodes(seen.body) if node.get("name") == "odd"]
        return paths and refusal(message.format(".".join(map(str, paths[0]))))

    return objection


@pytest.mark.parametrize(
    ("message", "attempts"),
    [
        ("{}.custom.input_schema: JSON schema is invalid.", 1),
        ("Invalid schema for function 'odd': lookaround is not supported.", 1),
        ("JSON schema conversion failed: cannot read 'pattern'", 1),
        ("JSON schema conversion failed", 1),
        ("Unable to submit request because `odd` functionDeclaration `parameters.a` is wrong.", 1),
        ("Request contains an invalid argument.", 1),
    ],
)
async def test_a_run_goes_on_without_the_one_tool_that_is_refused(protocol, server, message, attempts):
    server.script(scripted(protocol, odd_tool(message)))
    run = await Agent(protocol.load(server), tools=[PLAIN, ODD, giving()]).run("Look")
    assert (run.output, len(failures(run))) == ("Done.", attempts)
    assert "The tool odd is left out" in failures(run)[-1].error
    assert list(tools_of(server.requests[-1].body)) == ["plain", "look"]
    assert b"refused their definitions: odd." in server.requests[-1].data


def many_tools(*odd):
    usual = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0}}}
    tools = [Tool(f"usual{n}", "Usual. " * 30, usual, lambda: 0) for n in range(30)]
    return tools + [Tool(f"odd{n}", "Odd.", {"properties": {"a": a}}, lambda: 0) for n, a in enumerate(odd)]


async def test_tools_that_are_refused_for_different_reasons_are_found_among_many(protocol, server):
    def objection(seen):
        reasons = {b"(?=": "lookaround", b'"null"': "a union"}
        found = [reason for mark, reason in reasons.items() if mark in seen.data]
        return found and refusal(f"A schema has {found[0]} (request r{len(server.requests)}).")

    server.script(scripted(protocol, objection, steps=0))
    tools = many_tools({"type": "string", "pattern": "(?=x)"}, {"type": ["object", "null"]})
    await Agent(protocol.load(server), tools=tools).run("Look")
    assert list(tools_of(server.requests[-1].body)) == [tool.name for tool in tools[:30]]


async def test_the_last_guess_leaves_out_every_unusual_tool(protocol, server):
    server.script(scripted(protocol, lambda seen: b"(?=" in seen.data and refusal("Bad schema."), steps=0))
    tools = [PLAIN, *many_tools(*[{"type": "string", "pattern": "(?=x)"}] * 12)[30:]]
    run = await Agent(protocol.load(server), tools=tools).run("Look")
    assert list(tools_of(server.requests[-1].body)) == ["plain"]
    assert "The tools odd0, odd1" in failures(run)[-1].error


async def test_all_tools_that_one_refusal_lists_go_at_once(server):
    listed = "".join(f"* tools[0].function_declarations[{n}].parameters: bad\n" for n in range(1, 30))
    server.script(refusal(listed), GEMINI.reply("Done."))
    await Agent(GEMINI.load(server), tools=many_tools()).run("Look")
    assert list(tools_of(server.requests[1].body)) == ["usual0"]


async def test_what_was_refused_is_not_sent_again_after_a_resume_from_the_journal(protocol, server, tmp_path):
    report = pdf("Sales rose.")
    objections = [
        objecting(BAD, "Could not process image"),
        objecting(report, "Invalid PDF"),
        odd_tool("{}: bad"),
    ]
    server.script(
        scripted(protocol, lambda seen: next(filter(None, (each(seen) for each in objections)), None))
    )

    def agent():
        look = giving(BAD, report, approval=lambda arguments, context: arguments["n"] == 1)
        return Agent(protocol.load(server), tools=[ODD, look], journal=tmp_path / "runs.db")

    paused = await agent().run("Look")
    assert (paused.status, len(failures(paused))) == ("paused", 3)
    run = await agent().resume(paused.id, approve=[call.id for call in paused.pending])
    assert (run.output, len(failures(run))) == ("Done.", 3)


@pytest.mark.parametrize(
    "error",
    [
        refusal("Invalid `signature` in `thinking` block"),
        refusal("The encrypted content for item rs_1 could not be verified."),
        refusal("Item with id 'rs_1' not found. Items are not persisted when `store` is set to false.", 404),
        refusal("Corrupted thought signature."),
    ],
)
async def test_reasoning_that_is_refused_is_dropped_and_new_reasoning_goes_back(protocol, server, error):
    server.script(scripted(protocol, lambda seen: len(server.requests) == 2 and error))
    run = await Agent(protocol.load(server), tools=[giving()]).run("Look")
    assert (run.output, len(failures(run))) == ("Done.", 1)
    kinds = [row[0] for row in protocol.history(server.requests[-1].body)]
    assert (kinds[:3], kinds[-2:]) == (["call", "result", "reasoning"], ["call", "result"])


async def test_gemini_gets_the_stand_in_for_a_signature_that_it_misses(server):
    missing = Answer({"candidates": [{"finishReason": "MISSING_THOUGHT_SIGNATURE"}]})
    server.script(scripted(GEMINI, lambda seen: b"U0lHTkVE" in seen.data and missing, steps=1))
    assert (await Agent(GEMINI.load(server), tools=[giving()]).run("Look")).output == "Done."
    assert b"skip_thought_signature_validator" in server.requests[-1].data


def binding(seen):
    """Claude, signing its thinking over all that came before it."""
    body = seen.body

    def signature(length):
        return sha256(json.dumps([body["system"], body["messages"][:length]]).encode()).hexdigest()

    for at, turn in enumerate(body["messages"]):
        if turn["content"][0]["type"] == "thinking" and turn["content"][0]["signature"] != signature(at):
            stale = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
            return refusal(f"messages.{at}.content.0: {stale}")
    answer = ANTHROPIC.reply("Yes.", thought="Hm")
    answer.body["content"][0]["signature"] = signature(len(body["messages"]))
    return answer


async def test_only_thinking_that_is_bound_to_another_conversation_is_dropped(server):
    server.script(binding)
    model = ANTHROPIC.named("claude-opus-5-5").load(server)
    kind, curt = (Agent(model, instructions=text) for text in ("Be kind.", "Be curt."))

    async def go_on(agent, history):
        run = await agent.run("And?", history=history)
        turns = server.requests[-1].body["messages"][1::2]
        return run.messages, len(failures(run)), [turn["content"][0]["type"] == "thinking" for turn in turns]

    history = []
    for _ in range(3):
        history, *_ = await go_on(kind, history)
    moved, *outcome = await go_on(curt, history)
    assert outcome == [1, [False] * 3]
    assert (await go_on(curt, moved))[1:] == (0, [False, False, False, True])
    assert (await go_on(kind, history))[1:] == (0, [True] * 3)
    assert (await go_on(kind, [*history[:2], User("Edited"), *history[3:]]))[1:] == (1, [True, False, False])


async def shown(protocol, server, *parts, **settings):
    server.script(protocol.reply("ok"))
    await protocol.load(server, **settings).reply(Request([User("Look", parts)]))
    protocol.check(server.requests[0].body)
    return attached(server.requests[0].body), server.requests[0].data.decode()


async def test_an_image_is_sent_with_the_type_that_its_bytes_show(protocol, server):
    jpeg = picture(format="JPEG", media_type="image/png")
    inline = Image(url=f"data:image/png;base64,{b64encode(jpeg.data).decode()}")
    assert (await shown(protocol, server, jpeg, inline))[0] == [("image/jpeg", jpeg.data)] * 2


@pytest.mark.parametrize("size", [(1400, 1400), (9000, 10)])
async def test_an_image_that_is_too_large_is_made_smaller(server, size):
    [(kind, data)], text = await shown(ANTHROPIC, server, picture(size=size))
    opened = PIL.Image.open(BytesIO(data))
    assert (kind, len(data) < 3_750_000, max(opened.size) <= 2000) == (
        opened.get_format_mimetype(),
        True,
        True,
    )
    assert ("scaled down from 9000x10 to 2000x2 pixels" in text) == (size == (9000, 10))


@pytest.mark.parametrize("size", [(1400, 1400), (9000, 10)])
async def test_without_pillow_a_note_takes_the_place_of_an_image_that_is_too_large(server, size, monkeypatch):
    task = ["Look", picture(size=size), picture()]
    monkeypatch.setitem(sys.modules, "PIL", None)
    too_wide = refusal(
        "messages.0.content.1.image.source.base64.data: "
        "At least one of the image dimensions exceed max allowed size: 8000 pixels"
    )
    server.script(*[too_wide] * (size == (9000, 10)), ANTHROPIC.reply("ok"))
    assert (await Agent(ANTHROPIC.load(server)).run(task)).output == "ok"
    assert attached(server.requests[-1].body) == [("image/png", task[2].data)]
    assert ("`images` extra" in server.requests[-1].data.decode()) == (size == (1400, 1400))


async def test_without_pillow_a_refused_image_is_not_said_to_be_scaled_down(server, monkeypatch):
    task = ["Look", picture(size=(4000, 4))]
    monkeypatch.setitem(sys.modules, "PIL", None)
    too_wide = refusal("At least one of the image dimensions exceed max allowed size: 2000 pixels")
    server.script(too_wide, ANTHROPIC.reply("ok"))
    run = await Agent(ANTHROPIC.load(server)).run(task)
    [failed] = [event for event in run.events if event.type == "attempt_failed"]
    assert "scaled down" not in failed.error and "A note takes the place" in failed.error
    assert [len(attached(seen.body)) for seen in server.requests] == [1, 0]


async def test_a_lower_bound_on_pixels_is_learnt(server):
    message = (
        "At least one of the image dimensions exceed max allowed size for many-image requests: 2000 pixels"
    )
    server.script(refusal(message), ANTHROPIC.reply("ok"))
    await Agent(ANTHROPIC.load(server)).run(["Look", picture(size=(4000, 4))])
    assert PIL.Image.open(BytesIO(attached(server.requests[1].body)[0][1])).size == (2000, 2)


@pytest.mark.parametrize(
    ("protocol", "image", "why"),
    [
        (CHAT.named("xai:grok-4.3"), picture(format="GIF"), "it is image/gif"),
        (ANTHROPIC, picture(format="BMP", media_type="image/png"), "it is image/bmp"),
        (ANTHROPIC, Image(b"\x89PNG" * 2_000_000), "it is too large"),
        (GEMINI, Image(b""), "it is empty"),
        (CHAT.named("groq:openai/gpt-oss-120b"), GOOD, "this model takes no images"),
    ],
    ids=range(5),
)
async def test_an_image_that_would_be_refused_is_not_sent(server, caplog, protocol, image, why):
    parts, text = await shown(protocol, server, image)
    assert (parts, f"An image was left out here: {why}" in text, why in caplog.text) == ([], True, True)


async def test_gemini_is_sent_a_gif_after_the_result(server):
    gif = picture(format="GIF")
    server.script(scripted(GEMINI, lambda seen: None, steps=1))
    await Agent(GEMINI.load(server), tools=[giving(gif)]).run("Look")
    assert attached(server.requests[-1].body["contents"][-1]["parts"][0]) == [("image/gif", gif.data)]
    assert "functionResponse" not in server.requests[-1].body["contents"][-1]["parts"][0]


FORMS = {
    "openai-chat": '"type":"file"',
    "openai": '"input_file"',
    "anthropic": '"document"',
    "gemini": "inlineData",
}


async def test_a_pdf_goes_in_the_protocols_own_form_in_a_task_and_in_a_result(protocol, server):
    first, second = pdf("One"), pdf("Two", name="")
    server.script(scripted(protocol, lambda seen: None, steps=1))
    task = [Image(first.data, "application/pdf")]
    await Agent(protocol.load(server), tools=[giving(second)]).run(task)
    last = server.requests[-1]
    assert attached(last.body) == [("application/pdf", first.data), ("application/pdf", second.data)]
    assert last.data.decode().count(FORMS[repr(protocol)]) == 2


async def test_a_pdf_in_a_history_of_chat_completions_dicts_reaches_the_model(protocol, server):
    report = pdf("One")
    await shown(CHAT, server, report)
    history = server.requests[0].body["messages"]
    server.script(protocol.reply("ok"))
    await Agent(protocol.load(server)).run("And?", history=history)
    assert attached(server.requests[0].body) == [("application/pdf", report.data)]


@pytest.mark.parametrize(
    "name", ["ollama:gpt-oss", "groq:openai/gpt-oss-120b", "openai-chat:qwen3", "deepseek:x"]
)
async def test_a_model_that_takes_no_documents_gets_the_text(server, name):
    parts, text = await shown(CHAT.named(name), server, pdf("Sales rose."))
    assert (parts, "The text of report.pdf:)\\n[Page 1]\\nSales rose." in text) == ([], True)


async def test_other_files_and_too_long_a_pdf_go_as_text_that_fits(protocol, server):
    files = (
        File(b"a,b\n1,2", "text/csv", "t.csv"),
        File(b"PK\0\0", "application/zip"),
        File(b"z" * 9000, "text/plain"),
    )
    parts, text = await shown(protocol, server, *files, context_window=1000)
    assert parts == []
    assert all(each in text for each in ("a,b\\n1,2", "cannot be read as text", "of 9,000 characters"))
    parts, text = await shown(ANTHROPIC, server, pdf(*["."] * 100, "The end."))
    assert (parts, "The end." in text) == ([], True)


@pytest.mark.parametrize(("window", "room"), [(1000, 2000), (None, 256_000)])
async def test_long_documents_share_half_of_the_window_and_the_user_is_told(server, caplog, window, room):
    files = [File(b"q" * size, "text/plain", f"{size}.txt") for size in (400_000, 100, 300_000)]
    _, text = await shown(CHAT.named("novel"), server, *files, context_window=window)
    share = (room - 100) // 2
    assert [len(each) for each in re.findall("q{50,}", text)] == [share, 100, share]
    assert f"400000.txt does not fit the context window. The model gets {share:,} of" in caplog.text


def test_a_pdf_counts_for_a_picture_of_each_page_and_its_text(protocol, server):
    model, words = protocol.load(server), "Many words. " * 2000

    def extra(file):
        return model.measure(Request([User("Read", files=[file])])) - model.measure(Request([User("Read")]))

    assert len(pdf(*[words] * 3).data) < 3000  # Its bytes are no bound.
    assert 0 < extra(pdf(*[words] * 3)) - 3 * (5000 + len(words)) < 300
    assert 5000 < extra(File(b"%PDF-1.7 damaged", "application/pdf")) < 5300


async def test_a_pdf_that_the_ceiling_cannot_pay_for_is_not_sent(protocol, server):
    server.script(Answer({}, 404))
    agent = Agent(protocol.load(server), limits=Limits(tokens=20_000))
    run = await agent.run(["Read", pdf(*["."] * 10)])
    assert (run.status, run.reason) == ("limit", "tokens")
    assert all("count" in seen.target.lower() or "input_tokens" in seen.target for seen in server.requests)


def stopped(reason, stream, *blocks):
    whole, events = ANTHROPIC.build("", [], False, "")
    whole |= {"content": list(blocks), "stop_reason": reason}
    events[-2]["delta"]["stop_reason"] = reason
    for index, block in enumerate(blocks):
        start = {name: value for name, value in block.items() if name not in ("input", "citations")}
        deltas = [{"type": "citations_delta", "citation": each} for each in block.get("citations", ())]
        if "input" in block:
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
        events[-2:-2] = [
            {"type": "content_block_start", "index": index, "content_block": start},
            *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        ]
    return Answer(events=events) if stream else Answer(whole)


async def test_a_paused_reply_goes_back_as_it_is_however_often(server, stream):
    citation = {
        "type": "web_search_result_location",
        "cited_text": "a",
        "encrypted_index": "i",
        "title": "t",
        "url": "u",
    }
    replies = [
        [
            {"type": "text", "text": "Searching.", "citations": [citation]},
            {"type": "server_tool_use", "id": f"srvtoolu_{n}", "name": "web_search", "input": {"query": "x"}},
        ]
        for n in range(4)
    ]
    server.script(*(stopped("pause_turn", stream, *blocks) for blocks in replies), ANTHROPIC.reply("Found."))
    assert (await Agent(ANTHROPIC.load(server)).run("Search")).output == "Found."
    ANTHROPIC.check(body := server.requests[-1].body)
    assert body["messages"][1:] == [
        {"role": "assistant", "content": [b for blocks in replies for b in blocks]}
    ]


async def test_a_reply_that_failed_its_schema_is_discarded_and_still_counted(server, stream, monkeypatch):
    monkeypatch.setattr("treadle.engine.retries.BACKOFF", 0.001)
    block = {"type": "tool_use", "id": "c1", "name": "look", "input": {}}
    server.script(stopped("schema_enforcement_failed", stream, block), ANTHROPIC.reply("Done."))
    run = await Agent(ANTHROPIC.load(server), tools=[giving()]).run("Look")
    assert (run.output, run.usage.tokens, run.usage.usd) == ("Done.", 214, pytest.approx(228e-6))
    assert server.requests[0].body == server.requests[1].body
    assert ToolCall("c1", "look") not in [c for m in run.messages for c in getattr(m, "tool_calls", ())]
