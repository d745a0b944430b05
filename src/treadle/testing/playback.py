from treadle.core.errors import TreadleError


class ReplayMismatch(TreadleError, AssertionError):
    """Today's agent made another request than the recorded one."""


replay = None
