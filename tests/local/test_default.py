"""The default model itself: 6.2 GB to download, minutes of work. Run with: pytest -m slow tests/local"""

import pytest

from examples.local_model import TASK, calc, lookup
from treadle import Agent, Limits


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_it_reaches_109_by_calling_both_tools(capfd):
    run = await Agent("local", tools=[lookup, calc], limits=Limits(steps=5, seconds=None)).run(TASK)
    results = [(message.name, message.text) for message in run.messages if message.role == "tool"]
    assert results == [("lookup", "9"), ("calc", "109")]
    assert (run.status, run.usage.usd) == ("done", 0)
    assert "109" in run.output
    assert capfd.readouterr().out == ""
