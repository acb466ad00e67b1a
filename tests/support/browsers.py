"""Debian's Chromium and Firefox, driven by Playwright, and able to reach only this machine."""

import os
import shutil
import socket
from contextlib import contextmanager

import pytest

BOTH = ["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
_PROGRAMS = {"chromium": ("chromium", "REELTRAIN_TEST_BROWSER"), "firefox": ("firefox-esr", "REELTRAIN_TEST_FIREFOX")}
_FIREFOX = {
    "ui.prefersReducedMotion": 1,
    "browser.chrome.site_icons": False,
    "browser.sessionhistory.max_total_viewers": 0,  # Playwright waits for a load event after Back
}


@contextmanager
def launched(name):
    from playwright.sync_api import sync_playwright

    package, variable = _PROGRAMS[name]
    if not (program := os.environ.get(variable) or shutil.which(package)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Install {package}, or set {variable}.")
    with sync_playwright() as playwright, socket.socket() as dead_proxy:
        if name == "chromium":
            flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
            browser = playwright.chromium.launch(executable_path=program, args=flags)
        else:
            dead_proxy.bind(("127.0.0.1", 0))  # it never listens, so every connection is refused
            preferences = _offline(dead_proxy.getsockname()[1]) | _FIREFOX
            # This channel speaks WebDriver BiDi, so it needs no patched Firefox.
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=program, firefox_user_prefs=preferences
            )
        yield browser
        browser.close()


def _offline(port):
    """Sends all but loopback addresses to the proxy, and looks up no name."""
    proxy = {"type": 1, "http": "127.0.0.1", "http_port": port, "ssl": "127.0.0.1", "ssl_port": port}
    proxy |= {"failover_direct": False, "allow_bypass": False}
    others = {"network.dns.disabled": True, "network.trr.mode": 5, "network.connectivity-service.enabled": False}
    return {f"network.proxy.{key}": value for key, value in proxy.items()} | others
