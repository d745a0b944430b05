import json
import sys
from pathlib import Path

import pytest

from tests.tools import mcp_server
from tests.tools.calling import use
from treadle.core.errors import ConfigError
from treadle.tools.mcp import MCP, servers
from treadle.tools.mcp.file import read

SERVERS = {
    "café": {
        "command": "uvx",
        "args": ["a b", "//not/*a comment*/", ",]", 8080],
        "env": {"DEBUG": True, "NO": None},
    },
    "docs": {
        "type": "http",
        "url": "https://example.com/mcp",
        "headers": {"X-Key": "k"},
        "disabledTools": ["a"],
    },
    "off": {"command": "${UNSET_IN_TESTS}", "disabled": True},
}
TEXT = json.dumps({"mcpServers": SERVERS, "theme": "dark"}, indent=2, ensure_ascii=False)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        content = json.dumps({"mcpServers": {"one": content}}) if isinstance(content, dict) else content
        (tmp_path / "mcp.json").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "mcp.json"

    return save


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        '// "mine\n' + TEXT.replace("8080", "8080, /* the\nport */").replace('"dark"', '"dark", // last'),
        TEXT.replace("mcpServers", "servers"),
        '{"mcp": ' + TEXT.replace("mcpServers", "servers") + "}",
    ],
    ids=["plain", "windows", "utf-16", "comments", "vs-code", "vs-code-settings"],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, content):
    local, remote = read(saved(content))
    assert (local["name"], local["env"]) == ("café", {"DEBUG": "true"})
    assert local["command_or_url"] == ["uvx", "a b", "//not/*a comment*/", ",]", "8080"]
    assert (remote["command_or_url"], remote["headers"]) == ("https://example.com/mcp", {"X-Key": "k"})
    assert remote["exclude"] == ["a"]


def test_variables_are_filled_in_once_and_stay_one_word(saved, monkeypatch):
    monkeypatch.setenv("A", "x ${B}")
    [server] = read(
        saved({"command": "run", "args": ["${A}", "${env:A}", "${UNSET_IN_TESTS:-d}", "${userHome}", "$A"]})
    )
    assert server["command_or_url"] == ["run", "x ${B}", "x ${B}", "d", str(Path.home()), "$A"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{\n/* a\nb */ "mcpServers": oops}', "line 3, column 20"),
        ("", "not JSON"),
        ('{"mcpServers": {}} /* open', "not JSON"),
        ("[]", "no mcpServers object"),
        ("[" * 100_000, "nested too deeply"),
        (" " * 10_000_001, "larger than"),
        (TEXT.encode("cp1252"), "UTF-8"),
        ('{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' is given twice"),
        ({"args": ["x"]}, "server 'one': give it either a command or a url"),
        ({"url": "example.com/mcp"}, "must begin with http"),
        ({"command": "x", "args": "-y z"}, r"Expected `array`, got `str` - at `\$.args`"),
        ({"command": "x", "env": {"A": "${UNSET_IN_TESTS}"}}, "UNSET_IN_TESTS} has no value. Set"),
        ({"command": "x", "env": {"A": "${input:token}"}}, "for an environment variable"),
        ({"command": "x", "envFile": ".env"}, "envFile is not read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(saved, content, reason):
    with pytest.raises(ConfigError, match=rf"mcp\.json.*{reason}"):
        MCP.from_file(saved(content))


def test_one_option_takes_a_command_a_url_or_a_file(saved):
    def names(value):
        return [server.name for server in servers(value)]

    assert names(str(saved(TEXT))) == ["caf_", "docs"]
    assert names(f"uvx mcp-server-time --config {saved(TEXT)}") == ["time"]
    assert names("https://example.com/mcp.json") == ["example"]
    assert names("/bin/cat") == ["cat"]
    with pytest.raises(ConfigError, match=r"typo\.json: No such file"):
        servers("typo.json")


async def test_a_server_from_a_file_runs(saved):
    pytest.importorskip("mcp")
    entry = {"command": sys.executable, "args": [mcp_server.__file__, "filed"], "includeTools": ["who"]}
    [server] = MCP.from_file(saved(entry), approval=True)
    async with server as tools:
        assert (await use(tools, "who")).startswith("filed")
    assert [(tool.name, tool.approval) for tool in tools] == [("who", True)]
