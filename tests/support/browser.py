"""A fixture for Debian's Chromium, driven by Playwright."""

import shutil

import pytest
lazy from playwright.sync_api import sync_playwright

from tests.support.requirements import require_service


@pytest.fixture(scope="module")  # Playwright's event loop would prevent other modules from running their own
def browser():
    require_service(chromium := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
