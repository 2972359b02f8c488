"""The fixtures of the console's tests."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support.browser import Console
from support.console_models import write_models
from support.server import serve

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_models(tmp_path_factory.mktemp("models"))) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def console(browser):
    """Whatever the test looked at, it fails on a script's error, a breach of the CSP or a request to elsewhere."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        console = Console(context.new_page())
        yield console
    assert console.faults == []
    assert [url for url in console.urls if not url.startswith((console.base, "blob:"))] == []
