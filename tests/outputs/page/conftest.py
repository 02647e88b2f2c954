from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support import documents
from tests.support.browser import open_browser

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser, port):
    """Opens this test's port. The page must raise nothing, and ask for nothing but its status."""
    origin, requests, errors = f"http://127.0.0.1:{port}/", set(), []

    def visit(**options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.set_default_timeout(60_000)
        page.on("request", lambda request: requests.add(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(origin)
        return page

    with ExitStack() as stack:
        yield visit
    assert errors == []
    assert requests <= {origin, f"{origin}status.json"}


@pytest.fixture
def server():
    with documents.Server() as server:
        yield server


@pytest.fixture
def show(server, visit):
    """Opens the page on made-up runs, and waits until it has drawn them."""

    def show(*runs, **options):
        server.status = documents.status(*runs)
        page = visit(**options)
        expect(page.locator("article")).to_have_count(len(runs))
        return page

    return show
