"""Where results are kept, and for how long."""

import hashlib
from pathlib import Path

from tests import servers
from tests.http.calls import SMALL, completed, make_clip, submit


def test_old_clips_make_room_but_dump_copies_stay(start_stunts, tmp_path):
    service = start_stunts(keep=2, step_dump_dir=str(tmp_path / "dumps"))
    clips = [make_clip(service, **SMALL | {"seed": seed}, step_dump=True) for seed in range(3)]
    assert [service.http.get(clip["video_url"]).status_code for clip in clips] == [404, 200, 200]
    assert len(list((tmp_path / "data/clips").iterdir())) == 4
    assert (tmp_path / f"dumps/{clips[0]['video_sha256']}.safetensors").exists()


@servers.needs_postgres
@servers.needs_s3
def test_results_are_in_the_bucket_and_nothing_is_on_the_disk(start_stunts):
    remote = {"database": servers.new_database(), **servers.new_storage()}
    service = start_stunts(expire_after_s=600, **remote)
    clip, job = make_clip(service, **SMALL), completed(service, submit(service))
    data = servers.s3().cat_file(clip["video_path"])
    assert clip["video_path"].startswith(service.args["storage"])
    assert hashlib.sha256(data).hexdigest() == clip["video_sha256"] == job["video_sha256"]
    assert job["expires_at"] - job["completed_at"] == 600
    for url in (clip["video_url"], job["video_url"]):
        part = service.http.get(url, headers={"Range": "bytes=4-"})
        assert (part.status_code, part.content) == (206, data[4:])
    assert service.http.get(f"{job['video_url']}&variant=thumbnail").content[8:12] == b"WEBP"
    assert [path.name for path in Path(service.args["data_dir"]).iterdir()] == ["scratch"]

    folder = f"{service.args['storage']}/videos/{job['id']}"
    assert len(servers.s3().find(folder)) == 1
    service.http.delete(f"/v1/videos/{job['id']}")
    assert servers.s3().find(folder) == []
