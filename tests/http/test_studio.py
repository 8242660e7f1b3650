import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.http.browser import choose_file, generate, press, snippet, studio, submitted, wait_for_playing
from tests.http.calls import completed, download, submit, until
from tests.manual import ROOT
from tests.service.jobs.helpers import holding, notes

MARKUP = """<img src=x onerror="document.title='run'"><b>it's</b> $(echo red) \\n `x`\n\u732b \u202e circle"""
INPUTS = ROOT / "tests/data/inputs"


def saved_by(command, folder):
    """The one file that the command writes."""
    folder.mkdir()
    subprocess.run(
        command, cwd=folder, check=True, env=os.environ | {"no_proxy": "*", "PYTHONPATH": str(ROOT)}
    )
    (path,) = folder.iterdir()
    return path.read_bytes()


def test_by_keyboard_from_an_example_to_a_clip_with_its_timings(demo):
    with studio(demo.url) as page:
        expect(page.locator("#stages")).to_contain_text("Denoiser \N{MULTIPLICATION SIGN}1")
        expect(page.locator("#dashboard")).to_be_hidden()  # there is no Ray
        expect(page.locator("#summary")).to_contain_text("17 frames")
        page.locator("#prompt").focus()
        for key in ("Tab", "Enter", "Control+Enter"):
            page.keyboard.press(key)
        wait_for_playing(page)
        expect(page.locator("#title")).to_have_text("a red circle moving left")
        stages = ["queue", "text_encode", "noise", "denoise", "vae_decode", "mux"]
        expect(page.locator("#waterfall th")).to_have_text(stages)
        expect(page.locator(".bar .denoise")).to_have_count(8)
        starts = [bar.bounding_box()["x"] for bar in page.locator(".bar").all()]
        assert starts == sorted(starts) and starts[0] < starts[-1]
        expect(page.locator("#effective")).to_contain_text("steps_run8")

        job = page.locator("#jobs li").first.get_attribute("id")
        page.reload()
        wait_for_playing(page)
        expect(page.locator(f"#{job} img")).to_have_js_property("naturalWidth", 64)

        page.once("dialog", lambda question: question.dismiss())
        press(page, "Delete")
        assert demo.http.get(f"/v1/videos/{job}").status_code == 200
        page.once("dialog", lambda question: question.accept())
        press(page, "Delete")
        expect(page.locator("#status")).to_have_text("Deleted")
        expect(page.locator("#jobs a:focus, #prompt:focus")).to_have_count(1)


def test_only_valid_settings_are_offered_and_errors_are_words(demo):
    with studio(demo.url) as page:
        page.locator("[name=proportions]").select_option("9:16")
        page.get_by_label("Seconds", exact=True).fill("1")
        expect(page.locator("#summary")).to_contain_text("48\N{MULTIPLICATION SIGN}80, 9 frames")
        expect(page.locator("[name=audio], [name=true_cfg_scale], [data-role=last_image]")).to_have_count(0)
        page.locator("#summary").click()
        page.get_by_label("Width").fill("40")
        expect(page.locator("[name=width]:invalid")).to_have_count(1)
        choose_file(page, "image", INPUTS / "truncated.jpg")
        expect(page.locator("#input-error")).to_contain_text("truncated.jpg: the image is truncated")
        choose_file(page, "image", {"name": "notes.png", "mimeType": "image/png", "buffer": b"some notes"})
        expect(page.locator("#input-error")).to_contain_text("notes.png: the file is not an image")
        expect(page.locator("#slots img")).to_have_count(0)


def test_markup_stays_text_and_the_copied_code_saves_that_very_clip(demo, tmp_path):
    with studio(demo.url) as page:
        choose_file(page, "image", INPUTS / "still.heic")
        job = generate(page, MARKUP, Steps=2)
        wait_for_playing(page)
        expect(page.locator("#title")).to_have_text(MARKUP)
        expect(page.locator(".caption").first).to_have_text(MARKUP)
        expect(page.locator("#output b, img[src=x]")).to_have_count(0)
        page.get_by_label("Prompt", exact=True).fill("")
        curl, python = snippet(page, "curl"), snippet(page, "Python")
    assert (job["prompt"], job["settings"]["task"]) == (MARKUP, "i2v")
    assert "\u202e" not in curl + python  # it would show the rest of the line backwards
    assert saved_by(["sh", "-c", curl], tmp_path / "curl") == download(demo, job)
    assert saved_by([sys.executable, "-c", python], tmp_path / "python") == download(demo, job)


def test_on_a_phone_watch_the_queue_and_cancel(start_stunts):
    service = start_stunts()
    with studio(service.url, width=375, height=700) as page, holding(service, "step-2"):
        with holding(service, "step-0"):
            job = generate(page, "a blue square moving up " + "x" * 200, Steps=1000)
            until(lambda: notes(service, "step-0"))
            urgent = submit(service, priority="high", steps=3)
            expect(page.locator(f"#{urgent['id']}")).to_contain_text("Queued · place 1")
        expect(page.locator("#status")).to_contain_text("Paused for another request at step 1 of 1000")
        expect(page.locator("#status")).to_contain_text("left")
        expect(page.locator("#screen img")).to_be_visible()
        expect(page.locator("#warnings li")).to_be_in_viewport()
        expect(page.locator("#queue")).to_have_text("2 queued or running")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

        page.get_by_role("link", name="Stages").click()
        expect(page.locator("#loads .backlog :is(th, td)")).to_contain_text(["Denoiser", "1", "1", "1"])
        expect(page.locator("#advice")).to_contain_text("Denoiser has the longest backlog")
        expect(page.locator("#timeline tr").first.locator(".paused")).to_have_count(1)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.locator("#timeline a").first.click()
        press(page, "Cancel")
        expect(page.locator("#status")).to_have_text("Cancelled")
    assert service.http.get(f"/v1/videos/{job['id']}").status_code == 404


def test_the_filter_reaches_past_the_first_page_and_sees_a_deletion(start_stunts):
    service = start_stunts()
    with holding(service, "text"), studio(service.url) as page:
        oldest, *_ = [submit(service, prompt) for prompt in ["a needle", *["hay"] * 24]]
        page.reload()
        page.get_by_label("Filter").fill("Needle")
        expect(page.locator("#found")).to_have_text("1 of 25")
        expect(page.locator("#jobs li")).to_have_id(oldest["id"])
        service.http.delete(f"/v1/videos/{oldest['id']}")
        expect(page.locator("#found")).to_have_text("0 of 24")


def test_best_of_shows_the_rewrite_and_each_candidate(tiny_vlm, tmp_path):
    job = completed(tiny_vlm, submit(tiny_vlm, best_of=2, enhance_prompt=True, seed=2**62))
    loser = min(reversed(job["effective"]["candidates"]), key=lambda candidate: candidate["score"])
    with studio(f"{tiny_vlm.url}/") as page:
        page.locator(f"#{job['id']} a").click()
        expect(page.locator("#rewritten")).to_have_js_property("textContent", job["revised_prompt"])
        expect(page.locator("#choices img")).to_have_count(2)
        page.get_by_role("link", name=f"seed {loser['seed']} {loser['score']:.3f}").click()
        expect(page.locator("#choices [aria-current=true]")).to_contain_text(str(loser["seed"]))
        curl = snippet(page, "curl")
        press(page, "Make again")
        expect(page.get_by_label("Seed", exact=True)).to_have_value(str(loser["seed"]))
        again = submitted(page, "Generate")

        page.get_by_label("Ask the VLM about it").fill("What is it?")
        page.keyboard.press("Enter")
        expect(page.locator("#answer-note")).to_contain_text("cut off")  # random weights never finish
    wanted = download(tiny_vlm, job, seed=loser["seed"])
    assert saved_by(["sh", "-c", curl], tmp_path / "curl") == download(tiny_vlm, again) == wanted


@pytest.mark.slow
def test_ask_the_vlm_about_a_clip(demo):
    with studio(demo.url) as page:
        generate(page, "a red circle moving left", Seed=1, Seconds=0.6)
        page.get_by_label("Ask the VLM about it").fill("What colour is the shape? Answer with one word.")
        page.keyboard.press("Enter")
        expect(page.locator("#answer")).to_contain_text("red", ignore_case=True)
