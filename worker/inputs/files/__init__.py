"""Reads export files into arrays. `reader.read_export` is the entry point.

Nothing is imported here, so that `options` can be imported without Polars or NumPy.
"""
