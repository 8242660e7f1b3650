"""The studio with several models: every result is a starting point, and nothing in the form is lost."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from deployments.generation.fit import fitted
from tests.http.browser import choose_file, generate, press, studio, submitted, wait_for_playing
from tests.http.calls import PROMPT, completed, download, post_job, submit
from tests.http.server import serving
from tests.media import encoded, inline
from tests.tiny.ltx import save_ltx
from tests.tiny.sd import save_sd


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("studio"), {"steps": 2, "width": 64, "height": 64}
    ltx = small | {"num_frames": 17, "fps": 8, "noise_seed": 5, "fit": "pad"}
    models = [
        {"source": "demo", "defaults": small},
        {"source": str(save_sd("sd1", folder / "sd")), "defaults": small},
        {"source": str(save_ltx("0.9.5", folder / "ltx")), "defaults": ltx},
    ]
    args = {"models": [model | {"threads": 1} for model in models], "vlm": None}
    with serving(args | {"data_dir": str(folder / "data")}) as service:
        yield service


def portrait():
    """Red above, green in the middle and blue below."""
    bands = np.repeat(255 * np.eye(3, dtype=np.uint8), 200, axis=0)
    return Image.fromarray(np.tile(bands[:, None], (1, 300, 1)))


def upload(picture):
    return {"name": "photo.png", "mimeType": "image/png", "buffer": encoded(picture)}


def opened(page, service, job):
    completed(service, job)
    page.locator(f"#{job['id']} a").click()
    expect(page.locator(f"#{job['id']} a")).to_have_attribute("aria-current", "true")
    expect(page.locator("#download")).to_be_visible()


def reuse(page, action):
    """Waits until the form has taken the result over."""
    expect(page.locator("#replaced")).to_be_hidden()
    press(page, action)
    expect(page.locator("#replaced")).to_be_visible()


def test_a_photo_keeps_its_proportions_and_the_preview_is_what_the_model_gets(service):
    with studio(service.url) as page:
        choose_file(page, "image", upload(portrait()))
        expect(page.locator("#summary")).to_contain_text("48\N{MULTIPLICATION SIGN}96")
        page.locator("[name=proportions]").select_option("1:1")
        for fit in ("stretch", "crop", "pad"):
            page.locator("[name=fit]").select_option(fit)
            shown = Image.open(io.BytesIO(page.locator(f".frame.{fit}").first.screenshot())).convert("RGB")
            wanted = fitted(portrait(), (64, 64), fit).resize(shown.size)
            assert np.abs(np.asarray(shown, int) - np.asarray(wanted)).mean() < 10, fit

        page.get_by_label("Prompt", exact=True).fill(PROMPT)
        page.get_by_label("Steps", exact=True).fill("3")
        for model in ("sd", "demo"):
            page.locator("#model").select_option(model)
            page.reload()
            expect(page.locator("#model")).to_have_value(model)
        before = service.http.get("/v1/videos", params={"limit": 1}).json()["first_id"] or f"video_{0:040}"
        page.get_by_role("button", name="Generate").dblclick(delay=150)
        wait_for_playing(page)
    (job,) = service.http.get("/v1/videos", params={"after": before, "order": "asc"}).json()["data"]
    assert [job["effective"][name] for name in ("prompt", "steps", "fit", "width")] == [PROMPT, 3, "pad", 64]
    assert download(service, job, variant="input") == encoded(portrait())


def test_make_again_gives_the_same_file_whoever_sent_the_job(service):
    picture, clip = inline(encoded(portrait())), completed(service, submit(service, num_frames=9))["id"]
    jobs = [
        post_job(service, "/v1/videos", image=picture, fit="match", sigmas=[1, 0.5], noise_seed=2**62 + 1),
        post_job(service, "/v1/videos", image=picture, size="40x30", output_format="webm", crf=40),
        post_job(service, "/v1/videos/edits", video=clip, strength=0.5, negative_prompt="blue"),
        post_job(service, "/v1/videos/extensions", video=clip, seconds=0.5, guidance_scale=1),
    ]
    with studio(service.url) as page:
        for job in jobs:
            opened(page, service, job)
            reuse(page, "Make again")
            again = submitted(page, "Generate")
            assert download(service, again) == download(service, job), job["settings"]

        opened(page, service, again)
        varied = submitted(page, "Vary the seed")
        assert varied["seed"] != 7 and varied["settings"] | {"seed": 7} == again["settings"]
        opened(page, service, varied)
        press(page, "Compare")
        page.locator(f"#{again['id']} a").click()
        page.reload()
        expect(page.locator("#differences table").first.locator("th")).to_have_text(["seed"])
        expect(page.locator("#differences caption").first).to_contain_text("inputs are not compared")
        expect(page.locator("#differences table").last).to_contain_text("denoise")
        expect(page.locator("#comparison video")).to_have_count(2)
        page.get_by_label("Filter").fill(f"demo {varied['seed']}")
        expect(page.locator("#jobs li")).to_have_id(varied["id"])


def test_the_configs_noise_seed_and_fit_hold_and_undo_goes_back_to_what_was_typed(service):
    job = post_job(service, "/v1/videos", "long " * 60, model="ltx", seed=None, num_frames=9)
    with studio(service.url) as page:
        opened(page, service, job)
        reuse(page, "Make again")
        assert download(service, submitted(page, "Generate")) == download(service, job)
        choose_file(page, "image", upload(portrait()))
        expect(page.locator("#slots .frame")).to_have_class("frame pad")
        opened(page, service, padded := generate(page, "typed with care"))
        assert padded["settings"]["fit"] == "pad"

        press(page, "Compare")
        page.locator(f"#{job['id']} a").click()
        prompts = page.locator("#differences tr", has_text="typed with care").locator("td")
        expect(prompts).to_have_count(2)
        short, long = (cell.bounding_box()["width"] for cell in prompts.all())
        assert short == pytest.approx(long, rel=0.1)

        page.get_by_role("link", name="Close").click()
        expect(page.locator("#comparison")).to_be_hidden()
        opened(page, service, job)
        varied = completed(service, submitted(page, "Vary the seed"))
        assert varied["effective"]["noise_sha256"] != completed(service, job)["effective"]["noise_sha256"]
        press(page, "Clear")
        page.locator("#model").select_option("demo")
        page.get_by_label("Prompt", exact=True).fill("typed later")
        press(page, PROMPT)
        for prompt in ("typed later", job["prompt"], "typed with care"):
            press(page, "Undo")
            expect(page.get_by_label("Prompt", exact=True)).to_have_value(prompt)
        expect(page.locator("#replaced")).to_be_hidden()


def test_from_an_image_through_a_mask_and_keyframes_to_a_longer_clip(service):
    with studio(service.url) as page:
        page.locator("#model").select_option("sd")
        opened(page, service, still := generate(page, "a cat"))
        reuse(page, "Edit")
        press(page, "Paint a mask")
        expect(page.locator("#brush")).to_be_visible()
        box = page.locator("#brush-canvas").bounding_box()
        page.mouse.click(box["x"] + box["width"] / 4, box["y"] + box["height"] / 4)
        for _ in range(10):
            page.keyboard.press("Shift+ArrowRight")
        press(page, "Use mask")
        expect(page.locator("#slots .mask")).to_be_visible()
        opened(page, service, repainted := submitted(page, "Generate"))
        assert repainted["settings"]["task"] == "inpaint"
        assert download(service, repainted, variant="input") == download(service, still)
        mask = Image.open(io.BytesIO(download(service, repainted, variant="input", index=1))).convert("L")
        assert [mask.getpixel(at) for at in ((128, 128), (250, 128), (128, 384))] == [255, 255, 0]

        reuse(page, "Animate")
        page.locator("#model").select_option("ltx")
        opened(page, service, still)
        for _ in range(2):  # the second replaces an input with an equal one
            press(page, "Use as last frame")
        press(page, "Remove Last frame")
        expect(page.locator("[data-role=last_image] img")).to_have_count(0)
        press(page, "Use as last frame")
        expect(page.locator("[data-role=last_image] img")).to_be_visible()
        choose_file(page, "keyframes", upload(portrait()))
        expect(page.get_by_label("At frame")).to_have_value("8")
        opened(page, service, clip := submitted(page, "Generate"))
        assert list(clip["inputs"]) == ["image", "keyframes", "last_image"]

        reuse(page, "Extend")
        page.get_by_label("Add seconds").fill("1")
        longer = completed(service, submitted(page, "Generate"))
        assert (longer["model"], longer["effective"]["frames"]) == ("ltx", 17 + 8)
        reuse(page, "Edit")
        page.get_by_label("Strength").fill("0.5")
        redrawn = submitted(page, "Generate")["settings"]
        assert [redrawn[name] for name in ("task", "strength", "num_frames")] == ["v2v", 0.5, 25]

        page.reload()
        page.get_by_label("Show").select_option("images")
        expect(page.locator("#jobs li")).to_have_count(2)
