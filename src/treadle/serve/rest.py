"""The routes under /runs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from treadle.core.events import Delta, Status
from treadle.observe.plain import as_json, summary_as_json
from treadle.ports.limits import DEFAULTS
from treadle.serve.errors import Refused
from treadle.serve.runs import Runs, UserRuns
from treadle.serve.sse import EventStream

router = APIRouter(prefix="/runs", tags=["runs"])

Numbers = Annotated[
    dict[str, Any] | None,
    Field(description="steps, seconds, tokens or usd. Each is cut down to the agent's own."),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt "deny" must not pass for a plain resume.


class Start(Body):
    task: str
    id: str | None = None
    meta: dict[str, Any] | None = None
    limits: Numbers = None


class Resume(Body):
    approve: list[str] | str | None = None
    deny: list[str] | dict[str, str] | str | None = None
    edit: dict[str, dict[str, Any]] | None = None
    results: dict[str, Any] | None = None
    say: str | None = None
    limits: Numbers = None


class Fork(Body):
    step: Annotated[int, Field(ge=0, strict=True)]
    say: str | None = None


@router.post("", status_code=202)
async def start(body: Start, runs: UserRuns) -> Response:
    """Start a run. The same id and task start nothing new."""
    return _json({"id": await runs.start(body.task, id=body.id, meta=body.meta, limits=body.limits)}, 202)


@router.get("")
async def page(
    runs: UserRuns,
    status: Status | None = None,
    q: Annotated[str, Query(max_length=200, description="Words in the id or the first task.")] = "",
    limit: Annotated[int, Query(ge=1, le=1_000)] = 50,
    before: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
) -> Response:
    """A page of runs, newest first."""
    found, following = await runs.page(status, q, limit, before)
    return _json({"runs": [*map(summary_as_json, found)], "next": following})


@router.get("/{id}")
async def get(id: str, runs: UserRuns) -> Response:
    """A run, with its transcript. `seq` is that of its last event."""
    return await _described(runs, id)


@router.get("/{id}/events", response_class=EventStream, status_code=200)
async def events(
    id: str,
    runs: UserRuns,
    after: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**62)] = None,
) -> Response:
    """The events after `Last-Event-ID` or `after`, until the run stops. Only stored ones have an id."""
    await runs.stored(id)
    return EventStream(_frames(runs, id, after if last_event_id is None else last_event_id), _farewell)


@router.post("/{id}/resume", status_code=202)
async def resume(id: str, runs: UserRuns, body: Resume | None = None) -> Response:
    """Decide calls, add a message or raise limits, and go on. It answers once that is stored."""
    await runs.resume(id, **{name: value for name, value in body or () if value is not None})
    return await _described(runs, id, 202)


@router.post("/{id}/fork", status_code=202)
async def fork(id: str, body: Fork, runs: UserRuns) -> Response:
    """Go on from the end of a step, in a copy."""
    return _json({"id": await runs.fork(id, body.step, body.say)}, 202)


@router.post("/{id}/cancel")
async def cancel(id: str, runs: UserRuns) -> Response:
    """Stop a run. It can be resumed."""
    await runs.cancel(id)
    return await _described(runs, id)


@router.delete("/{id}", status_code=204)
async def delete(id: str, runs: UserRuns) -> Response:
    """Delete a run for good. A live one must be cancelled first."""
    await runs.delete(id)
    return Response(status_code=204)


async def _described(runs: Runs, id: str, status: int = 200) -> Response:
    run = await runs.get(id)
    most = {name: getattr(runs.agent.limits, name) for name in DEFAULTS}
    more = {"meta": run.meta, "seq": len(run.events), "limits": run._state.limits, "max_limits": most}
    return _json(as_json(run) | more, status)


async def _frames(runs: Runs, id: str, after: int) -> AsyncGenerator[bytes]:
    async with aclosing(runs.follow(id, after)) as events:
        async for event in events:
            number = "" if isinstance(event, Delta) else f"id: {event.seq}\n"
            yield f"{number}event: {event.type}\ndata: {runs.shown(event).to_json()}\n\n".encode()


def _farewell(refused: Refused) -> bytes:
    """A comment, as every event is the run's. A stream that ends without `ended` is to be opened again."""
    return f": {' '.join(str(refused).split())}\n\n".encode()


def _json(data: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(data), status, media_type="application/json")
