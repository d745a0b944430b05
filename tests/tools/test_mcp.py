import asyncio
import base64
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from tests.tools import mcp_server
from tests.tools.calling import gone, until, use
from treadle.core.errors import ConfigError, ToolError
from treadle.core.messages import File, Image
from treadle.tools.mcp import MCP

pytest.importorskip("mcp")

COMMAND = [sys.executable, "-S", mcp_server.__file__]


@pytest.fixture(autouse=True)
def no_child_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children())  # Direct ones only: Postgres starts workers at any time.
    yield
    assert set(psutil.Process().children()) <= before


def small(mode="plain", **options):
    return MCP([*COMMAND, mode], **options)


async def pid_of(tools):
    return int((await use(tools, "who")).split()[1])


@pytest.mark.parametrize("mode", ["plain", "circle", "modern"])
async def test_tools_from_every_page_are_offered_under_valid_names(mode):
    async with small(mode) as tools:
        assert [tool.name for tool in tools][:6] == mcp_server.NAMES[:6]
        assert [await use(tools, tool.name) for tool in tools[6:]] == mcp_server.NAMES[6:]
    assert [tool.name for tool in tools[6:]] == ["files_read_2", "files_read", "_" + "9" * 63]
    assert [(tool.description, tool.on_unknown) for tool in tools[:2]] == [
        ("The first.", "retry"),
        ("", "report"),
    ]


async def test_filters_and_approvals_go_by_name():
    async with small(include=["who", "files*"], exclude=["files.read"], approval=["files*"]) as tools:
        assert {tool.name: tool.approval for tool in tools} == {"who": False, "files_read": True}
    async with small(include="who", approval={"who": bool, "*": True}) as [tool]:
        assert tool.approval is bool


@pytest.mark.parametrize("option", ["include", "approval"])
async def test_a_misspelt_name_is_refused(option):
    with pytest.raises(ConfigError, match=r"has no tool 'woh'\. It has: who, reply"):
        await small(**{option: ["woh"]}).__aenter__()


async def test_every_kind_of_result():
    def text(words):
        return {"type": "text", "text": words}

    def blob(content, kind):
        resource = {
            "uri": "a://b/my%20file?v=1",
            "blob": base64.b64encode(content).decode(),
            "mimeType": kind,
        }
        return {"type": "resource", "resource": resource}

    data = base64.b64encode(b"pixels").decode()
    link = {"type": "resource_link", "uri": "a://b", "name": "b"}
    cases = [
        ([text("a"), text("b")], None, "a\nb"),
        ([text("x" * 3_000_000)], None, "x" * 3_000_000),
        ([], {"n": "é"}, '{"n": "é"}'),
        ([text('{"n":1}')], {"n": 1}, '{"n":1}'),
        ([text("It is 21.")], {"result": 21}, "It is 21."),
        ([text("Found one.")], {"id": 21}, 'Found one.\n{"id": 21}'),
        (
            [text("a"), {"type": "image", "data": data, "mimeType": "image/png"}],
            None,
            ["a", Image(b"pixels")],
        ),
        (
            [{"type": "audio", "data": data, "mimeType": "audio/wav"}],
            None,
            "[Content that cannot be shown: audio/wav]",
        ),
        ([{"type": "resource", "resource": {"uri": "a://b", "text": "c"}}], None, "[Resource a://b]\nc"),
        ([link], None, "[Resource b: a://b]"),
        ([text("Found one."), link], {"id": 21}, 'Found one.\n[Resource b: a://b]\n{"id": 21}'),
        ([link, text('{"id": 21}')], {"id": 21}, '[Resource b: a://b]\n{"id": 21}'),
        ([text("[INFO] 1 of 2")], {"done": 2, "of": 1}, '[INFO] 1 of 2\n{"done": 2, "of": 1}'),
        ([text('{"ok": true}')], {"rows": []}, '{"ok": true}\n{"rows": []}'),
        ([text('{"a": null}'), text("x\ny")], {"result": [{"a": None}, "x\ny"]}, '{"a": null}\nx\ny'),
        ([blob(b"GIF89a", "image/png")], {"id": 21}, [Image(b"GIF89a", "image/gif"), '{"id": 21}']),
        ([blob(b"%PDF-1.7", None)], None, [File(b"%PDF-1.7", "application/pdf", "my file")]),
        ([blob("é".encode(), "text/csv; charset=utf-8")], None, "[Resource a://b/my%20file?v=1]\né"),
    ]
    async with small() as tools:
        for content, structured, expected in cases:
            assert (
                await use(tools, "reply", result={"content": content, "structuredContent": structured})
                == expected
            )
        with pytest.raises(ToolError, match=r"^No such row\.$"):
            await use(tools, "reply", result={"content": [text("No such row.")], "isError": True})
        with pytest.raises(ToolError, match=r"^Bad date\.$"):
            await use(tools, "reply", error="Bad date.")
        with pytest.raises(ToolError, match="no valid result"):
            await use(tools, "reply", result={"content": 5})


def listing(*tools, mode="plain", **options):
    return small(mode, env={"TOOLS": json.dumps([{"name": "who", "inputSchema": {}}, *tools])}, **options)


async def test_odd_schemas_are_repaired():
    empty, number = {"type": "object", "properties": {}}, {"type": "integer"}

    def takes(**properties):
        return {"type": "object", "properties": properties}

    valid = takes(
        required={"default": None, "const": {"anyOf": None}},
        tree={"anyOf": [{"$ref": "#/$defs/a~1b"}, {"$ref": "#"}, True], "x-note": None},
        pair={"type": ["array", "null"], "items": [number, number], "minItems": 2},
    ) | {"$defs": {"a/b": number}, "required": ["tree"], "additionalProperties": False}
    cases = [
        (valid, valid),
        (None, empty),
        ([], empty),
        ({"type": ["object", "null"], "properties": []}, empty),
        ({"type": "object", "required": True, "anyOf": None, "allOf": [], "$schema": 7}, empty),
        ({"properties": {"a": number | {"required": True}}}, takes(a=number) | {"required": ["a"]}),
        (takes(a="int", b=None, c={"type": "any", "enum": None}), takes(a=number, b={}, c={})),
        (takes(a={"$ref": "#/nowhere"}, b={"items": {"oneOf": None}}), takes(a={}, b={"items": {}})),
    ]
    odd = [{"name": f"t{at}", "inputSchema": given} for at, (given, _) in enumerate(cases)]
    bare = {"name": "bare", "description": 5, "outputSchema": {"type": "array"}, "annotations": []}
    async with listing(bare, *odd) as tools:
        assert [tool.parameters for tool in tools] == [empty, empty, *(expected for _, expected in cases)]
        assert await use(tools, "bare") == "bare"


@pytest.mark.parametrize("mode", ["plain", "modern"])
async def test_a_tool_that_cannot_be_repaired_is_left_out_with_a_warning(mode, caplog):
    deep = {}
    for _ in range(60):
        deep = {"items": deep}
    schemas = {"rows": {"type": "array"}, "words": "any", "deep": deep, "unwanted": {"type": "string"}}
    odd = [{"name": name, "inputSchema": schema} for name, schema in schemas.items()]
    async with listing(*odd, None, mode=mode, name="crm", approval=["rows"], exclude=["unwanted"]) as tools:
        assert [tool.name for tool in tools] == ["who"] and await pid_of(tools)
    warnings = [record.getMessage() for record in caplog.records if record.name == "treadle"]
    assert [warning.split("'")[1] for warning in warnings] == ["rows", "words", "deep", "(no name)"]
    assert "of the MCP server crm is left out: its inputSchema is of type array" in warnings[0]


@pytest.mark.parametrize("mode", ["plain", "modern"])
async def test_instructions_are_quoted_under_the_servers_name_and_bounded(mode):
    server = small(mode, name="crm", env={"INSTRUCTIONS": "Search first.\r\nThen write." + "\nAnd" * 20_000})
    async with server:
        assert server.instructions.startswith(
            "The MCP server crm says this about its tools:\n> Search first.\n> Then write."
        )
        assert len(server.instructions) < 8_100 and server.instructions.endswith("left out.]")


async def test_the_server_gets_its_own_variables_and_no_provider_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-children")
    async with small(env={"SERVICE_TOKEN": "its own"}, cwd=tmp_path.parent) as tools:
        seen = json.loads(await use(tools, "environment"))
    assert (seen["SERVICE_TOKEN"], seen["cwd"]) == ("its own", str(tmp_path.parent))
    assert "PATH" in seen and "OPENAI_API_KEY" not in seen


def test_a_noisy_server_prints_nothing():
    code = f"""
import asyncio, treadle.tools.mcp
async def main():
    async with treadle.tools.mcp.MCP({[*COMMAND, "noisy"]}) as tools:
        print(len(tools))
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-Wd", "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("9\n", "")


async def test_a_server_that_exits_at_initialize_is_quoted_without_its_token():
    server = small("die", name="crm", env={"SERVICE_TOKEN": "tok-0123456789abcdef"}, connect_timeout=600)
    with pytest.raises(ConfigError) as raised:
        await server.__aenter__()
    assert str(raised.value) == (
        "Cannot connect to the MCP server crm: Connection closed. It exited with code 7. "
        "Its stderr ends:\nfatal: bad token [key]"
    )


async def test_a_server_that_exits_in_a_call_fails_it_and_starts_again():
    async with small() as tools:
        first, children = await pid_of(tools), (await use(tools, "spawn")).split()
        with pytest.raises(ToolError, match=r"(?s)Connection closed.*taken effect.*code 7.*fatal"):
            await use(tools, "die")
        assert await pid_of(tools) != first
        await until(lambda: gone(*children))


async def test_a_server_that_dies_between_calls_costs_no_call():
    others = set(psutil.Process().children())
    async with small() as tools:
        os.kill(first := await pid_of(tools), signal.SIGKILL)
        await until(lambda: set(psutil.Process().children()) <= others)
        assert await pid_of(tools) != first


async def test_a_missing_command_is_named():
    with pytest.raises(ConfigError, match=r"no-such-program.*not found"):
        await MCP("no-such-program --flag").__aenter__()


async def test_a_server_that_hangs_at_initialize_times_out():
    with pytest.raises(ConfigError, match=r"timed out after 0\.5 seconds"):
        await small("hang", connect_timeout=0.5).__aenter__()


@pytest.mark.parametrize("mode", ["hang", "plain"])
async def test_cancelling_ends_a_server_that_hangs_and_ignores_signals(mode):
    async def work():
        async with small(mode) as tools:
            await use(tools, "hang")

    task = asyncio.create_task(work())
    pid = await until(lambda: Path("hanging").exists() and Path("hanging").read_text())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: gone(pid))


async def test_closing_lets_the_server_finish_and_then_ends_all_that_it_started():
    async with small("tidy") as tools:
        pids = [await pid_of(tools), *(await use(tools, "spawn")).split()]
    assert Path("saved").exists()
    await until(lambda: gone(*pids))
    with pytest.raises(ToolError, match="is closed"):
        await use(tools, "who")


async def test_a_hung_server_does_not_outlive_a_killed_agent():
    code = f"import asyncio, treadle.tools.mcp as m; asyncio.run(m.MCP({[*COMMAND, 'hang']}).__aenter__())"
    with subprocess.Popen([sys.executable, "-c", code]) as agent:
        try:
            pid = await until(lambda: Path("hanging").exists() and Path("hanging").read_text())
        finally:
            agent.kill()
    await until(lambda: gone(pid))


async def test_runs_on_one_loop_share_a_server_and_may_leave_from_any_task():
    server = small()
    entries = [asyncio.create_task(server.__aenter__()) for _ in range(21)]
    await asyncio.sleep(0.01)
    if not entries.pop(0).cancel():
        await server.__aexit__()
    entered = await asyncio.gather(*entries)
    [pid] = set(await asyncio.gather(*map(pid_of, entered)))
    await asyncio.gather(*(server.__aexit__() for _ in range(19)))
    assert await pid_of(entered[0]) == pid
    await asyncio.create_task(server.__aexit__())
    assert gone(pid)


async def test_each_loop_has_a_server_of_its_own():
    async def visit():
        async with server as tools:
            return await pid_of(tools)

    server = small()
    async with server as tools:
        others = await asyncio.gather(*(asyncio.to_thread(asyncio.run, visit()) for _ in range(3)))
        assert len({await pid_of(tools), *others}) == 4 and gone(*others)


@pytest.fixture
async def remote():
    async def post(request):
        if request.headers.get("Authorization") != "Bearer open-sesame-0123":
            return web.Response(status=401)
        message = await request.json()
        if message["method"] != "initialize" and request.headers.get("Mcp-Session-Id") != server.session:
            return web.Response(status=404)
        if "id" not in message:
            return web.Response(status=202)
        if message.get("params", {}).get("name") == "die":
            request.transport.abort()
            return web.Response()
        if message.get("params", {}).get("name") == "hang":
            await asyncio.sleep(600)
        return web.json_response(
            mcp_server.answer(message, server.session), headers={"Mcp-Session-Id": server.session}
        )

    app = web.Application()
    app.router.add_post("/mcp", post)
    async with Server(app, host="127.0.0.1") as server:
        server.session, server.url = "first", str(server.make_url("/mcp"))
        yield server


async def test_http_outlasts_a_broken_call_a_hung_call_and_a_restart(remote):
    async with MCP(remote.url, headers={"Authorization": "Bearer open-sesame-0123"}) as tools:
        with pytest.raises(ToolError, match="Connection closed"):
            await use(tools, "die")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(use(tools, "hang"), 0.1)
        assert (await use(tools, "who")).startswith("first")
        remote.session = "second"
        answers = await asyncio.gather(*(use(tools, "who") for _ in range(5)))
        assert all(answer.startswith("second") for answer in answers)


async def test_http_failures_name_the_cause_and_never_the_url(remote):
    async def failure(url):
        with pytest.raises(ConfigError) as raised:
            await MCP(f"{url}?key=hush").__aenter__()
        assert "hush" not in str(raised.value)
        return str(raised.value)

    assert "HTTP 401. Give its credentials in headers" in await failure(remote.url)
    assert "HTTP 404" in await failure(remote.url + "/typo")
    await remote.close()
    assert "connection attempts failed" in await failure(remote.url)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("uvx mcp-server-time --local-timezone UTC", "time"),
        ("python -m mcp_server_git", "git"),
        ("npx -y @modelcontextprotocol/server-everything@1.2.3 stdio", "everything"),
        ("npx @playwright/mcp@latest", "playwright"),
        ("docker run -i --rm -e GITHUB_TOKEN ghcr.io/github/github-mcp-server:v1", "github"),
        ("node '/my tools/weather/dist/index.js'", "weather"),
        ("/usr/bin/python3.12 notes.py", "notes"),
        ("https://user:key@mcp.example.com/v1?key=1", "example"),
        ("http://127.0.0.1:8000/mcp", "mcp"),
    ],
)
def test_the_default_name_says_which_server_it_is(given, name):
    assert repr(MCP(given)) == f"MCP(name={name!r})"


@pytest.mark.parametrize(
    "given", ["", [], "run 'unclosed", "ws://example.com", "http://", "http://a:port", None]
)
def test_what_is_no_command_or_url_is_refused(given):
    with pytest.raises(ConfigError, match="a command or a URL"):
        MCP(given)
