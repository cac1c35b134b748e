from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.deployment", "tests.support.databases", "tests.support.browser"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of public data sets and test vectors beside the checkout. Skips the test if it is absent."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip(f"requires the data directory {directory}")
    return directory
