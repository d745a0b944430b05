"""The API reference against the code."""

import inspect
import re

import pytest

from tests.docs import surface
from tests.docs.pages import ROOT

PAGE = (ROOT / "docs/api.md").read_text("utf-8")
# A name that two modules export has one entry.
NAMES = {id(value): (name, value) for _, name, value in surface.exports()}.values()


def entry(name):
    """The section under a name's heading, or else the table row that starts with it."""
    section = re.search(rf"^### {name}\n(.*?)(?=^##|\Z)", PAGE, re.M | re.S)
    rows = re.findall(rf"^\| `{name}[`(].*", PAGE, re.M)
    assert section or rows, f"docs/api.md has no entry for {name}"
    text = " ".join((section[1] if section else rows[-1]).split())
    return text.replace("( ", "(").replace(", )", ")")


def names(value):
    return [parameter.name for parameter in surface.parameters(value) or ()]


@pytest.mark.parametrize(("name", "value"), NAMES, ids=[name for name, _ in NAMES])
def test_a_name_is_listed_with_its_members_and_parameters(name, value):
    text, needed = entry(name), set(names(value))
    if inspect.isclass(value):
        for base in surface.public_bases(value):
            needed -= set(names(base))
        for member, method in surface.members(value).items():
            needed |= set() if member.startswith("_") else {member, *(names(method) if method else ())}
    code = " ".join(re.findall(r"`+([^`]+)`+", text))
    assert not needed - set(re.findall(r"\w+", code))
    if re.search(rf"(```python |^\| `){name}\(", text):
        assert name + surface.signature(value) in text


def test_no_heading_is_of_a_name_that_is_gone():
    assert set(re.findall(r"^### (\w+)$", PAGE, re.M)) <= {name for name, _ in NAMES}
    assert set(re.findall(r"^## (treadle\S+)$", PAGE, re.M)) == set(surface.MODULES) - {"treadle"}
