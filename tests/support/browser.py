"""Opens a page in a real browser, which has no network."""

import contextlib
import shutil
from pathlib import Path

import pytest

PROGRAM = shutil.which("chromium-headless-shell") or shutil.which("chromium")

_ROWS = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Page:
    def __init__(self, tab):
        self.tab = tab  # playwright's page, to click and type in

    def settle(self):
        """Waits until the charts on the screen are drawn."""
        self.tab.evaluate(_FRAMES)
        self.tab.wait_for_selector("body:not([aria-busy=true])", state="attached")

    def text(self, selector="body"):
        """What a reader can see, also by scrolling."""
        return self.tab.inner_text(selector)

    def rows(self, selector="table"):
        """The visible rows of those tables, without their headers, as lists of texts."""
        return self.tab.locator(selector).locator("tbody tr:visible").evaluate_all(_ROWS)


@contextlib.contextmanager
def opened(path, width=1280, height=900):
    """Fails on leaving if the page has logged an error, opened a dialog or asked for a file."""
    if PROGRAM is None:
        pytest.skip("it needs a browser: apt-get install chromium-headless-shell")
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright
    address, faults = Path(path).absolute().as_uri(), []

    def on_request(request):
        if request.url != address and not request.url.startswith("data:"):
            faults.append(f"a request for {request.url}")

    def on_dialog(dialog):
        faults.append(f"a dialog: {dialog.message}")
        dialog.dismiss()

    with sync_playwright() as playwright:
        no_hosts = "--host-resolver-rules=MAP * ~NOTFOUND"
        browser = playwright.chromium.launch(executable_path=PROGRAM, args=[no_hosts])
        tab = browser.new_page(viewport={"width": width, "height": height}, offline=True)
        tab.on("request", on_request)
        tab.on("dialog", on_dialog)
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("console", lambda line: line.type == "error" and faults.append(line.text))
        try:
            tab.goto(address)
            page = Page(tab)
            page.settle()
            yield page
        finally:
            browser.close()
            assert not faults, faults
