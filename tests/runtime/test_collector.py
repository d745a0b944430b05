import asyncio
import gc

import pytest

from treadle import Agent, Provider, Reply, collector
from treadle.collector import MANY_OBJECTS


@pytest.fixture(autouse=True)
def collector_as_it_was():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
    gc.enable()
    gc.unfreeze()


@pytest.mark.parametrize("collecting", [True, False])
def test_a_failed_import_leaves_the_collector_as_the_program_set_it(collecting):
    gc.enable() if collecting else gc.disable()
    with pytest.raises(ImportError), collector.paused():
        import a_package_that_is_not_there  # noqa: F401
    assert gc.isenabled() == collecting


def test_what_the_program_froze_stays_frozen():
    gc.freeze()
    with collector.paused():
        made = [[] for _ in range(2 * MANY_OBJECTS)]
    assert gc.get_freeze_count() > 0
    assert any(each is made for each in gc.get_objects())


def test_garbage_from_an_import_is_still_collected():
    with collector.paused():
        made = [[] for _ in range(2 * MANY_OBJECTS)]
        for each in made:
            each.append(each)
    del made, each
    assert gc.collect() >= 2 * MANY_OBJECTS


class Gate(Provider):
    """Answers once `runs` requests wait, and notes the collector's threshold at that moment."""

    def __init__(self, runs):
        self.barrier, self.seen = asyncio.Barrier(runs), None

    async def reply(self, request, emit=None):
        await self.barrier.wait()
        self.seen = self.seen or gc.get_threshold()
        return Reply("Done.")


@pytest.mark.skipif(gc.get_threshold()[2] != collector.USUAL, reason="This Python has no third threshold.")
@pytest.mark.parametrize(
    ("runs", "own", "meanwhile"),
    [(20, collector.USUAL, collector.RARE), (19, collector.USUAL, collector.USUAL), (20, 50, 50)],
)
async def test_full_collections_are_rare_only_while_many_runs_are_live(monkeypatch, runs, own, meanwhile):
    monkeypatch.setattr(collector, "MANY_RUNS", 20)
    monkeypatch.setattr(collector.live_runs, "_runs", set())  # Other tests leave runs that never end.
    gc.set_threshold(900, 12, own)
    agent = Agent(model := Gate(runs))
    await asyncio.gather(*(agent.run("Wait.") for _ in range(runs)))
    assert (model.seen, gc.get_threshold()) == ((900, 12, meanwhile), (900, 12, own))
