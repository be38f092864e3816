"""Headless Chromium, for the dashboard's tests."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect, sync_playwright

ATTACK = '<script>window.pwned = 1</script><img src=x onerror="window.pwned = 1">'
PHONE = {"width": 390, "height": 700}
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def in_browser(visit):
    """In a thread of its own, since Playwright leaves an event loop running in the one it uses."""

    def browse():
        names = ("chromium", "chromium-browser", "google-chrome")
        program = next(filter(None, map(shutil.which, names)), None)
        assert program, f"these tests need one of {names} on PATH"
        with (
            sync_playwright() as tool,
            tool.chromium.launch(executable_path=program, args=_QUIET) as browser,
        ):
            page, troubles, fetched = browser.new_page(), [], []
            page.on("pageerror", lambda error: troubles.append(error.stack))
            page.on("request", lambda request: fetched.append(request.url))
            expect.set_options(timeout=30_000)
            try:
                visit(page)
            finally:
                assert troubles == []
        return fetched

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(browse).result()


def chart(page, title):
    return page.get_by_label(title, exact=True).filter(visible=True)


def has_no_markup(page):
    """Nothing of `ATTACK` has become an element."""
    return not page.locator("main script, main img").count() and not page.evaluate("window.pwned")
