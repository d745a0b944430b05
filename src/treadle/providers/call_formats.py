"""The forms in which model families write a tool call as text."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from treadle.lazy import regex

Schemas = Mapping[str, dict[str, Any]]
"""The parameters of each offered tool, by its name."""


class Written(NamedTuple):
    """A call as it was read. `arguments` is a dict, or text that may be no JSON."""

    name: str
    arguments: object


Found = tuple[list[Written], int] | None
"""Calls, and the position after them."""

WRAPPERS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen, GLM
    "<tool_calls>": "</tool_calls>",
    "<tools>": "</tools>",  # Qwen 2.5 Coder was trained on no tag, and picks one of several.
    "<function>": "</function>",
    "<function-call>": "</function-call>",
    "<tool_use>": "</tool_use>",
    "<|action_start|><|plugin|>": "<|action_end|>",  # InternLM
    "<function_call>": "</function_call>",
    "<function_calls>": "</function_calls>",
    "<TOOLCALL>": "</TOOLCALL>",  # Nemotron
    "<minimax:tool_call>": "</minimax:tool_call>",
    "<seed:tool_call>": "</seed:tool_call>",
    "[TOOL_CALLS]": "</s>",  # Mistral
    "[TOOL_REQUEST]": "[END_TOOL_REQUEST]",  # LM Studio, for a model whose template has no tools
    "<|python_tag|>": "<|eom_id|>",  # Llama 3
    "<|python_start|>": "<|python_end|>",  # Llama 4
    "<|tool_call|>": "<|/tool_call|>",  # Granite, Phi
    "<|tool_call>": "<tool_call|>",  # Gemma
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",  # Kimi
    "<|tool_call_begin|>": "<|tool_call_end|>",
    "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",  # DeepSeek
    "<｜tool▁call▁begin｜>": "<｜tool▁call▁end｜>",
    "<｜DSML｜function_calls>": "</｜DSML｜function_calls>",
    "<｜DSML｜tool_calls>": "</｜DSML｜tool_calls>",
}
"""Tags that stand around calls, each with its closing tag."""

TAGS = (
    *WRAPPERS,
    "<function=",
    "<invoke name=",
    "<｜DSML｜invoke name=",
    "<|channel|>commentary to=",
    "<|channel|>analysis to=",
    "<|start|>assistant",
)
"""All that can begin a call, but for the forms that have no tag."""


def any_of(*texts: str) -> str:
    return "|".join(map(re.escape, texts))


_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_MOST_PYTHON = 1 << 20
_NAME = r"[A-Za-z_][\w.-]{0,100}+"
_STOPS = ("<|end|>", "<|eot_id|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<｜end▁of▁sentence｜>")
_ENDINGS = (*WRAPPERS.values(), "<|call|>", *_STOPS)
_CLOSER = regex(any_of(*_ENDINGS))
_BETWEEN = regex(
    rf"(?:[\s;,]++|{any_of(*WRAPPERS, *_ENDINGS, '<|start|>assistant')}"
    rf"|[}}\]](?=\s*+(?:{any_of(*WRAPPERS.values())}))"  # One bracket too many.
    rf"|(?i:and then|and|then|next)[:,]?(?=\s++(?:{any_of(*WRAPPERS)})))*+"
)
_NAMESPACE = regex(r"\A(?:.{0,40}?\bto=)?(?:(?:functions?|tools?|default_api)[./:])+")
raw_decode = json.JSONDecoder(strict=False).raw_decode

_FUNCTION = regex(rf"""<(?:function=|(?:｜DSML｜)?invoke name=)["']?({_NAME})["']?>\s*+""")
_FUNCTION_END = regex(r"\s*+(?:</(?:function|(?:｜DSML｜)?invoke)>|(?=</tool_call>)|\Z)")
_PARAMETER = regex(
    r"""\s*+<(?:｜DSML｜)?parameter(?:=| name=)["']?([^"'<>\n]{1,200})["']?(?: string="\w+")?>"""
)
# A value may hold its own closing tag, so only a tag that the rest of a call follows ends it.
_PARAMETER_END = regex(
    r"</(?:｜DSML｜)?parameter>(?=\s*+(?:<(?:｜DSML｜)?parameter|</(?:function|tool_call|(?:｜DSML｜)?invoke)>|\Z))"
)
_KEYED = regex(rf"({_NAME})\s*+(?=<arg_key>|</tool_call>)")
_KEY = regex(r"\s*+<arg_key>([^<>\n]{1,200})</arg_key>\s*+<arg_value>")
_KEY_END = regex(r"</arg_value>(?=\s*+(?:<arg_key>|</tool_call>|\Z))")
_NAMED = regex(
    r"(?:(?:<\|channel\|>|assistant)?(?:commentary|analysis) )?(?:to=|function<｜tool▁sep｜>)?"
    rf"({_NAME})(?::\d+)?"
    r"(?:\s|\[CALL_ID\]\w+|\[ARGS\]|<｜tool▁sep｜>|<\|(?:tool_call_argument_begin|channel|constrain|message)\|>"
    r"|commentary|analysis|json|code|```)*+(?=\{)"
)
_JSON = regex(r"(?:```(?:json)?\s*+)?(?=[{\[])")
_FENCE_END = regex(r"\s*+```")
_GEMMA = regex(rf"call:({_NAME})(?=\{{)")
_GEMMA_KEY = regex(r"([{,]\s*+)([\w.-]++)(?=\s*+:)")
_PYTHON = regex(rf"\[?\s*+{_NAME}\(")
_NAME_FIELD = regex(rf"""["']name["']\s*+:\s*+["']({_NAME})["']""")
_ANY_NAME = regex(rf"(?:<function=|<\S{{0,6}}invoke name=.|.{{0,24}}to=|call:|\[)?({_NAME})")


def plain_name(name: str) -> str:
    """A tool's name without what leaks into it from a model's own format, as in `functions.add:0`."""
    name = _NAMESPACE.sub("", name.strip().strip("\"'`"))
    return re.split(r"[<\[(:\s]", name, maxsplit=1)[0]


def skip_between(text: str, at: int) -> int:
    """The position after any space, separators and wrapping tags."""
    return _BETWEEN.match(text, at).end()  # type: ignore[union-attr]


def read(text: str, at: int, schemas: Schemas) -> Found:
    """The calls that begin at this position, in whichever form."""
    for form in (_xml, _keyed, _gemma, _named, _json, _python):
        with suppress(*_UNREADABLE):
            if found := form(text, at, schemas):
                return found
    return None


def read_broken(text: str, at: int, schemas: Schemas) -> Found:
    """A call that cannot be read, so that the model can be told. It reaches to the next closing tag."""
    closer = _CLOSER.search(text, at)
    end = closer.start() if closer else len(text)
    structured = text.startswith(("{", "[", "```", "<function=", "<invoke"), at)
    named = (_NAME_FIELD.search(text, at, end) if structured else None) or _ANY_NAME.match(text, at, end)
    name = plain_name(named[1]) if named else ""
    if structured or name in schemas:
        return [Written(name, f"({text[at:end].strip()})")], end  # In brackets, it is never taken for JSON.
    return None


def _xml(text: str, at: int, schemas: Schemas) -> Found:
    """Qwen's `<function=add><parameter=a>1</parameter></function>`, and its like with `<invoke>`."""
    if not (head := _FUNCTION.match(text, at)):
        return None
    if text.startswith("{", head.end()):  # Llama 3.1 puts JSON in the tag.
        arguments, at = raw_decode(text, head.end())
    else:
        arguments, at = _values(text, head, _PARAMETER, _PARAMETER_END, schemas)
    end = _FUNCTION_END.match(text, at)
    return ([Written(head[1], arguments)], end.end()) if end else None


def _keyed(text: str, at: int, schemas: Schemas) -> Found:
    """GLM's `add<arg_key>a</arg_key><arg_value>1</arg_value>`."""
    if not (head := _KEYED.match(text, at)):
        return None
    arguments, end = _values(text, head, _KEY, _KEY_END, schemas)
    if not arguments and (text.startswith("<arg_key>", end) or plain_name(head[1]) not in schemas):
        return None
    return [Written(head[1], arguments)], end


def _values(
    text: str, head: re.Match[str], opener: re.Pattern[str], closer: re.Pattern[str], schemas: Schemas
) -> tuple[dict[str, Any], int]:
    schema, at = schemas.get(plain_name(head[1]), {}), head.end()
    arguments = {}
    while key := opener.match(text, at):
        if not (end := closer.search(text, key.end())):
            raise ValueError("a value has no end")
        value = text[key.end() : end.start()]
        if opener is _PARAMETER:  # Its tags stand on lines of their own.
            end_of_line = "\r\n" if value.startswith("\r\n") else "\n"
            value = value.removeprefix(end_of_line).removesuffix(end_of_line)
        arguments[key[1]] = _typed(value, _types((schema.get("properties") or {}).get(key[1]), schema))
        at = end.end()
    return arguments, at


def _types(schema: Any, root: Mapping[str, Any], depth: int = 4) -> set[str]:
    """The JSON types that a parameter allows. It is empty if the schema does not say."""
    if not isinstance(schema, dict) or not depth:
        return set()
    if kind := schema.get("type"):
        return {kind} if isinstance(kind, str) else set(kind)
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return {"string" if isinstance(v, str) else "null" if v is None else "number" for v in values}
    options = [*(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or ())]
    if isinstance(ref := schema.get("$ref"), str):
        options.append((root.get("$defs") or root.get("definitions") or {}).get(ref.rpartition("/")[2]))
    return {kind for option in options for kind in _types(option, root, depth - 1)}


def _typed(text: str, types: set[str]) -> Any:
    """A value that was written without quotes, as the type that its parameter has."""
    if "null" in types and text.strip() in ("null", "None"):
        return None
    if "string" in types and not (types & {"object", "array"} and text.lstrip().startswith(("{", "["))):
        return text
    parsers: tuple[Callable[[str], Any], ...] = (json.JSONDecoder(strict=False).decode, _literal)
    for parse in parsers:
        with suppress(*_UNREADABLE):
            return parse(text.strip())
    return text


def _gemma(text: str, at: int, schemas: Schemas) -> Found:
    """Gemma's `call:add{a:1,b:<|"|>text<|"|>}`."""
    if not (head := _GEMMA.match(text, at)):
        return None
    closer = text.find("<tool_call|>", at)
    end = closer if closer >= 0 else len(text)
    parts = text[head.end() : end].split('<|"|>')
    parts[0::2] = [_GEMMA_KEY.sub(r'\1"\2"', part) for part in parts[0::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return [Written(head[1], json.loads("".join(parts)))], end


def _named(text: str, at: int, schemas: Schemas) -> Found:
    """A name, some special tokens and then JSON, as from Mistral, DeepSeek, Kimi and gpt-oss."""
    if not (head := _NAMED.match(text, at)):
        return None
    arguments, end = _fenced(text, head)
    return [Written(head[1], arguments)], end


def _fenced(text: str, head: re.Match[str]) -> tuple[Any, int]:
    """The JSON after `head`, and where it ends, with the code fence if `head` opened one."""
    value, end = raw_decode(text, head.end())
    fence = _FENCE_END.match(text, end) if "```" in head[0] else None
    return value, fence.end() if fence else end


def _json(text: str, at: int, schemas: Schemas) -> Found:
    """`{"name": "add", "arguments": {...}}`, or a list of such objects."""
    if not (head := _JSON.match(text, at)):
        return None
    value, end = _fenced(text, head)
    if isinstance(value, dict):
        value = value.get("tool_calls") or [value]
    calls = []
    for item in value:
        item = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            return None
        key = next((key for key in ("arguments", "parameters", "args", "input") if key in item), None)
        if item.keys() - {"name", "type", "id", key}:  # Such as a tool's definition, with its description.
            return None
        calls.append(Written(item["name"], item.get(key)))
    return (calls, end) if calls else None


def _python(text: str, at: int, schemas: Schemas) -> Found:
    """Llama's `[add(a=1, b=2)]`. It is parsed, and never run."""
    if not _PYTHON.match(text, at):
        return None
    closer = _CLOSER.search(text, at)
    end = closer.start() if closer else len(text)
    node = _expression(text[at:end])
    calls = []
    for call in node.elts if isinstance(node, ast.List | ast.Tuple) else [node]:
        if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
            return None
        arguments = {each.arg: _constant(each.value) for each in call.keywords}
        calls.append(Written(ast.unparse(call.func), arguments))
    return calls, end


def _expression(source: str) -> ast.expr:
    if len(source) > _MOST_PYTHON:
        raise ValueError("too long to parse as Python")
    with warnings.catch_warnings(action="ignore"):  # Of escapes such as \d, which models do write.
        return ast.parse(source.strip(), mode="eval").body


def _constant(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in ("true", "false", "null"):
        return json.loads(node.id)
    return ast.literal_eval(node)


def _literal(source: str) -> Any:
    return _constant(_expression(source))
