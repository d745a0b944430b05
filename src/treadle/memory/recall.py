"""Finding passages: by keyword, by meaning, and by both at once. Everything here blocks."""

import heapq
import json
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from treadle.core.errors import ConfigError
from treadle.core.text import clean
from treadle.embedder import Embedder
from treadle.lazy import extra
from treadle.memory.store import Store
from treadle.memory.tables import Recollection, Transaction
from treadle.runtime.forks import fork_safe_lock
from treadle.runtime.keys import redact
from treadle.words import keywords

log = logging.getLogger("treadle.memory")


BATCH = 16
CANDIDATES = 30
COMMON = 200
"""A word in this many passages is common, and only its newest matches are read."""
COMBINED = 3
"""How many common words are also looked up together with the rarest."""
KEYWORD_WEIGHT = 0.5
"""What matching every keyword adds to a passage's cosine similarity."""
PROBE = "Which model wrote this vector?"
RETRY_SECONDS = 60.0


class _EmbedderFailed(Exception):
    """There are no vectors for now. Recall goes on by keyword."""


class Recall:
    """Search over a store. Vectors are derived from the text when they are missing, for any embedder."""

    def __init__(self, store: Store, embedder: Embedder | None) -> None:
        self.store = store
        self.embedder = embedder
        self._id = 0  # The embedder's id in the store, or 0 until it is known.
        self._width = 0
        self._retry_at = 0.0
        self._locks = [fork_safe_lock() for _ in range(64)]

    @property
    def by_meaning(self) -> bool:
        return self.embedder is not None and time.monotonic() >= self._retry_at

    def index(self, scope: str, enough: Callable[[], bool] = lambda: False) -> bool:
        """Embed the passages that have no vector, a batch at a time until `enough`. Says if all have one."""
        try:
            while self.by_meaning:
                with self._locks[hash(scope) % len(self._locks)]:  # Concurrent runs would repeat the work.
                    if not self._embed_batch(scope):
                        return True
                if enough():
                    return not self._unembedded(scope)
        except _EmbedderFailed:
            pass
        return False

    def vector(self, query: str) -> Any:
        """The query's vector, after `index`; or `None`, if there is nothing to compare it with."""
        try:
            return self._embed([query])[0] if self._id else None
        except _EmbedderFailed:
            return None

    def search(self, scope: str, query: str, vector: Any, limit: int) -> list[Recollection]:
        """The best passages, the best first."""
        count = max(limit, CANDIDATES)

        def work(sql: Transaction) -> list[Recollection]:
            scores = _best(self._keyword_scores(sql, query, max(limit, COMMON)), count)
            if vector is not None:
                near = self.store.index.nearest(sql, self._id, vector, count, list(scores))
                scores = {id: near.get(id, 0) + KEYWORD_WEIGHT * scores.get(id, 0) for id in near | scores}
            return [
                Recollection(*row, score=score)  # type: ignore[misc]
                for id, score in _best(scores, limit).items()
                if score > 0
                for row in sql(
                    "SELECT i.id, p.text, kind, run, at FROM treadle_passages p"
                    " JOIN treadle_items i ON i.id = p.item WHERE p.id = :id AND p.scope = :scope",
                    id=id,
                )
            ]

        return self.store.run(scope, work, "read")

    def _keyword_scores(self, sql: Transaction, query: str, cap: int) -> dict[int, float]:
        """The share of the query that each passage matches, in which a rare word counts for more.

        BM25 would read every match of every word. This reads at most `cap` of each, however common.
        """
        matching = self.store.index.matching
        matches = {word: set(matching(sql, [word], cap)) for word in keywords(query)}
        weights = {word: 1 / math.log2(1 + max(len(ids), 1)) for word, ids in matches.items()}
        # An older passage still gets credit for a common word where it has the rarer words too.
        rarest = sorted(filter(matches.get, matches), key=lambda w: (len(matches[w]), min(matches[w])))
        together = rarest[:1]
        for word in [word for word in rarest[1:] if len(matches[word]) == cap][:COMBINED]:
            if ids := matching(sql, [*together, word], cap):
                together.append(word)
                for each in together:
                    matches[each].update(ids)
        total = sum(weights.values())
        scores: dict[int, float] = defaultdict(float)
        for word, matched in matches.items():
            for id in matched:
                scores[id] += weights[word] / total
        return scores

    def _embed_batch(self, scope: str) -> bool:
        """Whether there was anything to embed."""
        if not self._id:
            if not self._unembedded(scope):  # An empty scope is not worth loading a model for.
                return False
            self._id = self._identify()
        if not (waiting := self._unembedded(scope)):
            return False
        vectors = self._embed([text for _, text in waiting])

        def work(sql: Transaction) -> None:
            for (passage, _), vector in zip(waiting, vectors, strict=True):
                self.store.index.add_vector(sql, self._id, passage, vector)

        self.store.run(scope, work, "write")
        return True

    def _unembedded(self, scope: str) -> list[tuple[int, str]]:
        """Passages are embedded in order, so those that wait are the ones after the last vector."""
        return self.store.read(
            scope,
            "SELECT id, text FROM treadle_passages WHERE scope = :scope AND id > (SELECT"
            " coalesce(max(passage), 0) FROM treadle_vectors WHERE scope = :scope AND embedder = :embedder)"
            " ORDER BY id LIMIT :limit",
            embedder=self._id,
            limit=BATCH,
        )

    def _identify(self) -> int:
        """The embedder's id, found by its name and its vector of `PROBE`: two lambdas may share a name."""
        probe = self._embed([PROBE])[0].tolist()
        name = str(getattr(self.embedder, "name", None) or getattr(self.embedder, "__name__", ""))

        def find(sql: Transaction) -> int:
            for id, known in sql("SELECT id, probe FROM treadle_embedders WHERE name = :name", name=name):
                if len(known := json.loads(known)) == len(probe) and math.dist(known, probe) < 0.05:
                    return int(id)
            return 0

        def add(sql: Transaction) -> int:
            id = 1 + secrets.randbits(62)
            sql(
                "INSERT INTO treadle_embedders VALUES (:id, :name, :probe)",
                id=id,
                name=name,
                probe=json.dumps(probe),
            )
            return id

        # A read comes first, so that a memory which cannot be written can still be searched.
        return self.store.run("", find, "read") or self.store.run(
            "", lambda sql: find(sql) or add(sql), "write"
        )

    def _embed(self, texts: list[str]) -> Any:
        if self.embedder is None or not self.by_meaning:  # It may have failed while this thread waited.
            raise _EmbedderFailed
        with extra("memory"):
            import numpy as np
        try:
            given = self.embedder([clean(text) for text in texts])
        except ConfigError:
            raise
        except Exception as error:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            log.warning(
                "Recall is by keyword for now, as the embedder failed: %s. Check embedder=, or pass None.",
                redact(repr(error)),
            )
            raise _EmbedderFailed from error
        try:
            vectors = np.array(list(given), dtype="<f4")
        except (TypeError, ValueError):
            vectors = np.empty(0, "<f4")
        self._width = self._width or (vectors.shape[1] if vectors.ndim == 2 else 0)
        if not self._width or vectors.shape != (len(texts), self._width) or not np.isfinite(vectors).all():
            raise ConfigError(
                "The embedder must be a sync function that takes a list of texts and returns, for each, "
                "a vector of finite numbers of one length."
            )
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def _best(scores: dict[int, float], count: int) -> dict[int, float]:
    """The highest scores in order, the newest first among equals."""
    return {id: score for score, id in heapq.nlargest(count, zip(scores.values(), scores, strict=True))}
