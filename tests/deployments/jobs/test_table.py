import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import sqlalchemy as sa

from deployments.jobs.database import open_database
from deployments.jobs.job import FORMAT, Job
from deployments.jobs.results import JobFiles
from deployments.jobs.table import DatabaseDown, JobTable, pictures
from deployments.settings.service import Settings
from deployments.storage.clips import ClipStore
from models.errors import SetupError

run = asyncio.run


def added(table, picture=None, owner="ann", **columns):
    job = Job(owner, {"fields": {"prompt": "a\0 '; DROP TABLE 🎬", "seed": 2**63 - 1}}, **columns)
    assert run(table.add(job))
    if picture:  # as release 0.1 stored it
        run(
            table.transact(
                lambda database: database.execute(pictures.insert(), {"job": job.id, "data": picture})
            )
        )
    return job


def test_replicas_that_start_together_migrate_once_and_share_jobs(connect):
    with ThreadPoolExecutor(3) as threads:
        first, second, _ = map(JobTable, threads.map(lambda _: connect(), range(3)))
    job = added(first, b"\0\xff")
    assert run(second.get("ann", job.id)) == job
    assert run(second.picture(job.id)) == b"\0\xff"


def test_one_claim_wins_and_the_old_holder_can_write_nothing(table):
    old = added(table, holder="old", lease_until=time.time() + 60)
    assert run(table.claimable()) == [] and run(table.claim(old.id, 60)) is None
    assert run(table.write({"old": {"lease_until": 1}})) == {"old"}
    assert run(table.claimable()) == [old.id]

    async def race():
        return await asyncio.gather(*(table.claim(old.id, 60) for _ in range(8)))

    [new] = filter(None, run(race()))
    assert run(table.write({"old": {"starts": 3}, new.holder: {}})) == {new.holder}
    assert not run(table.finish(replace(old, status="failed")))
    assert run(table.get("ann", old.id)) == new


def test_late_progress_cannot_reopen_a_finished_job(table):
    job = added(table, b"picture", holder="h")
    assert run(table.finish(replace(job, status="completed")))
    assert run(table.write({"h": {"status": "in_progress"}})) == set()
    assert run(table.get("ann", job.id)).status == "completed"
    assert run(table.picture(job.id)) is None and run(table.claimable()) == []


def test_a_deleted_job_is_lost_to_its_holder_and_frees_its_key(table):
    job = added(table, holder="h", idempotency_key="k")
    assert not run(table.add(Job("ann", {}, "k")))
    assert run(table.mark_deleted("ann", job.id)) and not run(table.mark_deleted("ann", job.id))
    assert run(table.write({"h": {}})) == set() and not run(table.finish(replace(job, status="completed")))
    added(table, idempotency_key="k")


def test_an_owner_sees_only_its_own(table):
    job, other = added(table, idempotency_key="k"), added(table, owner="", idempotency_key="k")
    assert run(table.get("", job.id)) is None and run(table.mark_deleted("", job.id)) is None
    assert run(table.page("", None, 10, True)) == [other] and run(table.by_idempotency_key("ann", "k")) == job


def test_a_newer_releases_job_is_left_alone(table):
    job = added(table, format=FORMAT + 1, expires_at=1)
    assert run(table.claimable()) == run(table.expired(10)) == [] and run(table.claim(job.id, 60)) is None


def test_expiry_hides_a_job_at_once_and_the_sweep_removes_it_with_its_files(table, tmp_path):
    old = added(table, b"picture", status="completed", expires_at=time.time() - 1, idempotency_key="k")
    young = added(table, status="completed", expires_at=time.time() + 60, idempotency_key="k")
    for job in (old, young):
        (tmp_path / job.folder).mkdir(parents=True)
        (tmp_path / job.folder / "h-0.mp4").touch()
    assert run(table.page("ann", None, 10, True)) == [young]
    run(JobFiles(ClipStore(Settings(data_dir=str(tmp_path))), table, {}).sweep())
    assert [path.name for path in (tmp_path / "videos").iterdir()] == [young.id]
    assert run(table.expired(10)) == [] and run(table.picture(old.id)) is None


def test_files_are_found_after_the_storage_setting_changes(table, tmp_path):
    job = added(table, status="completed", result={"storage": str(tmp_path / "then")})
    (tmp_path / "then" / job.folder).mkdir(parents=True)
    (tmp_path / "then" / job.folder / "h-0.mp4").touch()
    results = JobFiles(ClipStore(Settings(data_dir=str(tmp_path / "now"))), table, {})
    assert results.storage_of(job).url == str(tmp_path / "then")
    (tmp_path / "then/videos").rename(tmp_path / "now/videos")
    assert results.storage_of(job).url == str(tmp_path / "now")


def test_a_newer_schema_is_refused(connect):
    with connect().begin() as connection:
        connection.exec_driver_sql("UPDATE reelserve_version SET version_num = '999'")
    with pytest.raises(SetupError, match="a newer reelserve"):
        connect()


def test_a_full_database_is_a_503_and_stores_half_of_nothing(tmp_path):
    engine = open_database(None, str(tmp_path))
    engine.dispose()
    sa.event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA max_page_count = 50"))
    table = JobTable(engine)
    with pytest.raises(DatabaseDown, match="SQLITE_FULL"):
        run(table.add(Job("ann", {"fields": {"prompt": "a" * 2**20}})))
    assert run(table.page("ann", None, 10, True)) == []


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("jobs.db", "must be a URL"),
        ("sqlite://", "would be lost"),
        ("mysql://ann@127.0.0.1/jobs", "valid: sqlite, postgresql"),
        ("postgresql+pg8000://ann@127.0.0.1/jobs", r"\.\[postgres\]"),
        ("postgresql://ann:hunter2@/jobs?host={folder}", "cannot open"),
    ],
)
def test_a_wrong_url_is_refused_without_its_password(tmp_path, url, said):
    with pytest.raises(SetupError, match=said) as refusal:
        open_database(url.format(folder=tmp_path), str(tmp_path))
    assert "hunter2" not in str(refusal.value)
