"""Servers that others wrote. docs/mcp.md says how to install them."""

import json
import os
import socket
import subprocess

import psutil
import pytest

from tests.servers import free_port, require
from tests.tools.calling import until, use
from treadle import MCP, Agent, Image, ToolError
from treadle.testing import Script, call

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = set(psutil.Process().children())  # Direct ones only: Postgres starts workers at any time.
    yield
    assert set(psutil.Process().children()) <= before


async def test_time():
    async with MCP([require("mcp-server-time")]) as tools:
        answer = await use(
            tools, "convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"
        )
        assert "T21:00:00+09:00" in json.loads(answer)["target"]["datetime"]
        with pytest.raises(ToolError, match="Nowhere"):
            await use(tools, "get_current_time", timezone="Nowhere/Land")


async def test_git(tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    (tmp_path / "new.txt").write_text("hello")
    async with MCP([require("mcp-server-git"), "--repository", tmp_path]) as tools:
        await use(tools, "git_add", repo_path=str(tmp_path), files=["new.txt"])
        await use(tools, "git_commit", repo_path=str(tmp_path), message="Greet")
        assert "Greet" in await use(tools, "git_log", repo_path=str(tmp_path))


async def test_an_agent_uses_two_servers_from_a_file(tmp_path):
    entry = {"command": require("mcp-server-time")}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"one": entry, "two": entry}}))
    calls = [call("get_current_time", timezone="UTC"), call("two_get_current_time", timezone="Asia/Tokyo")]
    run = await Agent(Script([calls, "Done."]), tools=MCP.from_file(tmp_path / "mcp.json")).run("When?")
    zones = [json.loads(message.text)["timezone"] for message in run.messages if message.role == "tool"]
    assert zones == ["UTC", "Asia/Tokyo"]


@pytest.fixture(params=["stdio", "streamableHttp", "sse"])
async def everything(request):
    program = require("mcp-server-everything")
    if request.param == "stdio":
        yield MCP([program, "stdio"])
        return

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    with subprocess.Popen(
        [program, request.param], env={"PATH": os.environ["PATH"], "PORT": str(port)}
    ) as process:
        try:
            await until(listening)
            yield MCP(f"http://127.0.0.1:{port}/{'sse' if request.param == 'sse' else 'mcp'}")
        finally:
            process.kill()


async def test_everything(everything):
    async with everything as tools:
        assert await use(tools, "echo", message="héllo") == "Echo: héllo"
        assert "5" in await use(tools, "get-sum", a=2, b=3)
        [image] = [part for part in await use(tools, "get-tiny-image") if isinstance(part, Image)]
        assert image.data.startswith(b"\x89PNG")
        assert "temperature" in json.loads(await use(tools, "get-structured-content", location="Chicago"))
        assert "[Resource " in await use(tools, "get-resource-links", count=2)
        assert "[Resource " in await use(tools, "get-resource-reference")
        assert "completed" in await use(tools, "trigger-long-running-operation", duration=1, steps=2)
        with pytest.raises(ToolError, match="Invalid resourceId"):
            await use(tools, "get-resource-reference", resourceId=-1)
