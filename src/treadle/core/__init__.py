"""Data and decisions: messages, events, folds and the next move. Nothing here does I/O."""
