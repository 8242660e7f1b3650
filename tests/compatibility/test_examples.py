"""The release's configs, and the examples of its manual, still work."""

import inspect
import pkgutil
from pathlib import Path

import pytest

from reelserve.config import application, read_config
from tests.http.calls import make_clip
from tests.http.chatting import REAL
from tests.http.examples import run_examples
from tests.http.server import QUICK_VLM, serving
from tests.manual import examples
from tests.models.vlm import tiny

RELEASE = Path(__file__).with_name("v0.1")
# What the release's manual tells a user to import, and a plug-in to define or call.
DOCUMENTED = {
    "reelserve.app": "build",
    "reelserve.client": "ServiceError Unreachable Output Job Client.clip Client.images Client.submit "
    "Client.job Client.wait Client.download Client.delete Client.ask Client.ask_stream Client.models "
    "Client.health",
    "models.families": "check_options",
    "models.families.wan": "open_family",
    "models.families.protocol": "Family.review Family.check_picture Family.load_text Family.load_denoiser "
    "Family.load_vae Sampler.branches Sampler.predict Sampler.advance VaeStage.decode "
    "VaeStage.encode_picture VaeStage.decode_audio",
    "models.local": "LocalPipeline.generate",
    "models.wire": "",
    "models.parallel.tokens": "",
}


def test_its_client_examples_run_on_its_config(tmp_path):
    args = application(read_config(RELEASE / "serve_config.yaml"))["args"]
    # The examples name this VLM, but do not look at what it says.
    args["vlm"] = QUICK_VLM | {"source": str(tiny.save("qwen3_vl", tmp_path / "vlm")), "name": REAL}
    with serving(args | {"data_dir": str(tmp_path / "data")}) as service:
        run_examples(RELEASE / "client.md", service, tmp_path)


def test_its_plugin_example_is_served(tmp_path, monkeypatch):
    [(_, code)] = examples(RELEASE / "plugin.md", "python")
    (tmp_path / "released_plugin.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    model = {"source": "demo", "family": "released_plugin:open_family", "options": {"steps": 3}, "threads": 1}
    with serving({"models": [model], "vlm": None, "data_dir": str(tmp_path / "data")}) as service:
        [listed] = service.http.get("/v1/models").json()["data"]
        effective = make_clip(service, width=32, height=32, num_frames=5)["effective"]
    assert (listed["family"], effective["steps_run"], effective["guidance_scale"]) == ("distilled-wan", 3, 1)


def test_its_config_example_is_planned_with_two_ranks(cli):
    [(_, text)] = examples(RELEASE / "config.md", "yaml")
    Path("config.yaml").write_text(text)
    result = cli("plan", "config.yaml", "--gpus", 0, "--json")
    assert result.code == 0, result.err
    assert [process["deployment"] for process in result.json["processes"]].count("Denoiser") == 2


@pytest.mark.parametrize("module", DOCUMENTED)
def test_its_documented_names_can_be_imported(module):
    assert inspect.ismodule(pkgutil.resolve_name(module))
    for name in DOCUMENTED[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}"))
