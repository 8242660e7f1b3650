"""What the commands do before, and without, a real service."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

from reelserve import packages
from reelserve.cli import targets
from reelserve.cli.loading import Downloads
from reelserve.client import Client, Job, ServiceError
from reelserve.client.sniffing import is_video
from reelserve.config import DEFAULT, private_config, settings_of
from reelserve.launch import Service, serve_config

ROOT = Path(__file__).parents[3]
INPUTS = ROOT / "tests/data/inputs"


def test_help_imports_nothing_heavy():
    script = "import sys; from reelserve.cli import run; run(['generate', '--help']); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT
    ).stdout.split()
    assert "--private" in words
    assert not {"torch", "ray", "numpy", "httpx", "av", "huggingface_hub"} & set(words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generat"], "No such command"),
        (["generate"], "give a PROMPT or --prompts"),
        (["generate", " "], "blank"),
        (["generate", "x", "--steps", "many"], "--steps"),
        (["generate", "x", "--size", "big"], "WIDTHxHEIGHT"),
        (["generate", "x", "-o", "out.avi"], "one of mp4, webm, gif, png"),
        (["generate", "x", "--keyframe", "a.png"], "FRAME=FILE"),
        (["generate", "x", "--keyframe", "3=none.png"], "none.png: No such file"),
        (["generate", "x", "--set", "mask=a.png"], "use --mask"),
        (["generate", "x", "--save-last-frame", "a.jpg"], "must name a .png"),
        (["generate", "x", "-o", "a.webp", "--save-last-frame", "a.png"], "needs a clip"),
        (["generate", "--prompts", "p.txt", "--save-last-frame", "a.png"], "with --prompts"),
        (["edit", INPUTS / "reference.png", "x", "-o", "a.gif"], "is a picture"),
        (["edit", INPUTS / "reference.mp4", "x", "-o", "a.png"], "taken as a video"),
        (["extend", INPUTS / "reference.mp4", "x"], "--seconds"),
        (["generate", "x", "-o", "out.png", "--format", "mp4"], "disagrees"),
        (["generate", "x", "--image", "none.png"], "none.png: No such file"),
        (["generate", "x", "--seed", "1", "--set", "seed=2"], "seed is given twice"),
        (["generate", "x", "--set", "n=2"], "use -n"),
        (["generate", "x", "--private", "--url", "nowhere"], "give either"),
        (["generate", "x", "--url", "nowhere"], "URL must be like"),
        (["generate", "x", "--config", "none.yaml"], "none.yaml: No such file"),
        (["ask", ".", "what?"], "has no pictures or videos"),
        (["plan", "--gpus", "lots"], "like 8 or 4,4"),
        (["bench", "--seeds", "1,1"], "repeats a seed"),
        (["bench", "--seeds", "1,2", "--rounds", "3"], "--rounds is 3"),
        (["bench", "--seed-policy", "list"], "go together"),
        (["bench", "compare", ".", "."], "not a run folder"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(cli, arguments, words):
    result = cli(*arguments)
    assert result.code == 2 and words in result.error and result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "a mapping"),
        ("a: [", "not valid YAML"),
        ("http_option: {}\napplications: []", "unknown key http_option;"),
        ("http_options: {prot: 1}\napplications: []", "unknown key http_options.prot"),
        ("applications: [{import_path: 'other:app'}]", "no application has the import_path"),
        (yaml.safe_dump(serve_config({"kep": 1})), "did you mean keep?"),
    ],
)
def test_a_bad_config_is_refused_before_ray_starts(cli, text, words):
    Path("config.yaml").write_text(text)
    result = cli("up", "config.yaml")
    assert result.code == 2 and "config.yaml" in result.error and words in result.error


def test_up_does_not_take_another_server_for_its_own(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("up", "--port", taken.getsockname()[1])
    assert result.code == 3 and "address already in use" in result.error


def test_a_private_service_starts_only_if_no_service_was_named(cli, server, monkeypatch):
    @contextlib.contextmanager
    def private_service(config, vlm_only):
        raise ServiceError("would start")
        yield

    monkeypatch.setattr("reelserve.cli.services.private_service", private_service)
    assert "would start" in cli("generate", "x").error
    assert cli("generate", "x", "--url", cli.dead_url).code == 3
    monkeypatch.setattr("reelserve.client.transport.DEFAULT_URL", server.url)  # someone else's server
    assert "would start" in cli("generate", "x").error
    monkeypatch.setenv("REELSERVE_URL", cli.dead_url)
    assert cli("generate", "x").code == 3
    assert "would start" in cli("generate", "x", "--private").error


def test_a_private_service_shares_no_state_with_the_real_one(tmp_path):
    real = yaml.safe_load((ROOT / "cluster/profiles/nodes.yaml").read_text())
    real["applications"][0]["args"] |= {"data_dir": "/srv/reelserve", "storage_options": {"anon": True}}
    private = private_config(real, tmp_path)
    settings = settings_of(private)
    assert (settings.data_dir, settings.database, settings.storage) == (str(tmp_path), None, None)
    assert settings.models == settings_of(real).models and "http_options" not in private


def test_the_packaged_config_is_the_one_at_the_root():
    assert DEFAULT.read_bytes() == (ROOT / "serve_config.yaml").read_bytes()


def test_a_services_url_follows_its_config():
    config = serve_config({}) | {"http_options": {"ssl_certfile": "cert.pem"}}
    config["applications"][0]["route_prefix"] = "/video"
    assert Service(config, listen=("0.0.0.0", 9)).url == "https://127.0.0.1:9/video"
    assert Service(serve_config({}), listen=("::", 9)).url == "http://[::1]:9"


def test_a_folders_own_models_package_is_named_as_the_cause(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/__init__.py").touch()
    env = packages.own_packages_env({})
    script = "from reelserve.packages import check_not_shadowed; check_not_shadowed()"
    for flags, fails in (([], True), (["-P"], False)):
        command = [sys.executable, *flags, "-c", script]
        error = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stderr
        assert (f"{tmp_path}/models hides reelserve's own package `models`" in error) if fails else not error


def test_chosen_names_neither_overwrite_nor_leave_the_folder(tmp_path):
    (tmp_path / "a-cat.mp4").touch()
    assert targets.single("../A cat!", tmp_path, None, 1).paths("mp4") == [tmp_path / "a-cat_2.mp4"]
    assert targets.single("猫" * 500, tmp_path, "png", 2).paths("png")[1].name == "猫" * 40 + "-2.png"


def test_a_batchs_names_survive_edits_but_not_new_settings(tmp_path):
    def names(prompts, **fields):
        return [target.stem for target in targets.in_folder(prompts, tmp_path, None, 1, fields)]

    assert names(["new", "a", "b"])[1:] == names(["a", "b"])
    assert len({*names(["a", "a", "A"]), *names(["a"], steps=2)}) == 4


def test_a_download_shows_as_the_cache_grows(tmp_path):
    (blobs := tmp_path / "models--org--name/blobs").mkdir(parents=True)
    (blobs / "old").write_bytes(b"1" * 10**6)
    downloads = Downloads(tmp_path)
    assert downloads.describe() == ""
    (blobs / "new.incomplete").write_bytes(b"1" * 2 * 10**6)
    assert downloads.describe() == "downloaded 2 MB of org/name"


def test_media_is_told_by_its_bytes():
    videos = ("reference.mp4", "live.webm", "animated.gif", "truncated.mp4")
    pictures = ("reference.png", "still.heic", "still.avif", "cmyk.jpg", "truncated.jpg", "lossy.webp")
    for name in videos + pictures:
        assert is_video((ROOT / "tests/data/inputs" / name).read_bytes()) == (name in videos), name


@pytest.mark.parametrize("ending", ["png", "webp", "avif", "tiff"])
def test_an_animation_is_a_video_but_pages_are_not(tmp_path, ending):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    first.save(path := tmp_path / f"two.{ending}", save_all=True, append_images=[second])
    assert is_video(path.read_bytes()) == (ending != "tiff")


def job(status, **more):
    state = {"id": "j", "status": status, "progress": 0, "stage": None, "step": 0, "steps": 1}
    return state | {"error": None, "clips": []} | more


def event(body):
    return 200, f": waiting\n\ndata: {json.dumps(body)}\n\n".encode()


def test_the_client_waits_out_a_full_queue_and_a_restart(server):
    full = 429, {"error": {"message": "the queue is full"}}
    server.routes["/v1/videos"] = iter([full, job("queued"), full]).__next__
    server.routes["/v1/videos/j/events"] = iter([(503, b""), event(job("completed"))]).__next__
    with Client(server.url) as client:
        assert client.wait(client.submit("x")).status == "completed"
    with Client(server.url, patience_s=-1) as client, pytest.raises(ServiceError, match="queue is full"):
        client.submit("x")


def test_the_client_raises_for_a_failed_job_and_a_damaged_clip(server):
    server.routes["/v1/videos/j/events"] = lambda: event(job("failed", error={"message": "out of memory"}))
    server.answer = lambda answer: answer | {"video_sha256": "0"}
    with Client(server.url) as client:
        with pytest.raises(ServiceError, match="out of memory"):
            client.wait(Job.of(job("queued")))
        with pytest.raises(ServiceError, match="arrived damaged"):
            client.clip("x", width=16, height=16, seed=0)


def test_ctrl_c_cancels_the_job(cli, server, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    deleted = []
    server.routes["/health"] = lambda: {"status": "ok", "stages": {}}
    server.routes["/v1/videos"] = lambda: job("queued")
    server.routes["/v1/videos/j"] = lambda: deleted.append("j") or {}
    monkeypatch.setattr(Client, "wait", interrupted)
    assert cli("generate", "x", "-o", "x.mp4", "--url", server.url).code == 130
    assert deleted == ["j"] and not list(Path().iterdir())
