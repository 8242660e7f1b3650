"""The config's `offload` reaches the stages. It does nothing on a CPU, so this uses the stand-in device."""

import gc

from tests.http.calls import SMALL, make_clip
from tests.http.server import serving
from tests.nvml import pretend_driver


def test_offload_takes_the_weights_off_the_device_and_changes_no_pixel(standin, monkeypatch, tmp_path):
    pretend_driver(monkeypatch, 80)

    def clip_and_idle_bytes(offload):
        model = {"source": "demo", "offload": offload, "dtype": "fp32", "compile": False}
        args = {"models": [model], "vlm": None, "data_dir": str(tmp_path / offload)}
        with serving(args, visible_gpus="0") as service:
            clip = make_clip(service, **SMALL)
            assert (clip["effective"]["device"], clip["effective"]["offload"]) == ("cuda", offload)
            gc.collect()
            return clip["video_sha256"], standin.live

    offloaded, offloaded_bytes = clip_and_idle_bytes("model")
    resident, resident_bytes = clip_and_idle_bytes("none")
    assert offloaded == resident
    assert offloaded_bytes < resident_bytes / 10
