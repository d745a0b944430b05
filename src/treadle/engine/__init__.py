"""The one loop, and the moves that it performs."""
