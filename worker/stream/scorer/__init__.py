"""The scorer agent: its partitions, their assets and state, and its transaction."""
