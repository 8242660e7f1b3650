"""Saves and loads a run's folder. SHA256SUMS is written last and covers the rest, so edits are detected."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import psutil
import pynvml

from reelserve.bench.checks import Record
from reelserve.bench.workload import Workload
from reelserve.files import BadInput, write_whole

FORMAT = 1
SUMS = "SHA256SUMS"
_PACKAGES = ("reelserve", "ray", "torch", "diffusers", "transformers", "av", "httpx")


@dataclass
class Run:
    folder: Path
    workload: Workload
    client: dict[str, Any]  # the hardware and versions of the machine that took the timings
    note: str | None = None
    keeps_outputs: bool = True
    server: dict[str, Any] | None = None
    sittings: list[str] = field(
        default_factory=list
    )  # when the run was started, and each time it was extended
    rounds: list[dict[str, Any]] = field(default_factory=list)  # each one's seed and seconds
    records: list[Record] = field(default_factory=list)
    sums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Raises `BadInput` unless the folder is as the benchmark left it."""
        if not (folder / SUMS).is_file():
            raise BadInput(f"{folder} is not a run folder: it has no {SUMS}")
        lines = (folder / SUMS).read_text(errors="replace").splitlines()
        sums = {name: sha256 for sha256, _, name in (line.partition("  ") for line in lines)}

        def require(name: str) -> None:
            path = folder / name
            if ".." in name or name.startswith("/") or not path.is_file() or _sha256(path) != sums.get(name):
                raise BadInput(f"{folder} is not intact: {name or SUMS} is missing or has changed")

        for name in dict.fromkeys(["run.json", "requests.jsonl", *sums]):
            require(name)
        head = json.loads((folder / "run.json").read_bytes())
        if head.pop("format") != FORMAT:
            raise BadInput(f"{folder} was written by another release of reelserve")
        records = [json.loads(line) for line in (folder / "requests.jsonl").read_bytes().splitlines()]
        for name in {
            record[kind] for record in records for kind in ("output", "steps") if kind in record
        } - set(sums):
            require(name)
        del head["workload_sha256"]
        return cls(folder, Workload.model_validate(head.pop("workload")), **head, records=records, sums=sums)

    @property
    def faults(self) -> list[str]:
        return [f"{record['label']}: {fault}" for record in self.records for fault in record["faults"]]

    @property
    def timed(self) -> list[Record]:
        return [record for record in self.records if record["round"] is not None]

    def put(self, name: str, data: bytes) -> str:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / name, data)
        self.sums[name] = hashlib.sha256(data).hexdigest()
        return name

    def seal(self, more: Mapping[str, str]) -> None:
        head = {"format": FORMAT, "workload_sha256": self.workload.sha256}
        head |= {k: v for k, v in vars(self).items() if k not in ("folder", "records", "sums")}
        head["workload"] = self.workload.model_dump(mode="json")
        requests = "".join(f"{json.dumps(record)}\n" for record in self.records)
        for name, text in {
            "run.json": json.dumps(head, indent=1),
            "requests.jsonl": requests,
            **more,
        }.items():
            self.put(name, text.encode(errors="replace"))
        write_whole(self.folder / SUMS, "".join(f"{s}  {name}\n" for name, s in self.sums.items()).encode())


def scrub(value: Any, key: str, host: str) -> Any:
    """Removes the API key and the server's address from a response, because people share run folders."""
    if isinstance(value, dict):
        return {scrub(name, key, host): scrub(item, key, host) for name, item in value.items()}
    if isinstance(value, list):
        return [scrub(item, key, host) for item in value]
    if not isinstance(value, str):
        return value
    hosts = rf"{re.escape(host)}|\d{{1,3}}(\.\d{{1,3}}){{3}}"
    text = re.sub(
        rf"\w{{1,16}}://[^\s\"']*[^\s\"':,.]|(?<![\w.-])({hosts})(:\d+)?(?![\w-])", "[address]", value
    )
    return re.sub(rf"(?<![A-Za-z0-9]){re.escape(key)}(?![A-Za-z0-9])", "[key]", text) if key else text


def describe_client() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    versions |= {each.name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": model[1] if model else platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpus": _gpus(),
    }
    return {"hardware": hardware, "versions": versions}


def _gpus() -> list[str]:
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetName(handle) for handle in handles]
    except pynvml.NVMLError:
        return []


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
