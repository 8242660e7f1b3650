"""`/v1/models` says whether a model's runs can pause."""

from tests.http.server import serving
from tests.tiny.generic import save_generic


def test_each_model_says_whether_it_can_pause(tmp_path):
    models = [{"source": "demo"}, {"name": "other", "source": str(save_generic("sd3", tmp_path / "sd3"))}]
    with serving({"models": models, "vlm": None, "data_dir": str(tmp_path / "data")}) as service:
        listed = service.http.get("/v1/models").json()["data"]
    assert [(model["family"], model["pausable"]) for model in listed] == [("wan", True), ("generic", False)]
