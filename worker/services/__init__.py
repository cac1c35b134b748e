"""The application layer: one module for each use case. Services return typed records and print nothing."""
