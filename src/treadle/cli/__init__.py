"""The `treadle` command. What is slow to import waits until a command needs it, so that --help is quick."""

import inspect
import logging
import signal
from collections.abc import Sequence

from cyclopts import CycloptsError, UnusedCliTokensError

from treadle.cli import screen
from treadle.cli.app import app
from treadle.cli.outcome import FAILED, INTERRUPTED, WRONG_USAGE
from treadle.cli.secrets import masked
from treadle.core.errors import ConfigError, RunNotFound, TreadleError
from treadle.runtime.threads import run_sync


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code. Only a bug gets a traceback."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    logging.lastResort = screen.Warnings(logging.WARNING)
    try:
        command, bound, _ = app.parse_args(words, print_error=False, exit_on_error=False)
        code = command(*bound.args, **bound.kwargs)
        return (run_sync(code) if inspect.iscoroutine(code) else code) or 0
    except CycloptsError as error:
        advice = " Put quotes around text that has spaces." * isinstance(error, UnusedCliTokensError)
        screen.error(
            f"{masked(str(error))}{advice} See: {' '.join(['treadle', *(error.command_chain or ())])} --help"
        )
        return WRONG_USAGE
    except (TreadleError, OSError) as error:
        screen.error(str(error))
        return WRONG_USAGE if isinstance(error, ConfigError | RunNotFound) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
