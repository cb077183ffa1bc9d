"""Headless Chromium, and a page that may neither log an error nor reach another host."""

import os
import shutil

import pytest

from tests import needs

_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


def _is_unexpected_log(line):
    """Returns True for errors and warnings, except of failed requests, which can be expected."""
    return line.type in ("error", "warning") and "Failed to load resource" not in line.text


@pytest.fixture(scope="package")
def browser():
    needs.modules("playwright")
    from playwright.sync_api import expect, sync_playwright

    program = os.environ.get("TINSMITH_CHROMIUM") or shutil.which("chromium")
    if not program:
        needs.lacking("needs chromium on PATH, or a browser of its kind in TINSMITH_CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    problems = []
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: _is_unexpected_log(line) and problems.append(line.text))
        page.on(
            "request",
            lambda each: each.url.startswith("http://127.0.0.1:") or problems.append(each.url),
        )
        yield page
    assert problems == []
