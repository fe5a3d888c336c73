"""Makes reports, and opens them in Chromium."""

import base64
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from ranktide.orchestrator.cli.report import write_report
from ranktide.orchestrator.report.starts import read_starts
from ranktide.orchestrator.resume import lease

STORED = Path(__file__).parent / "fixtures" / "version-1"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def report(root, name="report.html"):
    write_report(root, root / name, None)
    return root / name


def starts_of(root, live=False):
    newest = lease.newest(root)
    return read_starts(root, newest.start if newest else 0, live)


def stored_run(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "stored"))


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        missing = "needs chromium on PATH (Debian's package of that name)"
        assert os.environ.get("RANKTIDE_TESTBED") != "1", missing
        pytest.skip(missing)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, path):
    """The page, offline. It must fetch nothing, complain of nothing, and show every image."""
    troubles = []
    with browser.new_context(offline=True, viewport={"width": 1100, "height": 900}) as context:
        page = context.new_page()
        page.on("console", lambda message: troubles.append(message.text))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: troubles.append(request.url))
        page.goto(path.as_uri())
        assert [text for text in troubles if not text.startswith("data:")] == [path.as_uri()]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        yield page


def table(page, section):
    """The text of each cell, below the headings."""
    rows = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(f"{section} tr:has(td)").evaluate_all(rows)


def svg_of(image):
    return base64.b64decode(image.get_attribute("src").partition(",")[2]).decode()
