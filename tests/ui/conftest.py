import pytest


@pytest.fixture
def page(browser):
    """It says yes to each question, kept in `asked`. A script error, or a request elsewhere, fails the test."""
    page, problems = browser.new_page(reduced_motion="reduce"), []
    page.asked = []
    page.set_default_timeout(240_000)
    page.on("dialog", lambda dialog: (page.asked.append(dialog.message), dialog.accept()))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or problems.append(sent.url))
    yield page
    page.close()
    assert problems == []
