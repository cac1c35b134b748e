"""Sparkplug B, binary and JSON, converted to the JSON that the `sparkplug` mapping reads."""
