"""Everything here starts Ray, which takes half a minute. A test that needs no Ray belongs in tests/http."""

from pathlib import Path

import pytest

from tests.reelserve.conftest import cli  # noqa: F401


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.ray)
