"""Tests the collectives that a denoiser uses, on NCCL or gloo, with one process for each rank."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from models.check.report import MachineResult
from models.parallel.layout import ParallelLayout
from models.parallel.mesh import join

TIMEOUT_S = 120
ELEMENTS = {"cuda": 2**22, "cpu": 2**14}  # sent by each rank to each other rank


def check_collectives(device: str, ranks: int, timeout_s: float = TIMEOUT_S) -> MachineResult:
    """NCCL on "cuda" and gloo on "cpu"."""
    name = "nccl" if device == "cuda" else "gloo"
    root = str(Path(__file__).parents[2])
    environment = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN", **os.environ}
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(rank)) for rank in range(ranks)], []
        try:
            for rank, log in enumerate(logs):
                arguments = map(str, (device, rank, ranks, listener.getsockname()[1], listener.fileno()))
                with log.open("wb") as output:
                    processes.append(
                        subprocess.Popen(
                            [sys.executable, "-m", __name__, *arguments],
                            stdout=output,
                            stderr=subprocess.STDOUT,
                            cwd=root,
                            env=environment,
                            pass_fds=[listener.fileno()] if rank == 0 else [],
                        )
                    )
            codes = _wait(processes, timeout_s)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        lines = [log.read_text(errors="replace").strip().splitlines() for log in logs]
    for rank, code in enumerate(codes):
        if code:
            return MachineResult(
                name, "failed", f"rank {rank} exited with {code}: {' '.join(lines[rank][-2:])[:600]}"
            )
    if None in codes:
        advice = "; try NCCL_P2P_DISABLE=1, and see NCCL_DEBUG=INFO" if device == "cuda" else ""
        return MachineResult(
            name, "failed", f"{ranks} ranks did not finish an all-to-all in {timeout_s:g} s{advice}"
        )
    speed = next(line for line in lines[0] if line.endswith("GB/s"))
    return MachineResult(name, "ok", f"an all-to-all among {ranks} ranks arrived intact; each sent {speed}")


def _wait(processes: list[subprocess.Popen[bytes]], timeout_s: float) -> list[int | None]:
    """Waits until all have exited, or one has failed, since the others would then hang."""
    deadline = time.monotonic() + timeout_s
    while True:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes or time.monotonic() > deadline:
            return codes
        time.sleep(0.05)


def _run_rank(device: str, rank: int, ranks: int, port: int, listener_fd: int) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    listener = socket.socket(fileno=listener_fd) if rank == 0 else None
    group = join(rank, ParallelLayout(sequence=ranks), device, ("127.0.0.1", port), listener).sequence.group

    def message(sender: int, receiver: int) -> torch.Tensor:
        return torch.arange(ELEMENTS[device], dtype=torch.int32, device=device) + sender * ranks + receiver

    sent = torch.stack([message(rank, other) for other in range(ranks)])
    expected = torch.stack([message(other, rank) for other in range(ranks)])
    for _ in range(3):  # the first round opens the connections, and the last is timed
        received = torch.zeros_like(sent)
        start = time.perf_counter()
        dist.all_to_all_single(received, sent, group=group)
        if not torch.equal(received, expected):  # the comparison also synchronises the device
            sys.exit("the all-to-all delivered wrong values; try NCCL_P2P_DISABLE=1")
        seconds = time.perf_counter() - start
    # `shard_weights` gathers and `tensor_parallel` sums. NCCL has other algorithms for those.
    gathered, summed = torch.zeros_like(sent), message(rank, 0)
    dist.all_gather(list(gathered), summed, group=group)
    dist.all_reduce(summed, group=group)
    expected = torch.stack([message(other, 0) for other in range(ranks)])
    if not (torch.equal(gathered, expected) and torch.equal(summed, expected.sum(0, dtype=torch.int32))):
        sys.exit("an all-gather or an all-reduce delivered wrong values; try NCCL_P2P_DISABLE=1")
    print(f"{sent[1:].nbytes / seconds / 1e9:.1f} GB/s", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(sys.argv[1], *map(int, sys.argv[2:]))
