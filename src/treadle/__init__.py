"""The agent loop that cannot run away and cannot lose work."""
