import errno
import fcntl
import os
import subprocess
import sys

import pytest
from fastapi import FastAPI, Request
from starlette.testclient import TestClient

from deployments.ingress.middleware.errors import add_error_handlers, as_api_error
from deployments.settings.service import Settings
from deployments.storage.clips import STEPS, VIDEO, ClipStore
from deployments.storage.files import FileStorage, copy_whole
from models.errors import SetupError
from tests.servers import S3_OPTIONS, needs_s3, new_storage

DATA = bytes(range(256))


@pytest.fixture(params=["folder", "memory", pytest.param("s3", marks=needs_s3)])
def store(request, tmp_path):
    kinds = {"folder": dict, "memory": lambda: {"storage": f"memory://{tmp_path.name}"}, "s3": new_storage}
    return ClipStore(Settings(data_dir=str(tmp_path), keep=2, **kinds[request.param]()))


@pytest.fixture
def http(store):
    app = FastAPI()
    add_error_handlers(app)

    @app.api_route("/{clip}", methods=["GET", "HEAD"])
    def content(request: Request, clip: str, owner: str = "", suffix: str = VIDEO):
        return store.response(clip, owner, suffix, request)

    return TestClient(app)


def add(store, owner="", steps=False):
    with store.scratch() as scratch:
        for name in ("clip.mp4", "steps"):
            (scratch / name).write_bytes(DATA)
        return store.add(scratch / "clip.mp4", scratch / "steps" if steps else None, "0" * 64, owner)


def test_ranges(store, http):
    clip = add(store)
    assert http.get(clip).content == DATA and http.head(clip).headers["content-length"] == "256"
    for asked, wanted in {"0-0": DATA[:1], "250-": DATA[250:], "-3": DATA[-3:], "9-999": DATA[9:]}.items():
        answer = http.get(clip, headers={"Range": f"bytes={asked}"})
        assert (answer.status_code, answer.content) == (206, wanted)
        assert answer.headers["content-range"] == f"bytes {wanted[0]}-{wanted[-1]}/256"
    assert http.get(clip, headers={"Range": "bytes=256-"}).status_code == 416


def test_keep_drops_the_oldest_with_its_dump_and_owners_see_their_own(store, http):
    old, anns, bobs = add(store, steps=True), add(store, "ann", steps=True), add(store, "bob")
    assert len(store.files.names_in("clips")) == 3 and http.get(old).status_code == 404
    assert [http.get(anns, params={"owner": who}).status_code for who in ("ann", "bob", "")] == [
        200,
        404,
        404,
    ]
    assert http.get(anns, params={"owner": "ann", "suffix": STEPS}).content == DATA
    assert "no step dump" in http.get(bobs, params={"owner": "bob", "suffix": STEPS}).text


def test_removing_a_folder_leaves_its_neighbour(store, tmp_path):
    for name in ("videos/a/1", "videos/a/2", "videos/ab/1"):
        (tmp_path / "file").write_bytes(DATA)
        store.files.move_in(tmp_path / "file", name, durable=True)
    for _ in range(2):
        store.files.remove("videos/a")
    assert store.files.names_in("videos") == ["ab"] and store.files.exists("videos/ab/1")


def test_a_failed_copy_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "file").write_bytes(DATA)
    with pytest.raises(OSError, match="directory"):
        copy_whole(tmp_path / "file", tmp_path / "taken")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "taken"]
    assert as_api_error(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))).code == "disk_full"


def test_scratch_of_dead_processes_is_removed_and_of_living_ones_kept(tmp_path):
    dead, users = tmp_path / "scratch/reelserve-dead", tmp_path / "scratch/experiment"
    users.mkdir(parents=True)
    with ClipStore(Settings(data_dir=str(tmp_path))).scratch() as living:
        dead.mkdir()
        hold = "import fcntl, sys; fcntl.flock(lock := open(sys.argv[1], 'w'), fcntl.LOCK_EX)"
        subprocess.run([sys.executable, "-c", hold, dead / "lock"], check=True)
        ClipStore(Settings(data_dir=str(tmp_path)))
        assert living.exists() and not dead.exists()
    assert users.exists() and not list(users.iterdir())


def test_scratch_of_a_process_that_dies_later_is_swept(tmp_path):
    dying, cleared = tmp_path / "scratch/reelserve-dying", tmp_path / "scratch/reelserve-cleared"
    dying.mkdir(parents=True)
    with (dying / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        store = ClipStore(Settings(data_dir=str(tmp_path)))
        store.sweep_scratch()
        assert dying.exists()
    cleared.mkdir()
    with store.scratch() as living:
        store.sweep_scratch()
        assert living.exists() and cleared.exists() and not dying.exists()


def test_an_unknown_or_missing_driver_is_refused():
    with pytest.raises(SetupError, match="storage: Protocol not known"):
        FileStorage("nowhere://bucket")
    with pytest.raises(SetupError, match="the driver for oci is missing"):
        FileStorage("oci://bucket")


@needs_s3
def test_a_wrong_password_stops_start_up(tmp_path):
    storage = new_storage() | {"storage_options": S3_OPTIONS | {"secret": "wrong"}}
    with pytest.raises(SetupError, match="storage: cannot write to s3://reelserve/"):
        ClipStore(Settings(data_dir=str(tmp_path), **storage))
