"""API keys."""

from playwright.sync_api import expect

from tests.http.browser import generate, studio, wait_for_playing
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


def test_the_studio_asks_for_a_key_and_keeps_it_out_of_the_curl_command(stunts):
    with studio(stunts.url) as page:
        expect(page.get_by_role("alert")).to_have_text("This service needs an API key.")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That API key is not accepted.")
        page.get_by_label("API key").fill("ann")
        page.keyboard.press("Enter")
        generate(page, "a red circle moving left", Steps=2)
        wait_for_playing(page)
        page.get_by_role("button", name="Copy as curl").click()
        expect(page.locator("#curl-text")).to_contain_text("Bearer $REELSERVE_API_KEY")
