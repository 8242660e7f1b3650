import pytest

from tests.models.isolation import isolated
from tests.models.parity import cached
from tests.models.ranks import Ranks


@pytest.fixture(autouse=True)
def isolation():
    with isolated():
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(save_wan, "2.1-t2v")` is a tiny checkpoint's folder. Tests share it, so none may change it."""
    return cached(lambda save, form, **changes: save(form, tmp_path_factory.mktemp("checkpoint"), **changes))


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.stop()
