"""Observes each consumer group from outside, so that a stall is detected whichever worker owns the partition."""
