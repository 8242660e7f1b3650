"""The studio in the machine's own Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.http.calls import TIMEOUT_S

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOOPBACK_ONLY = "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
PATIENCE_MS = 1000 * TIMEOUT_S


@contextlib.contextmanager
def chromium(loopback_names=None):
    """A browser that reaches only 127.0.0.1, also by the names that match `loopback_names`."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    rules = f"MAP {loopback_names} 127.0.0.1, {LOOPBACK_ONLY}" if loopback_names else LOOPBACK_ONLY
    arguments = [*QUIET, "--no-proxy-server", f"--host-resolver-rules={rules}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@contextlib.contextmanager
def studio(url, width=1280, height=800):
    """The page. On the way out, checks that no script failed and nothing came from another site."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(PATIENCE_MS)
        errors, fetched = [], []
        page.on("pageerror", errors.append)
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        yield page
        assert not errors
        assert all(address.startswith((url, "blob:", "data:")) for address in fetched)


def generate(page, prompt, **fields):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    for label, value in fields.items():
        page.get_by_label(label, exact=True).fill(str(value))
    return submitted(page, "Generate")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def submitted(page, button):
    """Presses a button that makes a job, and returns the job once the page has opened it."""
    with page.expect_response(lambda answer: answer.request.headers.get("idempotency-key")) as sent:
        press(page, button)
    assert sent.value.ok, sent.value.text()
    job = sent.value.json()
    expect(page.locator(f"#{job['id']} a")).to_have_attribute("aria-current", "true")
    return job


def choose_file(page, role, path):
    page.locator(f"[data-role={role}] input[type=file]").set_input_files(path)


def snippet(page, language):
    press(page, f"Copy as {language}")
    expect(page.locator("#snippet-note")).to_be_visible()
    text = page.locator("#snippet-text").text_content()
    page.keyboard.press("Escape")
    return text


def wait_for_playing(page):
    expect(page.locator("#screen video")).to_have_js_property("readyState", 4)
