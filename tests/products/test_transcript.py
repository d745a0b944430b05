"""What a front end reads and stores."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loop.kit import calc, endless
from treadle import Agent, File, Image, Limits, ModelError, Reply
from treadle.testing import Script, call
from treadle.validation.jsontext import partial


def lines(run):
    return [f"{line['role']}: {line['text']}" for line in json.loads(json.dumps(run.transcript))]


async def test_a_transcript_has_none_of_the_loops_own_messages_and_no_answer_that_was_sent_back():
    cut = Reply("It is ", stop_reason="length")
    model = Script([Reply("Let me add.", [call("calc", a=1, b=2)]), "It is 4.", cut, "3."])
    agent = Agent(model, tools=[calc], verify=lambda output, context: None if "3" in output else "Wrong.")
    run = await agent.run(
        "Add.", history=[{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    )
    assert lines(run) == [
        "user: Hi.",
        "assistant: Hello.",
        "user: Add.",
        "assistant: Let me add.",
        "assistant: It is 3.",
    ]


async def test_a_transcript_has_a_closing_answer_but_not_what_asked_for_it():
    run = await Agent(endless(), tools=[calc], limits=Limits(steps=2)).run("Add.")
    assert lines(run) == ["user: Add.", "assistant: So far, so good."]


async def test_only_the_text_that_a_limit_ended_has_a_reason():
    agent = Agent(Script(["3."]))
    run = await agent.run("Add.", limits=Limits(tokens=1))
    run = await agent.resume(run, say="Please.", limits=Limits(tokens=None))
    assert [line.get("reason") for line in run.transcript] == [None, "tokens", None, None]


async def test_an_unknown_option_is_told_from_a_limit():
    run = await (agent := Agent(Script(["3."]))).run("Add.")
    with pytest.raises(TypeError, match=r"limits=Limits\(usd="):
        await agent.run("Add.", usd=1)
    with pytest.raises(TypeError, match=r"no option 'edits' here, only deps, limits, approve, deny, edit,"):
        await agent.resume(run, edits={})
    with pytest.raises(TypeError, match=r"limits=Limits\(budget="):
        await agent.fork(run, step=0, budget=None)


async def test_messages_come_back_whole_from_json():
    def look() -> list:
        return ["A map.", Image(b"\x89PNG\x00\xff"), File(b"%PDF-", "application/pdf", name="a.pdf")]

    model = Script([Reply("Looking.", [call("look"), call("absent")], reasoning="Hm."), "Seen.", "Again."])
    agent = Agent(model, tools=[look])
    run = await agent.run(["Look.", Image(url="https://example.com/a.png")])
    history = json.loads(json.dumps([each.to_dict() for each in run.messages]))
    assert (await agent.run("More.", history=history)).messages[:-2] == run.messages


async def test_partial_grows_with_the_answer_and_forgets_one_that_was_sent_back():
    model = Script(["[1, 2]", ModelError(retry_after=0), 'Here:\n```json\n["a b", "c"]\n```'])
    async with Agent(model, output_type=list[str]).stream("Go.") as stream:
        seen = [stream.partial] + [stream.partial async for _ in stream]
    changes = [now for before, now in zip([0, *seen], seen, strict=False) if now != before]
    assert changes == [None, [1], [1, 2], None, ["a"], ["a b"], ["a b", "c"]]


async def test_a_plain_answer_has_no_partial():
    async with Agent(Script(['{"a": 1}'])).stream("Go.") as stream:
        assert {stream.partial async for _ in stream} == {None}


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.dictionaries(st.text(max_size=4), values, min_size=1, max_size=3), st.sampled_from([None, 2]))
def test_each_beginning_of_an_object_reads_as_an_object(value, indent):
    text = json.dumps(value, indent=indent)
    for end in range(text.index('"') + 1, len(text)):
        assert isinstance(partial(f"<think>{{draft</think>{text[:end]}"), dict), text[:end]
    assert partial(text) == value


@pytest.mark.parametrize("text", ["[1, 2e999, ", '{"a": NaN, "b', '{"a": [-Infinity]}'])
def test_a_partial_answer_holds_no_number_that_json_lacks(text):
    assert partial(text) is None
