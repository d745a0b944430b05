"""What the model reads, what it may write, and how that is read back."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import Assistant, Request, ToolCall, ToolResult, User
from treadle.core.messages import ToolSpec
from treadle.providers.local import grammar, prompt

ADD = ToolSpec(
    "add", "Add\n one.", {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
)
FIRST = Request([User("Add one to 1 and to 2.")], [ADD], "Be brief.")
CALLS = Assistant("", [ToolCall("a", "add", {"n": 1}), ToolCall("b", "add", {"n": 2})])
LATER = FIRST.replace(
    messages=[*FIRST.messages, CALLS, ToolResult("a", "2"), ToolResult("b", "No.", is_error=True)]
)


def test_a_step_only_adds_turns_and_calls_made_together_are_shown_one_by_one():
    before, after = prompt.turns(FIRST), prompt.turns(LATER)
    assert before[-1][1].endswith("- add(n: integer): Add one.\n\nBe brief.\n\nTask: Add one to 1 and to 2.")
    assert after[: len(before)] == before
    assert [(role, text.partition("\n\n")[0]) for role, text in after[len(before) :]] == [
        ("assistant", '{"tool": "add", "arguments": {"n": 1}}'),
        ("user", "add(n=1) returned:\n2"),
        ("assistant", '{"tool": "add", "arguments": {"n": 2}}'),
        ("user", "add(n=2) failed:\nNo."),
    ]


@pytest.mark.parametrize(
    ("asked", "force_tool", "may_call", "may_answer"),
    [
        (FIRST, True, True, False),
        (FIRST, False, True, True),
        (LATER, True, True, True),
        (FIRST.replace(tool_choice="none"), True, False, True),
        (LATER.replace(tool_choice="required"), False, True, False),
    ],
)
def test_when_a_call_or_an_answer_is_allowed(asked, force_tool, may_call, may_answer):
    allows = jsonschema.Draft202012Validator(grammar.grammar(asked, force_tool=force_tool)).is_valid
    assert allows({"tool": "add", "arguments": {"n": 1}}) == may_call
    assert allows({"answer": "2"}) == may_answer
    assert not allows({"tool": "other", "arguments": {"n": 1}})
    assert not allows({"tool": "add", "arguments": {"n": 1, "m": 2}})


@given(st.text(st.sampled_from('a"\\\nué😀}')), st.booleans())
def test_an_answer_only_grows_as_it_is_written_and_is_cut_until_it_is_closed(text, escaped):
    written, shown = json.dumps({"answer": text}, ensure_ascii=escaped), ""
    for end in range(len(written) + 1):
        reply = grammar.parse(FIRST, written[:end], cut=True)
        assert reply.text.startswith(shown)
        assert (reply.stop_reason == "end") == (end == len(written))
        shown = reply.text
    assert shown == text
