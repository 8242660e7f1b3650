"""The manual's tables of layouts are what `reelserve plan --suggest` says. A failure prints the right row."""

import re
from pathlib import Path

import pytest
import yaml

from reelserve.cli.plan_suggestions import figure
from reelserve.launch import serve_config
from tests.manual import ROOT
from tests.released import released

PAGE = (ROOT / "docs/choosing-a-layout.md").read_text()
SOURCES = {
    "Wan 2.1 14B": "Wan2.1-T2V-14B-Diffusers",
    "Wan 2.2 A14B": "Wan2.2-T2V-A14B-Diffusers",
    "FLUX.1-dev": "FLUX.1-dev",
}
TABLES = re.findall(r"`(--gpu-memory [^`]*)`:\n\n\|.*\n\|.*\n((?:\|.*\n)+)", PAGE)
ROWS = [(options, row) for options, rows in TABLES for row in rows.splitlines()]


def describe(suggestion):
    keys, offload = suggestion["keys"], suggestion["offload"]["denoiser"]
    parts = [f"{key[:-9]} {n}" for key, n in keys.items() if key.endswith("_parallel") and n > 1]
    parts = [
        *(parts or ["one rank"]),
        *["sharded"] * keys["shard_weights"],
        *["offloaded"] * (offload != "none"),
    ]
    return (f"{suggestion['replicas']} x " if suggestion["replicas"] > 1 else "") + ", ".join(parts)


def test_the_example(cli):
    command, *shown = PAGE.split("```")[1].splitlines()[1:-1]
    profile, *options = command.split()[3:]
    hub_id, folder = "Wan-AI/Wan2.1-T2V-14B-Diffusers", released("Wan2.1-T2V-14B-Diffusers", ".").resolve()
    Path("config.yaml").write_text((ROOT / profile).read_text().replace(hub_id, str(folder)))
    lines = cli("plan", "config.yaml", *options).out.splitlines()
    assert [line.rstrip() for line in lines[: len(shown)]] == shown


def test_the_tables_go_up_to_64_gpus():
    assert len(TABLES) == 2 and max(int(row.split("|")[2]) for _, row in ROWS) == 64


@pytest.mark.parametrize(("options", "row"), ROWS, ids=lambda text: "".join(text.split("|")[1:3]).strip())
def test_a_row(cli, options, row):
    name, count = (cell.strip() for cell in row.split("|")[1:3])
    source = "sand-ai/MAGI-2-preview" if name == "MAGI-2" else str(released(SOURCES[name], ".").resolve())
    Path("config.yaml").write_text(
        yaml.safe_dump(serve_config({"models": [{"source": source}], "vlm": None}))
    )
    gpus = ",".join(["8"] * (int(count) // 8)) or count
    found = cli(
        "plan", "config.yaml", "--suggest", "--gpus", gpus, *options.split(), "--top", 1, "--json"
    ).json
    (quickest,), (busiest,) = found["shortest_wait"], found["most_per_hour"]
    cells = (
        describe(quickest),
        figure(quickest["wait_seconds"]),
        describe(busiest),
        figure(busiest["per_hour"]),
    )
    expected = f"| {' | '.join([name, count, *cells])} |"
    assert row == expected, f"it should be\n{expected}"
