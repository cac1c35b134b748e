"""The commands: each parses its options, calls a service and prints the result.

Everything below this package is imported lazily, so `--help` loads neither NumPy nor Polars. Typer evaluates the
annotations of a command's parameters at start-up, so these must not name a lazy import.
"""
