"""Turn-taking on a shared GPU. File locks belong to the open file, so threads can stand for processes."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from models.memory.gpu_semaphore import GpuMemorySemaphore


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(2)
    yield pool
    pool.shutdown(wait=False)


def until_someone_waits(turns):
    deadline = time.monotonic() + 60
    while not turns.has_waiters():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_claims_that_add_up_do_not_wait_and_others_do(tmp_path, threads):
    denoiser, text, vae = (GpuMemorySemaphore(tmp_path, 10) for _ in range(3))
    denoiser.acquire(6)
    threads.submit(text.acquire, 4).result(60)
    assert not denoiser.has_waiters()
    decode = threads.submit(vae.acquire, 5)
    until_someone_waits(denoiser)
    text.release()
    assert not decode.done() and denoiser.has_waiters()
    denoiser.release()
    decode.result(60)


def test_a_stage_that_gives_way_does_not_get_back_in_first(tmp_path, threads):
    denoiser, vae = GpuMemorySemaphore(tmp_path, 10), GpuMemorySemaphore(tmp_path, 10)
    denoiser.acquire(8)
    decode = threads.submit(vae.acquire, 8)
    until_someone_waits(denoiser)
    next_step = threads.submit(denoiser.acquire, 8)
    decode.result(60)
    until_someone_waits(vae)
    assert not next_step.done()
    vae.release()
    next_step.result(60)


def test_a_claim_over_the_pool_runs_alone_instead_of_waiting_for_ever(tmp_path, threads):
    large, small = GpuMemorySemaphore(tmp_path, 10), GpuMemorySemaphore(tmp_path, 10)
    threads.submit(large.acquire, 11).result(60)
    waiting = threads.submit(small.acquire, 1)
    until_someone_waits(large)
    large.release()
    waiting.result(60)


def test_a_killed_process_loses_its_turn(tmp_path, threads):
    script = "import sys, pathlib; from models.memory.gpu_semaphore import GpuMemorySemaphore\n"
    script += "gpu = GpuMemorySemaphore(pathlib.Path(sys.argv[1]), 10); gpu.acquire(10); "
    script += "print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        ours, observer = GpuMemorySemaphore(tmp_path, 10), GpuMemorySemaphore(tmp_path, 10)
        waiting = threads.submit(ours.acquire, 1)
        until_someone_waits(observer)
        holder.kill()
    waiting.result(60)
    assert len(list(tmp_path.glob("*.claim"))) == 2
