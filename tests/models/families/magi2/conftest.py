import os
from pathlib import Path

import pytest

from tests.tiny.magi2 import GOLDEN, save_from_golden, save_magi2


@pytest.fixture(scope="session")
def golden():
    return Path(os.environ.get("MAGI2_GOLDEN") or GOLDEN).resolve()


@pytest.fixture(scope="session")
def golden_checkpoint(golden, tmp_path_factory):
    return save_from_golden(golden, tmp_path_factory.mktemp("magi2_golden"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_magi2(tmp_path_factory.mktemp("magi2"))
