"""Memory across runs: facts by key, recall by meaning and keyword, and a scratchpad."""

from treadle.memory.memory import Memory
from treadle.memory.tables import MemoryStoreError, Recollection

__all__ = ["Memory", "MemoryStoreError", "Recollection"]
