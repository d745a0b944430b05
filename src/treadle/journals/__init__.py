"""Where runs are kept: a SQLite file, a Postgres server, or a JSON Lines export."""

from treadle.journals.journal import Journal
from treadle.journals.tables import RunSummary

__all__ = ["Journal", "RunSummary"]
