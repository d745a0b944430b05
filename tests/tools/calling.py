import asyncio
import time

import psutil

from treadle.runtime.threads import call


async def use(tools, name, /, **arguments):
    """Call a tool as the loop would, but let its error through."""
    [tool] = [tool for tool in tools if tool.name == name]
    return await call(tool.function, **(tool.validate(arguments) if tool.validate else arguments))


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        await asyncio.sleep(0.02)
    return value


def gone(*pids):
    def running(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(running, pids))
