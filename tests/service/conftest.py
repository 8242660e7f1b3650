"""Everything here starts Ray, which takes half a minute: share a service wherever its config will do."""

from pathlib import Path

import pytest
import yaml

from tests.service.support import running

ROOT = Path(__file__).parents[2]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.ray)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The shipped config with the demo model and the dashboard, on the CPU. Do not kill its processes."""
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    application = config["applications"][0]
    application["args"]["data_dir"] = str(tmp_path_factory.mktemp("data"))
    for block in application["deployments"]:  # a replica that starts mid-test would starve two cores
        block["autoscaling_config"]["max_replicas"] = 1
    with running(config, include_dashboard=True) as service:
        yield service
