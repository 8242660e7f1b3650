"""`reelserve.Pipeline` on the demo model, beside the in-process service."""

import asyncio
import base64
import gc
import io
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image
from safetensors.numpy import load

import reelserve
from models.engines.denoise import DenoiseEngine
from reelserve.client import Client
from tests.http.calls import until
from tests.http.server import serving
from tests.manual import ROOT, examples
from tests.media import frames_of
from tests.models.vlm import tiny
from tests.nvml import pretend_driver
from tests.tiny.flux import save_flux

PROMPT = "a red circle moving left"
ON_CPU = {"threads": 1, "gpus": {"text_encoder": 0, "denoiser": 0, "vae_decoder": 0}}
QUICK = {"seed": 3, "steps": 2}


@pytest.fixture(scope="module")
def pipe():
    with reelserve.Pipeline("demo", **ON_CPU) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "flux"
    save_flux("schnell", folder)
    return folder


@pytest.fixture(scope="module")
def client(tmp_path_factory, flux):
    models = [{"source": source, **ON_CPU} for source in ("demo", str(flux))]
    args = {"models": models, "vlm": None, "data_dir": str(tmp_path_factory.mktemp("data"))}
    with serving(args) as service, Client(service.url) as client:
        yield client


@pytest.fixture
def photo(tmp_path):
    """Stored on its side, as a phone does."""
    exif, path = Image.Exif(), tmp_path / "photo.jpg"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)).save(path, exif=exif)
    return path


def settings_in(report):
    return {name: value for name, value in report.effective.items() if not name.startswith("peak_memory")}


def test_a_clip_is_the_services_to_the_byte(pipe, client):
    ours, served = pipe.generate(PROMPT, **QUICK), client.clip(PROMPT, **QUICK)
    assert ours.data == served.data != pipe.generate(PROMPT, seed=4, steps=2).data
    assert settings_in(ours.report) == settings_in(served.report)
    assert ours.frames.shape == np.shape(frames_of(ours.data)) and ours.frames.dtype == np.uint8


def test_an_image_is_the_services_to_the_byte(pipe, client, flux):
    ours = pipe.generate(PROMPT, output_format="webp", **QUICK)
    assert ours.data == client.images(PROMPT, output_format="webp", **QUICK)[0].data
    with reelserve.Pipeline(flux, **ON_CPU) as images:
        ours = images.generate(PROMPT, size="32x32", num_inference_steps=2, seed=3)
    assert ours.format == "png"
    assert ours.data == client.images(PROMPT, model="flux", width=32, height=32, **QUICK)[0].data
    assert np.array_equal(Image.open(io.BytesIO(ours.data)), ours.frames[0])


def test_every_form_of_a_picture_gives_the_services_clip(pipe, client, photo):
    served, data = client.clip(PROMPT, image=photo, **QUICK), photo.read_bytes()
    assert served.data != pipe.generate(PROMPT, **QUICK).data
    with Image.open(photo) as opened:
        for image in (photo, str(photo), data, base64.b64encode(data).decode(), opened):
            assert pipe.generate(PROMPT, image=image, **QUICK).data == served.data


@pytest.mark.parametrize(("mode", "ending"), [("RGBA", "png"), ("P", "gif"), ("CMYK", "jpg"), ("F", "tiff")])
def test_a_pil_image_of_any_mode_equals_its_file(pipe, photo, mode, ending):
    path = photo.with_name(f"other.{ending}")
    with Image.open(photo) as picture:
        picture.convert(mode).save(path)
    with Image.open(path) as opened:
        first, second = (pipe.generate(PROMPT, image=image, seed=1, steps=1) for image in (path, opened))
    assert first.data == second.data


def test_python_values_stand_for_their_json_form(pipe):
    plain = pipe.generate(PROMPT, seed=3, sigmas=[1.0, 0.5], step_dump=True)
    assert pipe.generate(PROMPT, seed=np.int64(3), sigmas=(1, 0.5), image=None).data == plain.data
    assert sorted(load(plain.step_dump)) == ["step_000", "step_001"]


def test_a_result_is_saved_only_as_what_it_is(pipe, tmp_path):
    clip = pipe.generate(PROMPT, **QUICK)
    assert clip.save(str(tmp_path / "clip.MP4")).read_bytes() == clip.data
    with pytest.raises(ValueError, match="this result is mp4"):
        clip.save(tmp_path / "clip.png")
    assert [path.name for path in tmp_path.iterdir()] == ["clip.MP4"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stepz": 2}, r"unknown field stepz \(did you mean steps"),
        ({"n": 2}, "unknown field n"),
        ({"output_format": "png", "seconds": 1}, "unknown field seconds"),
        ({"output_format": "avi"}, "output_format must be one of"),
        ({"steps": "2"}, "steps must be a whole number"),
        ({"seed": object()}, "is not a valid value"),
        ({"width": 33}, "width"),
        ({"model": "other"}, "there is no model 'other'"),
        ({"best_of": 2}, "best_of needs a VLM"),
        ({"image": "no such file.png"}, "neither a file nor base64"),
        ({"image": b"text"}, "not an image"),
        ({"image": 5}, "a path, bytes or a PIL image"),
    ],
)
def test_a_wrong_request_is_refused(pipe, fields, message):
    with pytest.raises(ValueError, match=message):
        pipe.generate(PROMPT, **fields)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cfg_parallel": 2}, "cfg_parallel: 2 needs several processes"),
        ({"sequence_parallel": 2}, "sequence_parallel: 2 needs several processes"),
        ({"vae_parallel": 2}, "vae_parallel: 2 needs several processes"),
        ({"num_replicas": 2}, "unknown key num_replicas"),
        ({"attention": "nonsense"}, "nonsense"),  # found only while the denoiser loads
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_and_leaves_no_thread(keys, message):
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match=message):
        reelserve.Pipeline("demo", **ON_CPU, **keys)
    until(lambda: set(threading.enumerate()) <= before)


def test_it_shows_progress_inside_a_running_event_loop(pipe, capsys):
    async def notebook_cell():
        pipe.generate(PROMPT, steps=3, on_step=lambda *step: steps.append(step))

    steps = []
    asyncio.run(notebook_cell())
    assert steps == [(1, 3), (2, 3), (3, 3)]
    out, err = capsys.readouterr()
    assert "3/3" in err and not out


def test_ctrl_c_cancels_the_run_and_the_next_is_unharmed(pipe, monkeypatch):
    before, step, steps = pipe.generate(PROMPT, **QUICK), DenoiseEngine.step, []
    interrupted = threading.Event()

    def counted_step(engine):
        if steps:  # so that the run cannot end before the interrupt, however fast the machine is
            interrupted.wait()
        steps.append(result := step(engine))
        return result

    monkeypatch.setattr(DenoiseEngine, "step", counted_step)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pipe.generate(PROMPT, steps=1000, on_step=lambda *_: signal.raise_signal(signal.SIGINT))
    finally:
        interrupted.set()
        signal.signal(signal.SIGINT, handler)
    assert pipe.generate(PROMPT, **QUICK).data == before.data
    assert sum(each.total == 1000 for each in steps) < 1000


def test_it_offloads_and_frees_device_memory_on_the_standin(standin, monkeypatch):
    pretend_driver(monkeypatch, 24, 24)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    clips = []
    for offload in ("none", "sequential"):
        with reelserve.Pipeline("demo", offload=offload, compile=False, threads=1) as pipeline:
            clips.append(clip := pipeline.generate(PROMPT, seed=3, steps=1, output_format="png"))
            held = standin.live
        effective = clip.report.effective
        assert (effective["device"], effective["offload"]) == ("cuda", offload)
        assert standin.live == 0 and (held > 0 or offload == "sequential")
    assert clips[0].data == clips[1].data


def test_best_of_uses_the_vlm_and_counts_every_candidates_steps(tmp_path):
    tiny.save("qwen3_5", tmp_path / "judge")
    steps, vlm = [], {"source": tmp_path / "judge", "threads": 1, "gpus": 0}
    with reelserve.Pipeline("demo", vlm=vlm, defaults={"best_of": 2}, **ON_CPU) as pipeline:
        best = pipeline.generate(PROMPT, on_step=lambda *step: steps.append(step), **QUICK)
        alone = pipeline.generate(PROMPT, seed=best.report.effective["seed"], steps=2, best_of=1)
    assert [candidate["seed"] for candidate in best.report.effective["candidates"]] == [3, 4]
    assert steps == [(done, 4) for done in (1, 2, 3, 4)] and best.data == alone.data


def test_threads_can_share_a_pipeline(pipe):
    def clip(seed):
        return pipe.generate(PROMPT, seed=seed, steps=2).data

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(clip, range(3))) == [clip(seed) for seed in range(3)]


@pytest.fixture
def denoisers(monkeypatch):
    """The denoisers that this test loads and that are still in memory."""
    alive, load_denoiser = weakref.WeakSet(), DenoiseEngine.__init__

    def remember(engine, *arguments):
        load_denoiser(engine, *arguments)
        alive.add(engine)

    monkeypatch.setattr(DenoiseEngine, "__init__", remember)
    return alive


def test_closing_ends_a_run_and_frees_the_weights(denoisers, capsys):
    pipeline = reelserve.Pipeline("demo", progress_bar=False, **ON_CPU)
    assert len(denoisers) == 1
    capsys.readouterr()  # transformers' own bars
    with pytest.raises(RuntimeError, match="closed during the run"):
        pipeline.generate(PROMPT, steps=1000, on_step=lambda *_: pipeline.close())
    assert not denoisers and not capsys.readouterr().err
    with pytest.raises(RuntimeError, match="is closed"):
        pipeline.generate(PROMPT)


def test_a_dropped_pipeline_frees_its_weights(denoisers):
    pipeline = reelserve.Pipeline("demo", **ON_CPU)
    assert len(denoisers) == 1
    del pipeline
    gc.collect()
    until(lambda: not denoisers)


@pytest.mark.slow
def test_the_manuals_examples_run_without_ray_and_exit_without_close(tmp_path):
    script = [
        "import sys, reelserve",
        "assert not {'torch', 'numpy', 'pydantic', 'deployments'} & sys.modules.keys()",
        *(code for _, code in examples(ROOT / "docs/library.md", "python")),
        "left_open = reelserve.Pipeline('demo')",
        "assert 'ray' not in sys.modules",
        "reelserve.Pipeline('demo')",  # dropped, so it is still closing as Python exits
    ]
    run = subprocess.run(
        [sys.executable, "-c", "\n".join(script)], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
    assert len(frames_of((tmp_path / "circle.mp4").read_bytes())) > 1
