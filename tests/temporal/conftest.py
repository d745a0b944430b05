import asyncio
import os
import uuid
from contextlib import asynccontextmanager, suppress

import pytest

from tests.servers import postgres, postgres_server  # noqa: F401
from tests.temporal.servers import TemporalServer, environment
from treadle import Journal


@pytest.fixture(scope="session")
def temporal():
    with TemporalServer() as server:
        yield server


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)


class Fleet:
    """A queue and a Postgres journal of one test's own, with workers in its event loop."""

    def __init__(self, address, journal):
        self.address, self.queue, self.journal = address, f"test-{uuid.uuid4().hex}", journal

    def _place(self, options):
        return {"address": self.address, "queue": self.queue, "journal": self.journal} | options

    def client(self, agent=None, **options):
        from treadle.temporal import Client

        return Client(agent, **self._place(options))

    @asynccontextmanager
    async def worker(self, agent, **options):
        from treadle.temporal import Worker

        task = asyncio.create_task(Worker(agent, **self._place(options)).run())
        try:
            yield task
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def workflow(self, id):
        from temporalio.client import Client

        return (await Client.connect(self.address)).get_workflow_handle(f"{self.queue}/{id}")


@pytest.fixture
async def fleet(temporal, postgres):  # noqa: F811
    async with Journal(postgres) as journal:
        yield Fleet(temporal.address, journal)
