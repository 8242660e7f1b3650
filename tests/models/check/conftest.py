import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """A check collects garbage after every stage, which takes 0.3 s with the libraries unfrozen."""
    gc.freeze()
    yield
    gc.unfreeze()
