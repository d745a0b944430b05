"""A docstring as a tool's description, and a description of each parameter."""

import re
from collections.abc import Collection

import docstring_parser

from treadle.lazy import regex

_PARAMETERS = "Args|Arguments|Parameters|Params|Attributes"
_RESULTS = "Returns|Yields"
_FIELDS = "param|parameter|arg|argument|key|keyword|attribute|type|returns?|yields?|rtype"
_INDENTED = r"(?:\n*[ \t]+\S.*\n)"
_NO_HEADING = r"(?![A-Z][a-z]+(?: [A-Za-z]+)?:|.*\n-{3,}\n)"
_ENTRY_AFTER_GAP = r"\n+(?=[*\w]+(?:, ?[*\w]+)*(?: ?:|\n[ \t]+\S))"

_GOOGLE = rf"^(?:{_PARAMETERS}|{_RESULTS}):[ \t]*\n{_INDENTED}+"
_NUMPY = (
    rf"^(?:{_PARAMETERS}|Other Parameters|{_RESULTS})[ \t]*\n-{{3,}}[ \t]*\n"
    rf"(?:(?:{_ENTRY_AFTER_GAP})?{_NO_HEADING}\S.*\n{_INDENTED}*)+"
)
_SPHINX = rf"(?:^[:@](?:{_FIELDS})\b.*\n(?:{_NO_HEADING}[^:@\s].*\n|{_INDENTED})*)+"

# docstring_parser drops the text that follows a section, so it is given one section at a time.
_SECTION = regex(f"{_GOOGLE}|{_NUMPY}|{_SPHINX}", re.M)


def describe(docstring: str, declared: Collection[str], *, open_ended: bool) -> tuple[str, dict[str, str]]:
    """All of a docstring but the entries of the `declared` parameters, and those entries by name.

    With `open_ended`, the function takes `**keywords`, which only the description can explain.
    """
    entries: dict[str, str] = {}

    def rewrite(section: re.Match[str]) -> str:
        parsed = docstring_parser.parse("\n" + section[0])
        if not parsed.meta:
            return section[0]
        kept = []
        for entry in parsed.params:
            for name in map(str.strip, entry.arg_name.split(",")):
                if name in declared:
                    entries[name] = entry.description or ""
                elif entry.description and (open_ended or name[:1].isupper()):  # Or an indented "Note:".
                    kept.append(f"{name}: {entry.description}")
        if results := [each.description for each in parsed.many_returns if each.description]:
            kept.append("Returns: " + "\n".join(results))
        return "\n" + "\n\n".join(kept) + "\n\n"

    text, sections = _SECTION.subn(rewrite, docstring + "\n")
    return (re.sub(r"\n{3,}", "\n\n", text) if sections else text).strip(), entries
