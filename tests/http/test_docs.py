"""The manual's examples work."""

import pytest

from tests.http.examples import run_examples
from tests.manual import ROOT

PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            "getting-started",
            "api",
            "jobs",
            "clients",
            "vlm",
            "json-and-tools",
            "cli",
            "batches",
            "bench",
            "scheduling",
        )
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(demo, tmp_path, page):
    run_examples(ROOT / page, demo, tmp_path)
