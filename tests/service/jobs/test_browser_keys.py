from playwright.sync_api import expect

from tests.service.browser import generate, studio, wait_for_playing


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
