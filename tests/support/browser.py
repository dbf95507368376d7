"""Headless Chromium. Import the `browser` fixture into a test module to use it."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import TIMEOUT_SECONDS, require_program

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)

COUNT_RED_PIXELS = """video => {
    if (!video.paused || video.seeking || video.readyState < 2) return null;
    const context = new OffscreenCanvas(640, 640).getContext("2d");
    context.drawImage(video, 0, 0);
    const { data } = context.getImageData(0, 0, 640, 640);
    const red = data.filter((value, index) => index % 4 === 0 && value > 170 && data[index + 1] < 80).length;
    return data[3] ? { red, seconds: video.currentTime } : null;
}"""


@pytest.fixture(scope="module")
def browser():
    program = require_program("chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@contextmanager
def open_checked_page(browser, allowed_url_part, width=1366):
    """Yield a blank page.

    Fails on a script error, a Content-Security-Policy violation, horizontal overflow, or a request to a URL
    without `allowed_url_part`.
    """
    errors = []
    with browser.new_page(viewport={"width": width, "height": 768}) as page:
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message))
        page.on("request", lambda request: allowed_url_part in request.url or errors.append(request))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not errors


def wait_for_expression(locator, expression):
    """Return the first truthy value of the JavaScript function `expression` of `locator`'s element."""
    polling = f"""element => new Promise((resolve, reject) => {{
        setTimeout(() => reject(new Error("timed out")), {TIMEOUT_SECONDS * 1000});
        (function poll() {{
            const value = ({expression})(element);
            value ? resolve(value) : setTimeout(poll, 50);
        }})();
    }})"""
    return locator.evaluate(polling)


def read_paused_frame(video):
    """Wait until `video` is paused on a decoded frame. Return its `seconds` and its count of `red` pixels."""
    return wait_for_expression(video, COUNT_RED_PIXELS)
