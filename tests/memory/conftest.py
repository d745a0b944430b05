import re

import pytest

from tests.servers import postgres, postgres_server, with_pgvector  # noqa: F401
from treadle.memory import Memory

TOPICS = ["cat kitten feline", "car automobile sedan", "invoice bill payment", "doctor physician clinic"]


def topical(texts):
    """A small embedder that knows a few synonyms."""
    return [
        [0.01, *(len(set(topic.split()) & set(re.findall(r"\w+", text.lower()))) for topic in TOPICS)]
        for text in texts
    ]


def texts(hits):
    return [hit.text for hit in hits]


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "memory.db"
    return with_pgvector(request.getfixturevalue("postgres"))


@pytest.fixture
def opened():
    """Opens memories, by keyword only unless told otherwise, and closes them afterwards."""
    memories = []

    def open_memory(location, **settings):
        memories.append(Memory(location, **{"embedder": None} | settings))
        return memories[-1]

    yield open_memory
    for memory in memories:
        memory.close()


@pytest.fixture
def memory(opened, location):
    return opened(location)
