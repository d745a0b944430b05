from __future__ import annotations

import asyncio
import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict, Unpack

import pydantic
import pytest

from tests.loop.kit import calc, lookup, results
from treadle import Agent, ConfigError, Context, Image, Tool, ToolCall, ToolError, tool
from treadle.runtime import keys
from treadle.testing import Script

if TYPE_CHECKING:
    from collections.abc import Sized


def outcome(function, arguments="", name=None):
    made = function if isinstance(function, Tool) else tool(function, name="f")
    model = Script([ToolCall.parse("c", name or made.name, arguments), "Done."])
    run = Agent(model, tools=[made]).run_sync("Go")
    assert run.output == "Done."
    return results(run)[0]


class Size(enum.IntEnum):
    SMALL = 1


class Address(pydantic.BaseModel):
    city: str


@dataclasses.dataclass
class Parcel:
    to: Address
    tags: list[str] = dataclasses.field(default_factory=list)


def test_arguments_arrive_in_their_annotated_types():
    got = []

    def send(
        parcel: Parcel,
        day: datetime.date,
        size: Size,
        way: Literal["air", "sea"],
        label: Path,
        note: str | None = None,
    ) -> Sized:
        got.extend([parcel, day, size, way, label, note])

    given = {"parcel": {"to": {"city": "Oslo"}}, "day": "2026-06-11", "size": 1, "way": "air", "label": "a/b"}
    assert not outcome(send, given).is_error
    assert got == [
        Parcel(Address(city="Oslo")),
        datetime.date(2026, 6, 11),
        Size.SMALL,
        "air",
        Path("a/b"),
        None,
    ]


def test_the_schema_comes_from_the_signature_and_the_docstring():
    def find(
        context: Context,
        schema: str,
        _top: Annotated[int, "How many."] = 3,
        copy: int = pydantic.Field(1, gt=0),
    ):
        """Find things.

        Args:
            schema: Where to look.
        """
        return [schema, _top, copy]

    made = tool(find)
    assert (made.name, made.description) == ("find", "Find things.")
    assert made.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["schema"],
        "properties": {
            "schema": {"type": "string", "description": "Where to look."},
            "_top": {"type": "integer", "default": 3, "description": "How many."},
            "copy": {"type": "integer", "default": 1, "exclusiveMinimum": 0},
        },
    }
    assert outcome(made, {"schema": "s"}).text == '["s",3,1]'


def test_partials_methods_and_other_callables():
    class Counter:
        base = 10

        def plain(self, b: int):
            return self.base + b

        @tool(timeout=5)
        async def decorated(self, b: int):
            return self.base + b

        def __call__(self, b: int, /):
            return self.base + b

    @functools.wraps(calc)
    def wrapped(*args, **kwargs):
        return calc(*args, **kwargs)

    counter = Counter()
    for function in (
        functools.partial(calc, 10),
        functools.partial(wrapped, a=10),
        counter.plain,
        counter.decorated,
        counter,
    ):
        assert list(tool(function).parameters["properties"]) == ["b"]
        assert outcome(function, {"b": 1}).text == "11"
    assert tool(calc)(1, 2) == 3


def test_the_values_of_open_keywords_are_validated():
    def total(first: int = 0, **days: datetime.date):
        return first + sum(day.day for day in days.values())

    assert outcome(total, {"a": "2026-01-02", "first": 1, "b": "2026-01-04", "c": None}).text == "7"
    refused = outcome(total, {"a": "soon"})
    assert (
        refused.is_error
        and "a: Input should be a valid date" in refused.text
        and "did not run" in refused.text
    )


def test_open_keywords_of_a_type_that_json_lacks_pass_as_they_are():
    class Options(TypedDict):
        a: int

    def unpacked(**options: Unpack[Options]):
        return options

    def unresolved(**options: Sized):
        return options

    def foreign(**options: socket.socket):
        return options

    for function in (unpacked, unresolved, foreign):
        assert outcome(function, {"a": 1}).text == '{"a":1}'


def test_arguments_reach_their_parameters_in_any_order_and_defaults_are_the_functions_own():
    seen = []

    def f(a: int, b: str, into: list = seen, c: int = pydantic.Field(default=3)):
        into.append((a, b, c))

    outcome(f, {"b": "two", "a": 1})
    assert seen == [(1, "two", 3)]


def test_a_local_class_in_a_postponed_annotation():
    class Point(pydantic.BaseModel):
        x: int

    def f(point: Point):
        return point.x

    assert outcome(f, {"point": {"x": 4}}).text == "4"


def test_harmless_slips_are_repaired():
    def f(parcel: Parcel | None = None, times: int = 2):
        return f"{parcel and parcel.to.city} {times}"

    assert outcome(f, "").text == "None 2"
    assert outcome(f, {"parcel": '{"to": "{\\"city\\": \\"Oslo\\"}"}', "times": None}).text == "Oslo 2"
    assert outcome(f, '"{\\"times\\": \\"3\\"}"').text == "None 3"


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("calk", {}, "Did you mean 'calc'?"),
        ("calc", '{"a": 1, "b', "no JSON object"),
        ("calc", {"a": "one", "b": 1}, "a: Input should be a valid integer"),
        ("calc", {"a": 1}, "b: Field required"),
        ("calc", {"a": 1, "b": 1, "c": 1}, "c: Extra inputs are not permitted (got 1). calc takes: a, b"),
        ("calc", "[" * 100_000, "no JSON object"),
    ],
    ids=range(6),
)
def test_an_invented_call_is_told_what_to_fix(name, arguments, said):
    result = outcome(tool(calc), arguments, name)
    assert result.is_error and said in result.text


def test_a_tool_from_a_schema_is_validated_too():
    properties = {"n": {"type": "integer"}, "tags": {"type": "array"}}
    made = Tool(
        name="f", description="", parameters={"type": "object", "properties": properties}, function=dict
    )
    assert outcome(made, {"tags": "[1]", "n": None}).text == '{"tags":[1]}'
    assert "n: 'x' is not of type 'integer'" in outcome(made, {"n": "x"}).text


circle = []
circle.append(circle)


class Mute:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("as it is", "as it is"),
        (None, "null"),
        ({"é": [1.5, True]}, '{"é":[1.5,true]}'),
        (b"<p>\xff", "<p>\ufffd"),
        ({"raw": b"\xff"}, '{"raw":"\ufffd"}'),
        (Parcel(Address(city="Oslo")), '{"to":{"city":"Oslo"},"tags":[]}'),
        ({datetime.date(2026, 1, 2): decimal.Decimal("1.10")}, '{"2026-01-02":"1.10"}'),
        ([float("nan"), {1}], '["NaN",[1]]'),
        (circle, "[[...]]"),
        (Mute(), "Mute object"),
        (itertools.count(), '9999,"(cut after 10000 items)"]'),
    ],
    ids=range(11),
)
def test_any_return_value_becomes_a_result(value, text):
    result = outcome(lambda: value)
    assert not result.is_error and text in result.text


def test_images_and_async_generators():
    async def pages():
        yield "Look:"
        yield Image(b"png")

    result = outcome(pages)
    assert (result.text, result.images) == ("Look:", [Image(b"png")])


@pytest.mark.parametrize(
    "error", [KeyError("k"), SystemExit(3), asyncio.CancelledError(), TimeoutError(), StopIteration()]
)
def test_no_exception_of_a_tool_ends_the_run(error):
    def plain():
        raise error

    async def awaited():
        plain()

    for function in (plain, awaited):
        result = outcome(function)
        assert result.is_error and "raised" in result.text


def test_a_tool_error_is_passed_on_exactly_but_for_keys():
    keys.remember("sk-a-key-that-is-in-use")

    def f():
        raise ToolError("No access with sk-a-key-that-is-in-use.")

    assert outcome(f).text == "No access with [key]."


def test_tools_that_cannot_be_offered_are_refused_at_once():
    def connect(peer: socket.socket): ...
    def unresolved(thing: Sized): ...
    def starred(*numbers: int): ...

    for tools, said in [
        ([connect], "connect as a tool: JSON has no form for peer"),
        ([unresolved], "the type of thing does not resolve"),
        ([starred], r"cannot fill \*numbers"),
        ([lambda: 1], "cannot name a tool"),
        ([lookup, [lookup]], "Two tools are named 'lookup'"),
        (["lookup"], "is no tool"),
    ]:
        with pytest.raises(ConfigError, match=said):
            Agent(Script([]), tools=tools)
