"""The one loop. `next_move` decides, `perform` touches the world, and the log remembers."""

from __future__ import annotations

from typing import assert_never

from treadle.core.errors import LimitReached, ModelError
from treadle.core.events import Ended
from treadle.core.moves import Act, Close, Conclude, Move, Nudge, Review, Think, Wait, next_move
from treadle.engine.act import act
from treadle.engine.lane import Lane
from treadle.engine.review import between_steps, close, conclude, nudge, review
from treadle.engine.think import think


async def drive(lane: Lane) -> None:
    try:
        while (move := next_move(lane.state)) is not None:
            try:
                await perform(move, lane)
            except LimitReached as limit:
                close(lane, limit.reason)
            except ModelError:
                if not lane.state.limited:
                    raise
                close(lane, lane.state.limited.reason)  # No closing turn to be had: a digest will do.
    finally:
        lane.close()


async def perform(move: Move, lane: Lane) -> None:
    match move:
        case Think():
            with lane.deadline():
                if not (lane.state.between and await between_steps(lane)):
                    await think(lane)
        case Act():
            with lane.deadline():
                await act(lane, move.calls)
        case Review():
            with lane.deadline():
                await review(lane)
        case Conclude():
            with lane.deadline():
                await conclude(lane)
        case Nudge():
            nudge(lane)
        case Close():
            close(lane, move.reason)
        case Wait():
            lane.record(Ended("paused"))
        case _:
            assert_never(move)
