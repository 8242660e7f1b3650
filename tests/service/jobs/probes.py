"""Looks inside the running service."""

import contextlib
from pathlib import Path

import httpx
import psutil

from tests.http.calls import TIMEOUT_S
from tests.service.support import processes_named


def scratch_folders(service):
    """The folder that each ingress process has locked. It takes one near the end of its start-up."""
    folders = {}
    for process in processes_named(service, "Ingress"):
        with contextlib.suppress(psutil.NoSuchProcess):
            for file in process.open_files():
                if Path(file.path).match("scratch/*/lock"):
                    folders[process] = Path(file.path).parent
    return folders


def metric(service, series, *labels):
    """The sum over the replicas, or None before the first export."""
    url, token = service.metrics
    answer = httpx.get(url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=TIMEOUT_S)
    found = [
        line
        for line in answer.raise_for_status().text.splitlines()
        if line.startswith(series + "{") and all(label in line for label in labels)
    ]
    return sum(float(line.rpartition(" ")[2]) for line in found) if found else None
