"""Histories that an earlier version wrote must replay, or an upgrade would strand the runs in flight.

If this fails, guard the change with `workflow.patched`. Add new histories, and keep the old ones.
"""

import json
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from tests.temporal.kit import kinds
from treadle.temporal.workflow import RUN, Job, RunWorkflow

SAMPLES = sorted((Path(__file__).parents[1] / "samples").glob("workflow-*.json"))
HISTORIES = [WorkflowHistory.from_json(path.stem, json.loads(path.read_text())) for path in SAMPLES]


@pytest.mark.parametrize("history", HISTORIES, ids=lambda history: history.workflow_id)
async def test_a_saved_history_replays(history):
    replayed = await Replayer(workflows=[RunWorkflow]).replay_workflow(history)
    assert replayed.replay_failure is None


def test_the_histories_take_every_way_through_the_workflow():
    endings = {kinds(history)[-1].removeprefix("workflow_execution_") for history in HISTORIES}
    assert endings >= {"completed", "continued_as_new", "canceled", "failed"}
    assert {"timer_fired", "timer_canceled"} <= {kind for history in HISTORIES for kind in kinds(history)}


@workflow.defn(name=RUN, sandboxed=False)
class Changed(RunWorkflow):
    @workflow.run
    async def run(self, job: Job) -> str:
        await workflow.sleep(1)
        return await super().run(job)


async def test_an_unguarded_change_is_noticed():
    with pytest.raises(workflow.NondeterminismError):
        await Replayer(workflows=[Changed]).replay_workflow(HISTORIES[0])
