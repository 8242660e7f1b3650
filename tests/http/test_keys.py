"""API keys."""

from playwright.sync_api import expect

from tests.http.browser import generate, press, snippet, studio, wait_for_playing
from tests.http.calls import SMALL, completed, make_clip, submit


def test_a_key_sees_only_its_own(stunts):
    job, clip = completed(stunts, submit(stunts)), make_clip(stunts, **SMALL)
    bob, nobody = {"Authorization": "Bearer bob"}, {"Authorization": ""}
    for path in (
        f"/v1/videos/{job['id']}",
        f"/v1/videos/{job['id']}/events",
        job["video_url"],
        clip["video_url"],
    ):
        codes = [stunts.http.get(path, headers=headers).status_code for headers in ({}, bob, nobody)]
        assert codes == [200, 404, 401], path
    assert stunts.http.delete(f"/v1/videos/{job['id']}", headers=bob).status_code == 404
    assert stunts.http.get("/v1/videos", headers=bob).json()["data"] == []
    assert stunts.http.get("/health", headers=nobody).json()["api_keys"] is True
    for path, operations in stunts.http.get("/openapi.json", headers=nobody).json()["paths"].items():
        for method in operations if path.startswith("/v1") else ():
            assert stunts.http.request(method, path, headers=nobody).status_code == 401, path


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_the_studio_asks_for_a_key_keeps_it_out_of_commands_and_is_empty_for_another(stunts):
    with studio(stunts.url) as page:
        expect(page.get_by_role("alert")).to_have_text("This service needs an API key.")
        enter_key(page, "\N{LEFT DOUBLE QUOTATION MARK}ann\N{RIGHT DOUBLE QUOTATION MARK}")
        expect(page.locator("#key-error")).to_contain_text("curly quotes")
        page.reload()
        enter_key(page, "wrong")
        expect(page.get_by_role("alert")).to_have_text("That API key is not accepted.")
        enter_key(page, "ann")
        generate(page, "a red circle moving left", Steps=2)
        wait_for_playing(page)
        assert "Bearer $REELSERVE_API_KEY" in snippet(page, "curl")
        anns_link = page.url
        press(page, "Change key")
        enter_key(page, "bob")
        expect(page.locator("#queue")).to_have_text("none yet")
        expect(page.locator("#prompt")).to_have_value("")
        assert "red circle moving left" not in page.locator("#output").text_content()
        page.goto(anns_link)
        expect(page.locator("#status")).to_contain_text("no such result")
