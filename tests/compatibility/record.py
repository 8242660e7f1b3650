"""Has a release write the data folder that the compatibility tests open. See README.md.

Usage, in a checkout of that release: python PATH/TO/record.py TARGET_FOLDER
"""

import base64
import contextlib
import shutil
import sqlite3
import sys
from pathlib import Path

import httpx
import yaml

from reelserve.launch import Service

API_KEY = "release-key"
IDEMPOTENCY_KEY = "unfinished"
# A finished job stores the path of its folder, so this one names no user or machine.
DATA_DIR = Path("/tmp/reelserve-data")
PICTURE = Path(__file__).parents[1] / "data/inputs/reference.png"
# Guidance, steps, size and fps are left to the release's defaults.
JOB = {
    "prompt": "a blue square moving up",
    "num_frames": 5,
    "seed": 11,
    "image": base64.b64encode(PICTURE.read_bytes()).decode(),
}
CLIP = {"prompt": "a red circle moving left", "num_frames": 5, "steps": 2, "seed": 3, "step_dump": True}


def record(target):
    config = yaml.safe_load(Path("serve_config.yaml").read_text())
    config["applications"][0]["args"]["data_dir"] = str(DATA_DIR)
    DATA_DIR.mkdir()
    with Service(config, {"REELSERVE_API_KEYS": API_KEY}, num_gpus=0) as service:
        headers = {"Authorization": f"Bearer {API_KEY}"}
        http = httpx.Client(base_url=service.url, headers=headers, timeout=300, trust_env=False)

        def save(name, answer):
            (target / f"{name}.json").write_text(answer.raise_for_status().text + "\n")

        save("clip", http.post("/v1/clips", json=CLIP))
        job = http.post("/v1/videos", json=JOB | {"metadata": {"shot": "12"}}).raise_for_status().json()
        http.get(f"/v1/videos/{job['id']}/events")  # returns when the job has ended
        save("finished", http.get(f"/v1/videos/{job['id']}"))

        # With the text encoder paused, the same request cannot finish before the service stops.
        for process in service.processes():
            if ":TextEncoder" in " ".join(process.cmdline()):
                process.suspend()
        save("unfinished", http.post("/v1/videos", json=JOB, headers={"Idempotency-Key": IDEMPOTENCY_KEY}))

    with contextlib.closing(sqlite3.connect(DATA_DIR / "jobs.sqlite")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # moves the write-ahead log into the file
    shutil.copytree(DATA_DIR, target / "data", ignore=shutil.ignore_patterns("scratch", "*.lock"))
    shutil.copy("serve_config.yaml", target)
    shutil.rmtree(DATA_DIR)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
