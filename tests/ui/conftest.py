from contextlib import suppress

import pytest

from tests.support.browsers import BOTH, launched
from tests.ui.clip_work import prepared  # noqa: F401

_REFUSED = "blocked due to its Cross-Origin-Resource-Policy"  # Firefox reports this success as an error


@pytest.fixture(scope="module", params=BOTH)
def browser(request):
    """A module's server that asks for this fixture gets a new folder for each browser."""
    with launched(request.param) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A script error, a dialog of the browser's own, or a request elsewhere fails the test."""
    from playwright.sync_api import Error

    page, problems = browser.new_page(reduced_motion="reduce"), []
    page.set_default_timeout(240_000)
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: _REFUSED in error.message or problems.append(error))
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or problems.append(sent.url))
    yield page
    found = list(problems)
    with suppress(Error):  # Chromium can hang for good if it is closed in the middle of a navigation
        page.goto("about:blank", timeout=10_000)
    page.close()
    assert found == []
