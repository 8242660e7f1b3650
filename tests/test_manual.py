import re

import pytest
import yaml

from deployments.ingress.schemas.clips import ClipFields
from deployments.settings.model import ModelSettings
from deployments.settings.service import Settings, read_settings
from models.demo import FOLDER
from models.loading.checkpoint import Checkpoint
from tests.manual import PAGES, ROOT, examples


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("model", "page"), [(Settings, "configuration"), (ModelSettings, "configuration"), (ClipFields, "api")]
)
def test_every_key_and_field_is_described(model, page):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert not [name for name in model.model_fields if f"`{name}`" not in text]


def test_config_examples_are_valid():
    configs = [yaml.safe_load(code) for page in PAGES for _, code in examples(page, "yaml")]
    whole = [config["applications"][0]["args"] for config in configs if "applications" in config]
    entries = [{"models": config} for config in configs if isinstance(config, list) and "source" in config[0]]
    assert whole and entries
    assert all(read_settings(args).models for args in whole + entries)


def test_the_example_family_opens():
    ((_, code),) = examples(ROOT / "docs/models.md", "python")
    exec(code, module := {})
    assert module["open_family"](Checkpoint(str(FOLDER)), {"steps": 2}).card.defaults["steps"] == 2
