"""Replay of past readings through the scoring step, and evaluation of the result."""
