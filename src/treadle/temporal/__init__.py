"""The same agent on many machines: Temporal queues, retries and waits, and the journal holds the runs."""

from treadle.lazy import extra

with extra("temporal"):
    from treadle.temporal.client import Client
    from treadle.temporal.service import TemporalError
    from treadle.temporal.worker import Worker

__all__ = ["Client", "TemporalError", "Worker"]
