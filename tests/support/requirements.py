"""Handling of tests that depend on an external service or program."""

import os

import pytest


def require_service(is_available, description):
    """Skip the calling test unless `is_available`. With `CI` set, fail it instead: CI must run every test."""
    if is_available:
        return
    if os.environ.get("CI"):
        pytest.fail(f"requires {description}")
    pytest.skip(f"requires {description}")
