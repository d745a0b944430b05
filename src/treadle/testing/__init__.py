"""Testing agents with no key and no network."""

from treadle.testing.playback import ReplayMismatch, replay
from treadle.testing.script import Script, call

__all__ = ["ReplayMismatch", "Script", "call", "replay"]
