from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support import tool


@contextmanager
def open_browser():
    """Headless Chromium that can resolve no host name."""
    chromium = tool("chromium", "chromium-browser", "google-chrome")
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        try:
            yield browser
        finally:
            browser.close()
