import json
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.http.browser import generate, studio, wait_for_playing
from tests.service.jobs.helpers import holding

MARKUP = """<img src=x onerror="document.title='run'"><b>it's</b> $(echo red) circle"""


def test_by_keyboard_from_an_example_to_a_clip_with_its_timings(demo):
    with studio(demo.url) as page:
        expect(page.locator("#stages")).to_contain_text("Denoiser \N{MULTIPLICATION SIGN}1")
        expect(page.locator("#dashboard")).to_be_hidden()  # there is no Ray
        expect(page.locator("[name=num_frames]")).to_have_value("17")
        page.locator("#prompt").focus()
        for key in ("Tab", "Enter", "Control+Enter"):
            page.keyboard.press(key)
        wait_for_playing(page)
        expect(page.locator("#title")).to_have_text("a red circle moving left")
        stages = ["queue", "text_encode", "noise", "denoise", "vae_decode", "mux"]
        expect(page.locator("#waterfall th")).to_have_text(stages)
        expect(page.locator(".bar.denoise span")).to_have_count(8)
        starts = [bar.bounding_box()["x"] for bar in page.locator(".bar").all()]
        assert starts == sorted(starts) and starts[0] < starts[-1]
        expect(page.locator("#effective")).to_contain_text("steps_run8")

        job = page.locator("#jobs li").first.get_attribute("id")
        page.reload()
        page.locator(f"#{job} button").click()
        wait_for_playing(page)
        expect(page.locator(f"#{job} img")).to_have_js_property("naturalWidth", 64)


def test_only_valid_settings_are_offered_and_errors_are_words(demo):
    with studio(demo.url) as page:
        expect(page.locator("[name=num_frames]")).to_have_value("17")
        assert page.locator("[name=num_frames] option").all_inner_texts()[:3] == ["1", "5", "9"]
        assert all(int(width) % 16 == 0 for width in page.locator("[name=width] option").all_inner_texts())
        expect(page.locator("[name=audio], [name=true_cfg_scale]")).to_have_count(0)
        page.locator("#picture").set_input_files(Path(__file__).parents[1] / "data/inputs/truncated.jpg")
        expect(page.locator("#picture-name")).to_have_text("truncated.jpg")
        generate(page, "a red circle")
        expect(page.locator("#request-error")).to_contain_text("truncated")


def test_markup_stays_text_on_the_page_and_in_the_curl_command(demo):
    with studio(demo.url) as page:
        expect(page.locator("#drop")).to_be_visible()
        page.locator("#picture").set_input_files(Path(__file__).parents[1] / "data/inputs/reference.png")
        expect(page.locator("#picture-preview")).to_be_visible()
        generate(page, MARKUP, Steps=2, Seed=0)
        wait_for_playing(page)
        expect(page.locator("#title")).to_have_text(MARKUP)
        expect(page.locator(".caption").first).to_have_text(MARKUP)
        expect(page.locator("main b, img[src=x]")).to_have_count(0)
        page.get_by_role("button", name="Copy as curl").click()
        expect(page.locator("#curl-text")).to_contain_text("curl")
        command = page.locator("#curl-text").text_content()
    effective = json.loads(subprocess.check_output(["bash", "-c", f"{command} --noproxy '*' -s"]))[
        "effective"
    ]
    assert [effective[key] for key in ("prompt", "steps_run", "seed", "task")] == [MARKUP, 2, 0, "i2v"]


def test_on_a_phone_watch_the_steps_and_cancel(start_stunts):
    service = start_stunts()
    with holding(service, "step-2"), studio(service.url, width=375, height=700) as page:
        generate(page, "a blue square moving up " + "x" * 200, Steps=1000)
        expect(page.locator("#status")).to_contain_text("of 1000")
        expect(page.locator("#screen img")).to_be_visible()
        expect(page.locator("#queue")).to_have_text("1 queued or running")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        job = page.locator("#jobs li").first.get_attribute("id")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#status")).to_have_text("Cancelled")
    assert service.http.get(f"/v1/videos/{job}").status_code == 404


@pytest.mark.slow
def test_ask_the_vlm_about_a_clip(demo):
    with studio(demo.url) as page:
        page.locator("[name=num_frames]").select_option("5")
        generate(page, "a red circle moving left", Seed=1)
        page.get_by_label("Ask the VLM about it").fill("What colour is the shape? Answer with one word.")
        page.keyboard.press("Enter")
        expect(page.locator("#answer")).to_contain_text("red", ignore_case=True)
