"""The manual's backup of a running service can be restored."""

import shutil

from tests.http.calls import completed, make_clip, submit
from tests.http.server import serving
from tests.manual import ROOT, examples

ARGS = {"models": [{"source": "demo", "threads": 1}], "vlm": None}
SMALL = {"width": 32, "height": 32, "num_frames": 5, "steps": 2}


def test_results_open_from_a_backup_in_another_folder(tmp_path, monkeypatch):
    ((_, code),) = examples(ROOT / "docs/backup.md", "python")
    original = tmp_path / "original"
    monkeypatch.chdir(tmp_path)
    with serving(ARGS | {"data_dir": str(original)}, ["key"]) as service:
        job = completed(service, submit(service, **SMALL))
        urls = job["video_url"], make_clip(service, **SMALL)["video_url"]
        files = [service.http.get(url).raise_for_status().content for url in urls]
        exec(code.replace("~/.local/share/reelserve", str(original)), {})
    shutil.rmtree(original)

    with serving(ARGS | {"data_dir": str(tmp_path / "backup")}, ["key"]) as service:
        assert service.http.get("/v1/videos").json()["data"] == [job]
        assert [service.http.get(url).raise_for_status().content for url in urls] == files
