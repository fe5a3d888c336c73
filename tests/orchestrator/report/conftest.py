import pytest
from report_rig import chromium


@pytest.fixture(scope="module")
def browser():
    """Not for the session, since Playwright keeps an event loop running in this thread."""
    with chromium() as browser:
        yield browser
