"""`treadle serve` in processes of its own, which are stopped and killed."""

import asyncio
import re
import signal
import socket
import subprocess
from contextlib import AsyncExitStack, suppress

import httpx
import pytest

from benchmarks import failover
from tests.cli.conftest import cli  # noqa: F401
from tests.cli.kit import call
from tests.serve import desk as module
from tests.serve.kit import TOKEN, Client, data, stored
from tests.servers import postgres, postgres_server  # noqa: F401
from tests.temporal.kit import until

DESK = "--agent", f"{module.__file__}:agent"
USERS = "--authenticate", f"{module.__file__}:by_header", "--deps", f"{module.__file__}:deps"


@pytest.fixture
async def launch(cli):  # noqa: F811
    """`await launch(*flags)` gives a client, whose `process` is the server."""
    async with AsyncExitStack() as stack:

        async def launch(*flags, token=TOKEN, user=None, **options):
            process = cli.start("serve", "--port", 0, *flags, env={"TREADLE_TOKEN": token}, **options)
            stack.callback(process.communicate)
            stack.callback(process.kill)

            def printed(pattern):
                return next(found[1] for line in process.stderr if (found := re.search(pattern, line)))

            url = await asyncio.to_thread(printed, r"Serving .* at (\S+)")
            user = user or token or await asyncio.to_thread(printed, r"Token: (\S+)")
            client = await stack.enter_async_context(Client(url, user))
            client.process = process
            return client

        launch.cli = cli
        yield launch


def began(launch, name):
    path = launch.cli.folder / f"{name}.began"
    return len(path.read_text().split()) if path.exists() else 0


async def test_one_command_serves_on_loopback_with_a_token_and_the_shell_can_approve(launch):
    shell = launch.cli
    shell.script(call("write_file", path="a.txt", content="Hi."), "Written.")
    client = await launch("--steps", 7, token=None)
    assert client.url.startswith("http://127.0.0.1:") and len(client.token) >= 32
    run = await client.run("Write it.")
    assert (run["status"], run["limits"]["steps"], run["limits"]["usd"]) == ("paused", 7, 1)
    printed = shell.json("resume", run["id"], "--approve", run["pending"][0]["id"])
    assert [each["path"] for each in printed.pop("changed")] == ["a.txt"]  # Only the command reports files.
    assert printed["output"] == "Written." and printed.items() <= (await client.wait(run["id"])).items()
    client.process.send_signal(signal.SIGINT)
    shell.finish(client.process)


async def test_a_run_of_another_folder_is_shown_and_not_driven(launch):
    shell = launch.cli
    shell.script(call("write_file", path="a.txt", content="Hi."), "Written.")
    run = shell.json("run", "Write it.", code=4)
    (other := shell.folder / "other").mkdir()
    client = await launch(cwd=other)
    assert (await client.wait(run["id"]))["pending"] == run["pending"]
    refused = await client.post(f"/runs/{run['id']}/resume", json={"approve": run["pending"][0]["id"]})
    assert refused.status_code == 409 and "treadle resume" in refused.text


async def test_after_a_kill_a_new_server_goes_on_with_the_users_deps(launch):
    first = await launch(*DESK, *USERS, user="ann")
    id = await first.start("wait a")
    before = stored(await first.until(id, "call_started"))
    await until(lambda: began(launch, "a"))
    first.process.kill()
    second = await launch(*DESK, *USERS, user="ann")
    await until(lambda: began(launch, "a") == 2)  # With no request.
    launch.cli.write("a", "")
    after = stored(await second.events(id, before[-1]["seq"]))
    assert before + after == await second.events(id)
    assert after[-1]["text"] == "Result: waited for deps of ann"


async def test_on_sigterm_a_call_finishes_streams_end_and_another_server_goes_on(launch):
    first, second = await launch(*DESK), await launch(*DESK)
    id = await first.start("wait a")
    reading = asyncio.ensure_future(first.events(id))
    request = {"messages": [{"role": "user", "content": "wait b"}], "stream": True}
    chat = asyncio.ensure_future(first.post("/v1/chat/completions", json=request))
    watching = asyncio.ensure_future(second.events(id))
    await until(lambda: began(launch, "a") and began(launch, "b"))
    first.process.terminate()

    async def refuses():
        with suppress(httpx.TransportError):
            return (await first.get("/healthz")).status_code == 503
        return True

    await until(refuses)
    second.process.send_signal(signal.SIGSTOP)  # Or the first might follow it to the end.
    for name in "ab":
        launch.cli.write(name, "")
    assert (await reading)[-1]["type"] == "call_ended"
    assert "stopping" in data(await chat)[-1]["error"]["message"]
    await asyncio.to_thread(launch.cli.finish, first.process)
    second.process.send_signal(signal.SIGCONT)
    events = stored(await watching)
    assert events == await second.events(id) and events[-1]["status"] == "done" and began(launch, "a") == 1


async def test_a_call_that_outlasts_the_grace_does_not_hold_the_server(launch):
    client = await launch(*DESK, "--grace", 0)
    id = await client.start("wait a")
    await until(lambda: began(launch, "a"))
    client.process.terminate()
    await asyncio.to_thread(launch.cli.finish, client.process, seconds=20)
    assert launch.cli.json("show", id)["status"] == "running"


@pytest.mark.parametrize("how", ["end of input", "signal"])
def test_stdio_ends_when_its_client_does(cli, how):  # noqa: F811
    process = cli.start("serve", "--stdio", *DESK, stdin=subprocess.PIPE)
    print('\ufeff\r\n{"jsonrpc": "2.0", "id": 1, "method": "ping"}\r', file=process.stdin, flush=True)
    assert '"id":1' in process.stdout.readline()
    if how == "signal":
        process.terminate()
        process.wait(30)
    assert cli.finish(process).stdout == ""


CAPS = """
from treadle import Budget, Journal

journal = Journal("caps.db")

def cap(user):
    return Budget(tokens=1, journal=journal, key=user) if user == "ann" else None
"""


async def test_the_budget_flag_caps_the_users_that_it_gives_a_budget(launch):
    launch.cli.write("caps.py", CAPS)
    ann = await launch(*DESK, *USERS, "--budget", "caps:cap", "--journal", "caps.db", token="", user="ann")
    capped = await ann.run("Hello.")
    assert (capped["status"], capped["reason"]) == ("limit", "tokens")
    async with Client(ann.url, "bob") as bob:
        assert (await bob.run("Hello."))["status"] == "done"


def test_wrong_flags_are_explained(cli):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("serve", *DESK, "--port", taken.getsockname()[1], code=2).stderr
    assert "--agent" in cli("serve", "--temporal", code=2).stderr
    assert "needs a price" in cli("serve", *DESK, "--usd", 1, code=2).stderr


async def test_two_servers_on_postgres_are_killed_in_turn_under_load(postgres, tmp_path):  # noqa: F811
    result = await failover.measure(postgres, tmp_path, clients=10, kills=2)
    assert result.faults == [] and result.recovered > 0 and result.reconnects > 0
